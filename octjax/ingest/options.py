"""Checks the keywords of `prepare` and `inspect`, which `storage/options.py` lists."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Union, get_args, get_origin

from octjax.common.files import local_path
from octjax.errors import BadOption, InputError
from octjax.ingest.annotations.colours import parse_colours, parse_ignored
from octjax.ingest.limits import MAX_PIXELS
from octjax.storage.options import StoreOptions
from octjax.storage.roles import DAYS_PER_UNIT, ROLES
from octjax.storage.splits import parse_shares

SCANNER_LAYERS = ("ILM", "RNFL", "GCL", "IPL", "INL", "OPL", "ELM", "PR1", "PR2", "RPE", "BM")
"""Heidelberg's names of its surfaces, from the top down."""
AXES = {"slices": "z", "rows": "y", "columns": "x", "colours": "c"}
DOUBTS = (
    "blanks",
    "eyes",
    "multiline-cells",
    "patient-ids",
    "stored-scans",
    "new-patients",
    "spacing",
    "blank-scans",
)
FOR_PREDICTING: dict[str, Any] = {
    "patient_per_image": True,
    "accept": "patient-ids",
    "doubtful_dates": "blank",
}
"""Nothing is learnt from scans that a model only judges, so they need neither patients nor dates."""


@dataclass(frozen=True, kw_only=True)
class Options(StoreOptions):
    """Options as a user gives them. It checks them, and writes each in one way."""

    def __post_init__(self) -> None:
        for location in filter(None, (self.root, self.labels)):
            local_path(location)  # refuses an address
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                named = " or ".join(repr(choice) for choice in choices if choice is not None)
                raise BadOption(f"--{name.replace('_', '-')} takes {named}, not {getattr(self, name)!r}.")
        for name in ("size", "cube_shape", "spacing_um", "source_spacing_um"):
            pair = getattr(self, name)
            if pair is not None and not (_is_pair(pair) and min(pair) > 0):
                raise BadOption(f"--{name.replace('_', '-')} takes two positive numbers, not {pair!r}.")
        if any(side % 1 for side in self.size) or math.prod(self.size) > MAX_PIXELS:
            raise BadOption(f"--size takes whole pixels, {MAX_PIXELS:,} at most in all, not {self.size!r}.")
        if (span := self.pixel_range) is not None and not (_is_pair(span) and span[0] < span[1]):
            raise BadOption(f"--pixel-range takes the values of black and white, like 0:4095, not {span!r}.")
        if not self.tolerance_days >= 0:
            raise BadOption(f"--tolerance-days cannot be {self.tolerance_days}. Give 0 or more days.")
        if self.split not in (None, "given"):
            parse_shares(self.split)
        variables, axes = _names(self.variables, "--variables"), _names(self.volume_axes, "--volume-axes")
        if not all(pair.startswith(("scan=", "mask=", "layers=")) for pair in variables or ()):
            raise BadOption(f"--variables takes scan=NAME, mask=NAME or layers=NAME, not {self.variables!r}.")
        if axes and not {"rows", "columns"} <= set(axes) <= set(AXES):
            fault = f"takes an array's axes in order, of {', '.join(AXES)}, not {self.volume_axes!r}"
            raise BadOption(f"--volume-axes {fault}.")
        colours = parse_colours(_listed(self.mask_colours or ()))
        vars(self).update(  # It is frozen.
            columns={_role(role): header for role, header in self.columns.items()},
            label_columns={_role(role): header for role, header in self.label_columns.items()},
            size=tuple(map(int, self.size)),
            mask_colours=colours,
            mask_ignore=parse_ignored(self.mask_ignore, colours),
            mask_labels=_names(self.mask_labels, "--mask-labels"),
            variables=variables,
            volume_axes=axes,
            scanner_layers=_scanner_layers(self.scanner_layers),
            accept=tuple(_listed(self.accept)),
        )
        if not set(self.accept) <= set(DOUBTS):
            raise BadOption(f"--accept takes some of {','.join(DOUBTS)}, not {','.join(self.accept)!r}.")

    def stop_unless_accepted(self, doubt: str, fault: str, harmless_if: str) -> None:
        """Raises `InputError` with the `fault`, unless --accept names this one of the `DOUBTS`."""
        if doubt not in self.accept:
            raise InputError(
                f"{fault} If {harmless_if}, pass --accept {','.join((*self.accept, doubt))}.", doubt
            )


def _choices(hint: Any) -> tuple[Any, ...]:
    """Returns the values of a switch or a `Literal`, which may be optional. Any other type has none."""
    if hint is bool or get_origin(hint) is Literal:
        return get_args(hint) or (True, False)
    listed = _choices(get_args(hint)[0]) if get_origin(hint) is Union else ()
    return listed and (*listed, None)


# Importing pydantic for this would make `prepare` and `inspect` start a fifth later.
_CHOICES = {field.name: choices for field in fields(Options) if (choices := _choices(field.type))}


def _listed(names: str | Sequence[str]) -> list[str]:
    return [str(name).strip() for name in (names.split(",") if isinstance(names, str) else names)]


def _names(given: str | Sequence[str] | None, flag: str) -> tuple[str, ...] | None:
    names = tuple(_listed(given or ()))
    if "" in names or len(set(names)) < len(names) or len(names) > 254:
        raise BadOption(f"{flag} takes different names, with commas between them, not {given!r}.")
    return names or None


def _scanner_layers(given: str | Sequence[str] | None) -> tuple[str, ...] | None:
    if not given:
        return None
    names = SCANNER_LAYERS if given in ("all", True) else tuple(name.upper() for name in _listed(given))
    if names != tuple(name for name in SCANNER_LAYERS if name in names):
        raise BadOption(
            f"--scanner-layers takes all, or some of {','.join(SCANNER_LAYERS)} in that order, not {given!r}."
        )
    return names


def _role(name: str) -> str:
    """Returns the role of that name. A unit of time may be plural, as in `years`."""
    if (unit := str(name).removesuffix("s")) in DAYS_PER_UNIT:
        return unit
    if name not in ROLES:
        raise InputError(
            f"{name!r} is not a role. The roles are {', '.join(ROLES)} and year.", "unknown-role"
        )
    return name


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(math.isfinite, value))
