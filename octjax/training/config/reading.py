"""Parses a config into the spec of its kind of run, for the command that is to run it."""

from dataclasses import asdict, is_dataclass, replace
from typing import Annotated, Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from octjax.data.pairs import PairRule, named_rule
from octjax.errors import BadConfig, InputError, warn
from octjax.training.config.evaluation_spec import EvaluationSpec
from octjax.training.config.loading import load_config, origin_of
from octjax.training.config.parsing import Keys, parse
from octjax.training.config.specs import (
    UNIT_KEYS,
    MasksSpec,
    PretrainingSpec,
    PrivacySpec,
    Spec,
    StudySpec,
    SupervisedSpec,
    SurfacesSpec,
)
from octjax.training.objectives import objective_class
from octjax.training.objectives.base import Objective

SPECS: dict[str, type[Spec]] = {
    "pretraining": PretrainingSpec,
    "supervised": SupervisedSpec,
    "segmentation": MasksSpec,
    "study": StudySpec,
    "evaluation": EvaluationSpec,
}
_FEDERATION_KEYS = ("federation", "rounds")
_NOT_IN_ROUNDS = ("steps", "epochs", "batch_size", "sampler.", "views.", "patience", "federation.local_")


def read_spec(
    config: ConfigDict | str, command: str, objective: Objective | None = None, pairs: PairRule | None = None
) -> Any:
    """Returns the spec. With a user's `objective` or `pairs`, `sampler` may have any keys."""
    values = (config := config if isinstance(config, ConfigDict) else load_config(config)).to_dict()
    if (kind := values.get("kind")) not in SPECS:
        raise BadConfig(f"Set config.kind to one of {', '.join(SPECS)}. It is {kind!r}.")
    cls = SurfacesSpec if (kind, values.get("method")) == ("segmentation", "layer_surfaces") else SPECS[kind]
    if command != cls.command and (command != "federate" or cls is EvaluationSpec):
        raise InputError(
            f"This is a config for `octjax {cls.command}`, not for `octjax {command}`.", "wrong-command"
        )
    if command == "federate" and (missing := [key for key in _FEDERATION_KEYS if values.get(key) is None]):
        raise InputError(
            f"The config lacks {', '.join(missing)}. Start it from a bundled one.", "missing-key"
        )

    supplied = {name: x for name, x in {"objective": objective, "pairs": pairs}.items() if x is not None}
    for name, interface in (("objective", Objective), ("pairs", PairRule)):
        if name in supplied and cls is not PretrainingSpec:
            raise BadConfig("objective= and pairs= need a pretraining config, such as simclr.")
        if name in supplied and not isinstance(supplied[name], interface):
            raise BadConfig(
                f"{name}= takes an instance of a subclass of octjax.{interface.__name__}, "
                f"not {supplied[name]!r}."
            )
    privacy = parse(PrivacySpec, values.get("privacy", {}), "privacy")
    in_rounds = privacy.epsilon is not None or values.get("method") == "private_head"
    if command in ("pretrain", "train") and not in_rounds:
        values = {key: x for key, x in values.items() if key not in _FEDERATION_KEYS}
    spec = _pretraining(values, supplied) if cls is PretrainingSpec else parse(cls, values)
    spec.check()
    if not in_rounds:  # The section then has no effect, and runs that lack it must still resume.
        values.pop("privacy", None)
    else:
        _warn_of_unused(config)
    for name in ("optimizer", "objective", "trainable", "readout"):  # The record has their optional keys too.
        if name not in supplied and is_dataclass(section := getattr(spec, name, None)):
            values[name] = asdict(section) | values.get(name, {})  # type: ignore[arg-type]
    if isinstance(spec, SupervisedSpec) and not spec.trainable.freezes:  # Older jobs lack it too.
        values.pop("trainable", None)
    if isinstance(spec, SupervisedSpec) and spec.unit == "scan":  # likewise
        values = {key: x for key, x in values.items() if key not in UNIT_KEYS}
    if isinstance(spec, PretrainingSpec) and not spec.pairs.registers and values.get("pairs"):  # likewise
        values["pairs"].pop("register", None)
    spec.values.update(values)
    return spec


def _warn_of_unused(config: ConfigDict) -> None:
    defaults, given = origin_of(config).defaults, flatten_dict(config.to_dict(), sep=".")
    changed = [key for key, value in given.items() if value not in (None, defaults.get(key, value))]
    if unused := [f"config.{key}" for key in changed if key.startswith(_NOT_IN_ROUNDS)]:
        warn(
            f"A private run does not use {', '.join(unused)}. It takes config.rounds steps, each on the "
            "share config.privacy.sampling_rate of the patients, without random views.",
            "unused-key",
        )


def _pretraining(values: dict[str, Any], supplied: dict[str, Any]) -> PretrainingSpec:
    """Parses also the sections that depend on the method, unless a user's object replaces them."""
    named = {"method": values.get("method") or ""} if "objective" in supplied else {}
    spec = parse(PretrainingSpec, values | named)
    sections, reader = dict(supplied), f"the method {spec.method}"
    if "pairs" not in supplied:
        sections["pairs"] = parse(named_rule, spec.pairs, "pairs")
    if "objective" not in supplied:
        sections["objective"] = parse(objective_class(spec.method), spec.objective, "objective", reader)
    if supplied:
        return replace(spec, sampler=values["sampler"], **sections)
    keys = Annotated[dict, Keys(sections["objective"].sampler_keys)]
    return replace(spec, sampler=parse(keys, spec.sampler, "sampler", reader), **sections)
