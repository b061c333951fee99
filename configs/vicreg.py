"""VICReg on two visits of an eye, as Emre et al. train it.

octjax pretrain --config vicreg --data STORE --workdir RUN

For two views of one scan, add --config.pairs.rule=same_scan.
"""

from ml_collections import ConfigDict

from octjax.configs._emre import emre


def get_config(size: str = "paper") -> ConfigDict:
    return emre(size, "vicreg")
