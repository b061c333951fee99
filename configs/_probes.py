"""The fields that every evaluation config has."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from octjax.configs._base import base

WEAK_VIEWS = {"rotation_degrees": 10.0, "shift": 0.04, "brightness": 0.1, "contrast": 0.1}


def probes(size: str) -> ConfigDict:
    base(size, "evaluation")  # refuses an unknown size
    config = ConfigDict()
    config.kind = config.method = "evaluation"
    config.seed = 0
    config.tasks = {}
    config.outcome = {"label": "", **follow_up()}  # for a --label with an @
    config.only = ()  # names of tasks; empty is all
    config.baseline = ""  # the encoder that the others are set against; by default, the first
    config.with_starts = placeholder(bool)  # adds the start of each encoder; unset, of each run of `adapt`
    config.resamples = 2_000
    config.precision = "float32"  # of the encoders; probes are always fitted in float32
    config.allow_overlap = False
    config.shared_ids = "unknown"  # or "same" or "different": the patients that one id means in two cohorts
    config.cache = ""  # a folder for features; by default, ~/.cache/octjax/features
    config.synthesis_days = placeholder(float)  # adds a TC-syn row for each encoder that can forecast

    config.subsets = {
        "sizes": placeholder(tuple),  # unset is seven sizes from 20 to `max_size`, and () is all labels
        "max_size": 10_000,
        "seeds": 5,
        "folds": 0,  # 0 keeps the store's train and val
        "validation_share": 0.0,  # above 0, validation labels come out of each size
    }
    config.views = {"count": 0, **WEAK_VIEWS}  # views of each scan to cache; 0 trains on the plain scans

    # "standard" converges whatever the features' scale; "paper" is the config's own paper's.
    config.probe = "standard"
    config.probes = {"standard": settings(standardise=True, ridge=True, learning_rate=0.2, batch_size=1024)}
    config.probes.standard.update(
        penalties=(1e-4, 1e-3, 1e-2, 1e-1, 1.0), steps=1_000, warmup=0.05, validate_every=20, patience=300
    )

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
        "last_free_label": placeholder(str),  # the last visit free of the event; unset, the scans may show it
        "competing_label": placeholder(str),  # such as the date of death
        "time_unit": placeholder(str),  # of durations; unset, times are in the form of the scans' own
        "counted_from": placeholder(str),  # first_scan, each_scan, zero or a column
        "event_times": placeholder(str),  # visits or exact; unset, whichever the scans show
        "at_risk_label": "",
        "at_risk": (),
        "left_stage": placeholder(str),  # event, censored or free: an eye that leaves with no event's time
        "protocol": placeholder(str),  # emre
        "censored": "drop",  # or "negative": Emre's non-converters followed for less than the window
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
            "steps": placeholder(int),  # if unset, worked out from `epochs`
            "epochs": placeholder(int),
            "warmup": 0.0,
            "cosine": True,
            "validate_every": placeholder(int),  # unset keeps the last step
            "validate_epochs": (),  # pairs of (from this step on, every so many epochs)
            "patience": placeholder(int),  # steps without gain on validation
        }
    )
    config.update(fields)
    return config
