"""Adapts a pretrained encoder to a store's scans, without labels. Run this first.

octjax pretrain --config adapt:small --data STORE --workdir RUN

It starts from DINOv2-S, which it downloads once. For another start, add --config.start_from=ENCODER, and
for another objective, --config.method=byol or the like.
"""

import importlib

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from octjax.errors import BadConfig

TIME_AWARE = (
    "tc",
    "tinc",
    "augself",
    "essl",
    "equimod",
)  # these keep their pairs, of a visit and a later one
METHODS = ("simclr", "byol", "vicreg", *TIME_AWARE)


def get_config(size: str = "paper", method: str = "simclr") -> ConfigDict:
    if method not in METHODS:
        raise BadConfig(f"config.method is one of {', '.join(METHODS)}, not {method!r}.")
    config = importlib.import_module(f"octjax.configs.{method}").get_config(size)
    if method == "simclr":
        config.objective.temperature = 0.2
    if method not in TIME_AWARE:
        config.pairs.update(rule="auto", min_gap_days=7.305, max_gap_days=365.25)

    config.start_from = "hf:facebook/dinov2-small"
    config.trainable.blocks = 4
    config.update(steps=4_000, epochs=None, batch_size=128)
    config.optimizer.update(learning_rate=2e-4, layer_decay=0.8, warmup=0.1, clip_norm=1.0)
    config.optimizer.update(weight_decay=0.01, decay_kernels_only=True)
    config.views = {
        "size": (210, 252),
        "bend": 0.075,
        "rotation_degrees": 7.0,
        "shift": 0.05,
        "area": (0.5, 1.0),
        "aspect": (0.9, 1.6),
        "flip_probability": 0.5,
        "jitter_probability": 1.0,
        "brightness": 0.3,
        "contrast": 0.3,
        "gamma": 0.4,
        "noise": 0.05,
    }
    del config.embedding_crop
    config.embedding_crop = placeholder(tuple)  # the result takes scans as its start does
    config.readout.features = None if method == "tc" else 384  # a forecaster moves the start's own pooling

    if size == "small":
        config.update(steps=80, batch_size=16, log_every=10)
        config.views.size = (112, 140)
        # At this size, a whole scan of 208×256 has about the scale of the views.
        config.readout.update(scans=2_000, viewed=0.35, largest_size=(140, 168))
    if size == "smoke":
        config.update(steps=6, batch_size=4, start_from="random:vit_tiny")
        config.trainable.blocks = 1
        config.views.size = (16, 16)
        config.readout.update(scans=100, features=config.readout.features and 8)
    return config
