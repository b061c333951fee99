"""Time-equivariant contrastive learning (Emre et al.).

octjax pretrain --config tc --data STORE --workdir RUN

The paper's ablations are --config.objective.displace=False and --config.objective.upsilon=0.
"""

from ml_collections import ConfigDict

from octjax.configs._emre import FEATURES, emre


def get_config(size: str = "paper") -> ConfigDict:
    config = emre(size, "tc")
    config.objective.update(forecaster=(2 * FEATURES[size],), beta=1.0, upsilon=0.5, displace=True)
    config.objective.update(gap_scale=1.0, same_view=False, one_pass=False)
    if size == "small":
        # The penalty acts on a norm and the error is a mean, so among 128 features it swamps the forecast.
        config.objective.update(upsilon=0.0, same_view=True, one_pass=True)
        config.optimizer.learning_rate = 6e-3
    return config
