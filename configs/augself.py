"""AugSelf, with time as the transformation that it predicts.

octjax pretrain --config augself --data STORE --workdir RUN
"""

from ml_collections import ConfigDict

from octjax.configs._emre import FEATURES, emre


def get_config(size: str = "paper") -> ConfigDict:
    config = emre(size, "augself")
    config.objective.update(gap_head=(FEATURES[size],) * 2, gap_weight=1.0)
    return config
