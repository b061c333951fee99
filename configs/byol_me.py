"""BYOL-ME (Holland et al.): visits of one eye within a year are positive.

octjax pretrain --config byol_me --data STORE --workdir RUN

On a store without eye or time, add --config.pairs.rule=same_patient.
"""

from ml_collections import ConfigDict

from octjax.configs import byol


def get_config(size: str = "paper") -> ConfigDict:
    config = byol.get_config(size)
    config.pairs.rule = "same_eye"
    return config
