"""EquiMod, with time as the transformation that it is equivariant to.

octjax pretrain --config equimod --data STORE --workdir RUN
"""

from ml_collections import ConfigDict

from octjax.configs._emre import emre


def get_config(size: str = "paper") -> ConfigDict:
    config = emre(size, "equimod")
    config.objective.equivariance_weight = 0.45
    return config
