"""The fields that every training config has."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from octjax.errors import InputError

SIZES = ("paper", "small", "smoke")


def base(size: str) -> ConfigDict:
    if size not in SIZES:
        raise InputError(f"Unknown size {size!r}. Use :small, :smoke, or none for the paper's setting.")
    config = ConfigDict()
    config.seed = 0
    config.steps = placeholder(int)  # if unset, worked out from `epochs`
    config.epochs = placeholder(int)
    config.precision = "auto"

    config.log_every = 100
    config.checkpoint_every = 2_000
    config.validate_every = placeholder(int)  # logs the objective's score on the validation split
    config.max_skipped_in_a_row = 10

    config.start_from = placeholder(str)  # a run, a weights file or hf:REPO, in place of `encoder`
    config.encoder = {"architecture": "resnet50", "width": placeholder(int)}
    config.optimizer = {"learning_rate": 5e-4, "b1": 0.9, "b2": 0.999, "layer_decay": placeholder(float)}
    # Logs a linear probe of this label, as for --label, on validation patients; by default, at checkpoints.
    config.monitor = {"label": placeholder(str), "every": placeholder(int)}

    if size == "small":
        config.update(log_every=20, checkpoint_every=200)
        config.encoder.architecture = "resnet_small"
    if size == "smoke":
        config.update(steps=6, log_every=2, checkpoint_every=4)
        config.encoder.architecture = "resnet_tiny"
    return config
