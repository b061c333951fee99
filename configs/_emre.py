"""The training protocol of Emre et al., shared by TC and the other time-aware methods."""

from ml_collections import ConfigDict

from octjax.configs._base import pretraining

# The heads' widths are multiples of the encoder's features, as in the paper.
FEATURES = {"paper": 2048, "small": 128, "smoke": 8}


def emre(size: str, method: str) -> ConfigDict:
    config = pretraining(size)
    config.method = method
    config.batch_size = 128  # pairs, each of another patient
    config.optimizer.update(weight_decay=1e-6, warmup=10 / 300)
    config.pairs = {"rule": "later_visit", "min_gap_days": 30.0, "max_gap_days": 360.0, "register": True}
    config.sampler = {"pairs_per_patient": 25}  # in an epoch
    config.views = {
        "size": (224, 224),
        "shift": 0.05,
        "rotation_degrees": 5.0,
        "area": (0.4, 0.8),
        "aspect": (3 / 4, 4 / 3),
        "flip_probability": 0.5,
        "jitter_probability": 0.8,
        "brightness": 0.4,
        "contrast": 0.4,
        "blur_probability": 0.8,
        "blur_kernel": 21,
        "blur_sigma": (0.1, 2.0),
        "solarise_probability": 0.2,
        "solarise_threshold": 0.5,
        "mean": 0.202,
        "std": 0.113,
    }
    config.embedding_crop = (1.0, 1.0)
    config.objective = {
        "projector": (2 * FEATURES[size],) * 3,
        "invariance": 15.0,
        "variance": 25.0,
        "covariance": 5.0,
        "init_std": 0.01,
    }

    if size == "paper":
        config.epochs = 300
    if size == "small":
        config.update(steps=900, batch_size=64)
        config.optimizer.learning_rate = 2e-3
        config.views.update(size=(80, 80), bin_to=(104, 128), blur_kernel=7, blur_sigma=(0.03, 0.6))
        # So short a run cannot learn to ignore the paper's views, and a forecaster learns to undo them.
        config.views.update(area=(0.85, 1.0), aspect=(1.15, 1.3), brightness=0.2, contrast=0.2)
        config.views.update(flip_probability=0.0, blur_probability=0.0, solarise_probability=0.0)
    if size == "smoke":
        config.batch_size = 4
        config.views.update(size=(16, 16), blur_kernel=3, blur_sigma=(0.1, 0.5))
    return config
