"""The keys that every evaluation config has. `training/config/evaluation_spec.py` says what each means."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from octjax.configs._base import base

WEAK_VIEWS = {"rotation_degrees": 10.0, "shift": 0.04, "brightness": 0.1, "contrast": 0.1}


def probes(size: str) -> ConfigDict:
    base(size, "evaluation")
    config = ConfigDict()
    config.kind = config.method = "evaluation"
    config.seed = 0
    config.tasks = {}
    config.outcome = {"label": "", **follow_up()}
    config.only = ()
    config.baseline = ""
    config.with_starts = placeholder(bool)
    config.resamples = 2_000
    config.fewest_tested = 30
    config.precision = "float32"
    config.allow_overlap = False
    config.shared_ids = "unknown"
    config.cache = ""
    config.synthesis_days = placeholder(float)

    config.subsets = {
        "sizes": placeholder(tuple),
        "max_size": 10_000,
        "seeds": 5,
        "folds": 0,
        "validation_share": 0.0,
    }
    config.views = {"count": 0, **WEAK_VIEWS}

    # "standard" converges whatever the features' scale; "paper" is the config's own paper's.
    config.probe = "standard"
    config.probes = {"standard": settings(standardise=True, ridge=True, learning_rate=0.2, batch_size=1024)}
    config.probes.standard.update(
        penalties=(1e-4, 1e-3, 1e-2, 1e-1, 1.0), steps=1_000, warmup=0.05, validate_every=20, patience=300
    )
    config.probes.standard.update(small_cohort=300, self_training=True, balanced_decisions=True)

    if size == "small":
        config.resamples = 1_000
        config.probes.standard.update(batch_size=512, steps=400, patience=200)
    if size == "smoke":
        config.resamples = 100
        config.subsets.update(sizes=(20, 100), seeds=2)
        config.probes.standard.update(batch_size=128, steps=60)
    return config


def follow_up() -> dict[str, object]:
    """Returns the keys that say how a forecast's events are read."""
    return {
        "follow_up_label": "follow_up_end",
        "last_free_label": placeholder(str),
        "competing_label": placeholder(str),
        "time_unit": placeholder(str),
        "counted_from": placeholder(str),
        "event_times": placeholder(str),
        "at_risk_label": "",
        "at_risk": (),
        "left_stage": placeholder(str),
        "protocol": placeholder(str),
        "censored": "drop",
    }


def settings(**fields: object) -> ConfigDict:
    config = ConfigDict(
        {
            "standardise": False,
            "ridge": False,
            "learning_rate": placeholder(float),
            "weight_decay": 0.0,
            "penalties": (0.0,),
            "positive_weight": 1.0,
            "batch_size": placeholder(int),
            "steps": placeholder(int),
            "epochs": placeholder(int),
            "warmup": 0.0,
            "cosine": True,
            "validate_every": placeholder(int),
            "validate_epochs": (),
            "patience": placeholder(int),
            "small_cohort": placeholder(int),
            "self_training": placeholder(bool),
            "balanced_decisions": placeholder(bool),
        }
    )
    config.update(fields)
    return config
