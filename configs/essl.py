"""ESSL, with time as the transformation that it predicts.

octjax pretrain --config essl --data STORE --workdir RUN
"""

from ml_collections import ConfigDict

from octjax.configs import augself


def get_config(size: str = "paper") -> ConfigDict:
    config = augself.get_config(size)
    config.method = "essl"
    return config
