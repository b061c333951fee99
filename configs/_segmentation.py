"""What `layer_surfaces` and `segmentation` share."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from octjax.configs._base import base


def segmentation(size: str, method: str) -> ConfigDict:
    config = base(size, "segmentation")
    del config.monitor
    config.method = method
    config.encoder.architecture = "outliner"  # the U-Net; with `start_from`, it decodes that backbone
    config.trainable = {"blocks": placeholder(int), "lora_rank": placeholder(int)}  # 0 blocks freezes it
    config.label_count = placeholder(int)  # learns from only so many of the segmented training scans
    config.validation_scans = 256  # at most, for choosing the best step

    config.batch_size = 16
    config.optimizer.update(learning_rate=2e-3, weight_decay=0.05, warmup=0.05, b2=0.99, clip_norm=5.0)
    config.optimizer.update(decay_kernels_only=True, backbone_rate=0.05)
    config.views = {
        "size": (512, 256),  # of a window, at the store's own scale
        "shift": 0.15,
        "tilt": 0.25,
        "bend": 0.3,
        "zoom": 0.25,
        "swell": 0.5,
        "flip_probability": 0.5,
        "brightness": 0.3,
        "contrast": 0.3,
        "gamma": 0.4,
        "noise": 0.08,
    }

    if size == "paper":
        config.update(steps=10_000, validate_every=500, checkpoint_every=1_000)
    if size == "small":
        config.update(steps=2_400, batch_size=4, validate_every=300, checkpoint_every=600)
        config.update(validation_scans=64, log_every=50)
        config.encoder.architecture = "outliner_small"
        config.optimizer.learning_rate = 6e-3
        config.views.size = (256, 128)
    if size == "smoke":
        config.update(batch_size=8, validate_every=3, validation_scans=8)
        config.encoder.architecture = "outliner_tiny"
        config.views.size = (32, 16)
    return config
