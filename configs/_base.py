"""The fields that every training config has."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from octjax.errors import InputError

SIZES = ("paper", "small", "smoke")


def base(size: str, kind: str) -> ConfigDict:
    if size not in SIZES:
        raise InputError(f"Unknown size {size!r}. Use :small, :smoke, or none for the paper's setting.")
    config = ConfigDict({"kind": kind})
    config.seed = 0
    config.steps = placeholder(int)  # if unset, worked out from `epochs`
    config.epochs = placeholder(int)
    config.precision = "auto"
    config.remat = False  # saves memory: each block's activations are computed again for the backward pass
    config.microbatch_size = placeholder(int)  # saves memory: the same step, encoding so many at a time
    config.ghost_batch_size = placeholder(int)  # likewise, but BatchNorm sees only its piece of the batch
    config.sharding = "optimizer"  # each device holds a share of its state; or "weights" too, or "none"
    config.overlap_collectives = True  # several GPUs compute while they communicate
    config.variants = placeholder(tuple)  # other ways to compute the same; if unset, those timed faster
    config.profile = False  # traces a few steps into the run's tensorboard/

    config.log_every = 100
    config.checkpoint_every = 2_000
    config.validate_every = placeholder(int)  # logs the objective's score on the validation split
    config.max_skipped_in_a_row = 10

    config.start_from = placeholder(str)  # a run, a weights file or hf:REPO, in place of `encoder`
    config.encoder = {"architecture": "resnet50", "width": placeholder(int)}
    config.optimizer = {"name": "adamw", "learning_rate": 5e-4, "cosine": True, "b1": 0.9, "b2": 0.999}
    config.optimizer.update(
        layer_decay=placeholder(float), clip_norm=placeholder(float), decay_kernels_only=False
    )
    # Logs a linear probe of this label, as for --label, on validation patients; by default, at checkpoints.
    config.monitor = {"label": placeholder(str), "every": placeholder(int)}

    # The rest is read by `octjax federate` alone.
    config.rounds = 10
    config.federation = {
        "partition": "site",  # the store's column, or made-up sites: "iid" or "dirichlet"
        "shares": (1.0, 1.0, 1.0, 1.0),  # of the scans, one for each made-up site
        "skew_label": "",  # the column whose classes "dirichlet" deals unevenly; by default, the task's
        "alpha": 0.5,  # the lower, the more uneven
        "sites": (),  # the names of those that train; empty is all
        "fraction": 1.0,  # of the sites, drawn for each round
        # A site's work in a round. If both are unset, the run's `steps` or `epochs` are shared out.
        "local_steps": placeholder(int),
        "local_epochs": placeholder(int),
        "keep_optimizer": False,  # from round to round
        "send": "last",  # or "best": the local epoch that does best on the site's validation scans
        "result": "last",  # or "best": the round that does best on all sites' validation scans
        "algorithm": "fedavg",  # or fedprox, fedavgm, fedadam, fedbn
        "weighting": "size",  # or "equal"
        "mu": 0.01,  # FedProx's pull towards the global model
        "server_learning_rate": placeholder(float),  # unset is 1, and for FedAdam 0.01
        "server_momentum": 0.9,  # of FedAvgM and FedAdam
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
    # With `start_from`: only the last blocks train, or only low-rank adapters in them. Unset, all trains.
    config.trainable = {"blocks": placeholder(int), "lora_rank": placeholder(int)}
    # With `features`, the encoder pools several depths and whitens them, as learnt from this many scans.
    config.readout = {"features": placeholder(int), "scans": 20_000, "shrinkage": 0.3}
    config.readout.update(viewed=1.0, largest_size=placeholder(tuple))
    config.cache = ""  # a folder for the features that fitting a readout gives; by default, `evaluate`'s
    return config
