"""Lets a run resume with the settings that a bundled config had when the run began."""

import copy
from pathlib import Path

from ml_collections import ConfigDict

from octjax.config.loading import load_config
from octjax.errors import warn
from octjax.runs.run import Run

FORMER_TC = {"objective.upsilon": (0.01, 0.0), "optimizer.learning_rate": (2e-3, 6e-3)}
"""The former and the present value in `tc:small`. Runs with the former ones do not record `same_view`."""


def as_begun(config: ConfigDict | str, workdir: Path) -> ConfigDict:
    """Returns the config, with any bundled value that has changed since the run in `workdir` put back."""
    config, run = config if isinstance(config, ConfigDict) else load_config(config), Run(workdir)
    if config.get("method") != "tc" or not ((run.path / Run.RECORD).exists() and run.has_results()):
        return config
    record = ConfigDict(run.record)
    if (
        record.get("method") != "tc"
        or "same_view" in record.objective
        or not config.get("objective.same_view")
    ):
        return config
    former = {
        key: then
        for key, (then, now) in FORMER_TC.items()
        if (record.get(key), config.get(key)) == (then, now)
    }
    config = copy.deepcopy(config)
    config.update_from_flattened_dict(former)
    with config.unlocked():
        del config.objective.same_view  # The record is written again, and must still lack it next time.
    former["objective.same_view"] = False
    warn(
        f"{run.path} began with an earlier tc:small, and keeps its recorded settings "
        f"({', '.join(f'{key}={value}' for key, value in former.items())}). For the present ones, with which "
        "the forecast follows time better, choose a new workdir."
    )
    return config
