"""The keys that every training config has. `training/config/specs.py` says what each means."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from octjax.errors import InputError

SIZES = ("paper", "small", "smoke")


def base(size: str, kind: str) -> ConfigDict:
    if size not in SIZES:
        raise InputError(
            f"Unknown size {size!r}. Use :small, :smoke, or none for the paper's setting.", "unknown-size"
        )
    config = ConfigDict({"kind": kind})
    config.seed = 0
    config.steps = placeholder(int)
    config.epochs = placeholder(int)
    config.precision = "auto"
    config.remat = False
    config.microbatch_size = placeholder(int)
    config.ghost_batch_size = placeholder(int)
    config.sharding = "optimizer"
    config.overlap_collectives = True
    config.variants = placeholder(tuple)
    config.profile = False

    config.log_every = 100
    config.checkpoint_every = 2_000
    config.validate_every = placeholder(int)
    config.max_skipped_in_a_row = 10

    config.start_from = placeholder(str)
    config.encoder = {"architecture": "resnet50", "width": placeholder(int)}
    config.optimizer = {"name": "adamw", "learning_rate": 5e-4, "cosine": True, "b1": 0.9, "b2": 0.999}
    config.optimizer.update(
        layer_decay=placeholder(float), clip_norm=placeholder(float), decay_kernels_only=False
    )
    config.monitor = {"label": placeholder(str), "every": placeholder(int)}

    config.privacy = {"epsilon": placeholder(float), "delta": 1e-5, "public_data": "", "clip_norm": 1.0}
    config.privacy.update(components=48, sampling_rate=1.0, scans_per_patient=placeholder(int))

    # The rest is read by `octjax federate` alone.
    config.rounds = 10
    config.federation = {
        "partition": "site",
        "shares": (1.0, 1.0, 1.0, 1.0),
        "skew_label": "",
        "alpha": 0.5,
        "sites": (),
        "min_patients": placeholder(int),  # behind anything that a simulated site sends; unset is 5
        "secure_aggregation": placeholder(bool),  # unset is on from three sites
        "fraction": 1.0,
        "local_steps": placeholder(int),
        "local_epochs": placeholder(int),
        "keep_optimizer": False,
        "send": "last",
        "result": "last",
        "algorithm": "fedavg",
        "weighting": "size",
        "mu": 0.01,
        "server_learning_rate": placeholder(float),
        "server_momentum": 0.9,
    }

    if size == "small":
        config.update(log_every=20, checkpoint_every=200)
        config.encoder.architecture = "resnet_small"
    if size == "smoke":
        config.update(steps=6, rounds=2, log_every=2, checkpoint_every=4)
        config.encoder.architecture = "resnet_tiny"
    return config


def pretraining(size: str) -> ConfigDict:
    config = base(size, "pretraining")
    config.trainable = {"blocks": placeholder(int), "lora_rank": placeholder(int)}
    config.readout = {"features": placeholder(int), "scans": 20_000, "shrinkage": 0.3}
    config.readout.update(viewed=1.0, largest_size=placeholder(tuple))
    config.cache = ""
    return config
