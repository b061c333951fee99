"""The training protocol of Holland et al., shared by SimCLR, BYOL and the metadata-enhanced methods."""

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference

from octjax.configs._base import pretraining


def holland(size: str) -> ConfigDict:
    config = pretraining(size)
    config.batch_size = 384
    config.optimizer.update(weight_decay=1.5e-6, warmup=0.01)
    config.pairs = {
        "rule": "same_scan",
        "min_gap_days": 7.305,
        "max_gap_days": FieldReference(365.25, float),
        "register": True,
    }
    config.sampler = {"drop_unpaired": False}
    # Crops are fractions of the paper's 208×256 scans, so they scale with the store.
    config.views = {
        "size": (192, 192),
        "jitter_first": True,
        "jitter_probability": 0.8,
        "brightness": 0.4,
        "contrast": 0.4,
        "rotation_degrees": 8.0,
        "centre_crop": (188 / 208, 236 / 256),
        "flip_probability": 0.5,
        "area": (0.25, 1.0),
        "aspect": (3 / 4, 4 / 3),
    }
    config.embedding_crop = (192 / 208, 192 / 256)

    if size == "paper":
        config.steps = 120_000
    if size == "small":
        config.update(steps=900, batch_size=64)
        config.optimizer.update(learning_rate=2e-3, warmup=0.05)
        config.views.update(size=(80, 80), bin_to=(104, 128))
    if size == "smoke":
        config.batch_size = 8
        config.views.size = (16, 16)
    return config
