"""BYOL on OCT, as Holland et al. train it.

octjax pretrain --config byol --data STORE --workdir RUN
"""

from ml_collections import ConfigDict

from octjax.configs._holland import holland


def get_config(size: str = "paper") -> ConfigDict:
    config = holland(size)
    config.method = "byol"
    # In a short run the target must follow faster, or it never leaves its random start.
    config.objective = {
        "paper": {"projector": (4096, 256), "predictor": (4096,), "tau": 0.9995},
        "small": {"projector": (512, 64), "predictor": (512,), "tau": 0.95},
        "smoke": {"projector": (16, 8), "predictor": (16,), "tau": 0.9},
    }[size]
    return config
