"""Reads a command's config for a workdir, so that a run there goes on as its record says that it began."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from octjax.data.pairs import PairRule
from octjax.errors import warn
from octjax.networks.precision import has_bfloat16
from octjax.storage.run import Run
from octjax.storage.run_record import ANY_CONFIG, Defaults, RunRecord, as_recorded
from octjax.training.config.loading import load_config, origin_of
from octjax.training.config.reading import read_spec
from octjax.training.config.specs import TrainingSpec
from octjax.training.objectives.base import Objective


def spec_for(
    workdir: Path,
    config: ConfigDict | str,
    command: str,
    objective: Objective | None = None,
    pairs: PairRule | None = None,
) -> Any:
    """Returns the spec of the run that `command` is to start or resume in `workdir`."""
    config = config if isinstance(config, ConfigDict) else load_config(config)
    record, origin = Run(workdir).begun(), origin_of(config)
    then = record.bundled_defaults if record and record.method == config.get("method") else {}
    spec = read_spec(with_defaults(config, then, workdir), command, objective, pairs)
    now = {origin.name: origin.defaults | then.get(origin.name, {})} if origin.name else {}
    spec.values["bundled_defaults"] = then | now
    return _as_computed(spec, record, workdir) if record and isinstance(spec, TrainingSpec) else spec


def with_defaults(config: ConfigDict, defaults: Defaults, workdir: Path) -> ConfigDict:
    """Returns the config with a run's `defaults` in place of the present ones. Its user's changes stay."""
    origin, values, kept = origin_of(config), config.to_dict(), []
    given = flatten_dict(values, sep=".")
    for key, then in (defaults.get(origin.name, {}) | defaults.get(ANY_CONFIG, {})).items():
        parent, _, name = key.rpartition(".")
        untouched = key not in origin.overridden and given.get(key) == origin.defaults.get(key)
        if untouched and as_recorded(given.get(key)) != then and (not parent or config.get(parent)):
            section = values
            for part in filter(None, parent.split(".")):
                section = section[part]
            section[name] = then
            kept.append(f"{key}={then}")
    if not kept:
        return config
    warn(
        f"{workdir} began under other defaults, and keeps its recorded settings ({', '.join(kept)}). "
        "For the present ones, choose a new workdir.",
        "old-defaults",
    )
    return ConfigDict(values)


def _as_computed(spec: TrainingSpec, record: RunRecord, workdir: Path) -> TrainingSpec:
    """Settles what the spec leaves to the processor as the run did, on its kind of device."""
    if not (then := record.computed) or then.backend != jax.default_backend():
        return spec
    if spec.precision == "auto" and then.precision == "bfloat16" and not has_bfloat16():
        warn(
            f"{workdir} began in bfloat16, which this processor lacks, so it goes on in float32.",
            "other-precision",
        )
        return spec
    variants = then.variants if spec.variants is None and record.variants is None else spec.variants
    precision = then.precision if spec.precision == "auto" else spec.precision
    settled = replace(spec, precision=precision, variants=variants)
    settled.values.update(spec.values)
    return settled
