"""TINC: VICReg with the time between two visits as a margin.

octjax pretrain --config tinc --data STORE --workdir RUN
"""

from ml_collections import ConfigDict

from octjax.configs._emre import emre


def get_config(size: str = "paper") -> ConfigDict:
    return emre(size, "tinc")
