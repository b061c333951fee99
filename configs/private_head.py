"""A linear head on a frozen public encoder, with differential privacy for each patient.

octjax federate --config private_head --data STORE --workdir RUN --label COLUMN --config.start_from=ENCODER

Add --config.privacy.public_data=STORE with public scans, and --config.privacy.epsilon=E for an ε other
than 1. It also serves `train` and `consortium submit`.
"""

from ml_collections import ConfigDict

from octjax.configs import supervised


def get_config(size: str = "paper") -> ConfigDict:
    config = supervised.get_config(size)
    config.update(method="private_head", precision="float32", rounds=3 if size == "smoke" else 20)
    config.privacy.epsilon = 1.0
    config.optimizer.update(name="sgd", learning_rate=0.55, cosine=False, warmup=0.0, weight_decay=0.0)
    config.start_from = "random:resnet_tiny" if size == "smoke" else "hf:facebook/dinov2-small"
    return config
