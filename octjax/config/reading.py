"""Parses a config into the spec of its kind of run, for the command that is to run it."""

from dataclasses import asdict, is_dataclass, replace
from typing import Annotated, Any

from ml_collections import ConfigDict

from octjax.config.evaluation_spec import EvaluationSpec
from octjax.config.loading import load_config
from octjax.config.parsing import Keys, Parser, hints_of
from octjax.config.specs import (
    FederationSpec,
    MasksSpec,
    PretrainingSpec,
    Spec,
    StudySpec,
    SupervisedSpec,
    SurfacesSpec,
    VesselSpec,
)
from octjax.data.pairs import PairRule, named_rule
from octjax.errors import InputError
from octjax.objectives import objective_class, objective_classes
from octjax.objectives.base import Objective

SPECS: dict[str, type[Spec]] = {
    "pretraining": PretrainingSpec,
    "supervised": SupervisedSpec,
    "segmentation": VesselSpec,
    "study": StudySpec,
    "evaluation": EvaluationSpec,
}
_OF_OUTLINES: dict[Any, type[Spec]] = {"layer_surfaces": SurfacesSpec, "segmentation": MasksSpec}
_FEDERATION_KEYS = ("federation", "rounds")


def read_spec(
    config: ConfigDict | str, command: str, objective: Objective | None = None, pairs: PairRule | None = None
) -> Any:
    """Returns the spec. With a user's `objective` or `pairs`, any `sampler` passes, and unknown keys warn."""
    values = (config if isinstance(config, ConfigDict) else load_config(config)).to_dict()
    if (kind := values.get("kind")) not in SPECS:
        raise InputError(f"Set config.kind to one of {', '.join(SPECS)}. It is {kind!r}.")
    cls = _OF_OUTLINES.get(values.get("method"), VesselSpec) if kind == "segmentation" else SPECS[kind]
    if command != cls.command and (command != "federate" or cls is EvaluationSpec):
        raise InputError(f"This is a config for `octjax {cls.command}`, not for `octjax {command}`.")
    if command == "federate" and (missing := [key for key in _FEDERATION_KEYS if values.get(key) is None]):
        raise InputError(f"The config lacks {', '.join(missing)}. Start it from a bundled one.")

    supplied = {name: x for name, x in {"objective": objective, "pairs": pairs}.items() if x is not None}
    for name, interface in (("objective", Objective), ("pairs", PairRule)):
        if name in supplied and cls is not PretrainingSpec:
            raise InputError("objective= and pairs= need a pretraining config, such as simclr.")
        if name in supplied and not isinstance(supplied[name], interface):
            raise InputError(
                f"{name}= takes an instance of a subclass of octjax.{interface.__name__}, "
                f"not {supplied[name]!r}."
            )
    hints = _pretraining_hints(values.get("method"), supplied) if cls is PretrainingSpec else {}
    if command in ("pretrain", "train"):  # these check the names of the federation's keys, and nothing more
        hints |= {"rounds": Any, "federation": _names_only(FederationSpec)}
    spec = replace(Parser(bool(supplied), values.get("method")).section(cls, values, **hints), **supplied)
    for name in ("optimizer", "objective", "trainable", "readout"):  # The record has their optional keys too.
        if name not in supplied and is_dataclass(section := getattr(spec, name, None)):
            values[name] = asdict(section) | values.get(name, {})  # type: ignore[arg-type]
    spec.values.update(
        {key: x for key, x in values.items() if command == "federate" or key not in _FEDERATION_KEYS}
    )
    return spec


def _pretraining_hints(method: Any, supplied: dict[str, Any]) -> dict[str, Any]:
    """Returns the types of the sections that depend on the method, or that a user's object replaces."""
    hints: dict[str, Any] = {"pairs": _names_only(named_rule) if "pairs" in supplied else named_rule}
    if "objective" in supplied:
        bundled = objective_classes().get(method)
        return hints | {"objective": _names_only(bundled) if bundled else Any, "method": Any, "custom": Any}
    if method is None:
        return hints | {"objective": Any}  # the missing method is the error
    hints["objective"] = cls = objective_class(method)
    return hints if supplied else hints | {"sampler": Annotated[dict, Keys(cls.sampler_keys)]}


def _names_only(section: Any) -> Any:
    """Returns the type of a section that is not used, and so may be partial or None."""
    return Annotated[dict, Keys(dict.fromkeys(hints_of(section), Any))] | None
