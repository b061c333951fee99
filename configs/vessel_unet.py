"""The U-Net that turns fundus photographs into the vessel maps that Lu et al. classify.

octjax train --config vessel_unet --data STORE --workdir RUN

It learns at the store's scale, so prepare the photographs about 640 pixels across. The paper
does not describe its U-Net: every setting here is ours.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from octjax.configs._base import base


def get_config(size: str = "paper") -> ConfigDict:
    config = base(size, "segmentation")
    del config.monitor
    config.update(method="segmentation", vessels=True, classes=("vessel",), ignore_index=255)
    config.update(label_count=placeholder(int), validation_scans=placeholder(int), trainable={})
    config.encoder.architecture = "unet"
    config.objective = {"dice_weight": 1.0}
    config.sampler = {}

    config.batch_size = 16
    config.optimizer.update(learning_rate=1e-3, weight_decay=1e-2, warmup=0.05)
    config.views = {
        "size": (256, 256),  # of a patch
        "centre_crop": (0.7, 0.7),  # the patch's share of the window that is turned
        "rotation_degrees": 180.0,
        "zoom": 0.2,
        "flip_probability": 0.5,
        "jitter_probability": 0.8,
        "brightness": 0.2,
        "contrast": 0.3,
    }

    if size == "paper":
        config.update(steps=6_000, validate_every=200, checkpoint_every=1_000)
    if size == "small":
        config.update(steps=2_400, batch_size=8, validate_every=200)
        config.encoder.architecture = "unet_small"
        config.optimizer.learning_rate = 5e-3
        config.views.size = (96, 96)
    if size == "smoke":
        config.update(batch_size=8, validate_every=2)
        config.encoder.architecture = "unet_tiny"
        config.views.size = (16, 16)
    return config
