"""SimCLR on OCT, as Holland et al. train it.

octjax pretrain --config simclr --data STORE --workdir RUN
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from octjax.configs._holland import holland


def get_config(size: str = "paper") -> ConfigDict:
    config = holland(size)
    config.method = "simclr"
    config.objective = {
        "projector": {"paper": (2048, 128), "small": (256, 64), "smoke": (16, 8)}[size],
        "temperature": 0.1,
        "q": placeholder(float),
        "prior": 0.0,
    }
    return config
