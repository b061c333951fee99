"""Checks the keywords of `prepare` and `inspect`, which `storage/options.py` lists."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from octjax.common.files import local_path
from octjax.errors import InputError
from octjax.ingest.colours import parse_colours, parse_ignored
from octjax.ingest.limits import MAX_PIXELS
from octjax.storage.options import StoreOptions
from octjax.storage.roles import DAYS_PER_UNIT, ROLES
from octjax.storage.splits import parse_shares

SCANNER_LAYERS = ("ILM", "RNFL", "GCL", "IPL", "INL", "OPL", "ELM", "PR1", "PR2", "RPE", "BM")
"""Heidelberg's names of its surfaces, from the top down."""
AXES = {"slices": "z", "rows": "y", "columns": "x", "colours": "c"}
DOUBTS = ("blanks", "eyes", "multiline-cells", "patient-ids", "stored-scans", "new-patients", "spacing")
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
        for name in ("columns", "label_columns"):
            headers = {_role(role): header for role, header in getattr(self, name).items()}
            object.__setattr__(self, name, headers)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                named = " or ".join(repr(choice) for choice in choices if choice is not None)
                raise InputError(f"--{name.replace('_', '-')} takes {named}, not {getattr(self, name)!r}.")
        for name in ("size", "cube_shape", "spacing_um", "source_spacing_um"):
            pair = getattr(self, name)
            if pair is not None and not (_is_pair(pair) and min(pair) > 0):
                raise InputError(f"--{name.replace('_', '-')} takes two positive numbers, not {pair!r}.")
        if any(side % 1 for side in self.size) or math.prod(self.size) > MAX_PIXELS:
            raise InputError(f"--size takes whole pixels, {MAX_PIXELS:,} at most in all, not {self.size!r}.")
        object.__setattr__(self, "size", tuple(map(int, self.size)))
        if (span := self.pixel_range) is not None and not (_is_pair(span) and span[0] < span[1]):
            raise InputError(f"--pixel-range takes the values of black and white, like 0:4095, not {span!r}.")
        if not self.tolerance_days >= 0:
            raise InputError(f"--tolerance-days cannot be {self.tolerance_days}. Give 0 or more days.")
        if self.split not in (None, "given"):
            parse_shares(self.split)
        object.__setattr__(self, "mask_colours", parse_colours(_listed(self.mask_colours or ())))
        object.__setattr__(self, "mask_ignore", parse_ignored(self.mask_ignore, self.mask_colours))
        object.__setattr__(self, "mask_labels", _names(self.mask_labels, "--mask-labels"))
        object.__setattr__(self, "variables", _variables(self.variables))
        object.__setattr__(self, "volume_axes", _volume_axes(self.volume_axes))
        object.__setattr__(self, "scanner_layers", _scanner_layers(self.scanner_layers))
        object.__setattr__(self, "accept", tuple(_listed(self.accept)))
        if not set(self.accept) <= set(DOUBTS):
            raise InputError(f"--accept takes some of {','.join(DOUBTS)}, not {','.join(self.accept)!r}.")

    def stop_unless_accepted(self, doubt: str, fault: str, harmless_if: str) -> None:
        """Raises `InputError` with the `fault`, unless --accept names this one of the `DOUBTS`."""
        if doubt not in self.accept:
            raise InputError(f"{fault} If {harmless_if}, pass --accept {','.join((*self.accept, doubt))}.")


_CHOICES = {
    "decimal": (None, ".", ","),
    "hidden_rows": (None, "read", "skip"),
    "swapped_dates": (None, "mend", "keep"),
    "doubtful_dates": (None, "use", "blank"),
    "patient_ids": (None, "global", "per-site"),
    "similar_ids": (None, "same", "different"),
    "channels": (None, 1, 3),
    "slices": ("central", "all"),
}


def _listed(names: str | Sequence[str]) -> list[str]:
    return [str(name).strip() for name in (names.split(",") if isinstance(names, str) else names)]


def _names(given: str | Sequence[str] | None, flag: str) -> tuple[str, ...] | None:
    names = tuple(_listed(given or ()))
    if "" in names or len(set(names)) < len(names) or len(names) > 254:
        raise InputError(f"{flag} takes different names, with commas between them, not {given!r}.")
    return names or None


def _variables(given: str | Sequence[str] | None) -> tuple[str, ...] | None:
    pairs = _names(given, "--variables")
    if not all(pair.startswith(("scan=", "mask=", "layers=")) for pair in pairs or ()):
        raise InputError(f"--variables takes scan=NAME, mask=NAME or layers=NAME, not {given!r}.")
    return pairs


def _volume_axes(given: str | Sequence[str] | None) -> tuple[str, ...] | None:
    axes = _names(given, "--volume-axes")
    if axes and not {"rows", "columns"} <= set(axes) <= set(AXES):
        raise InputError(
            f"--volume-axes takes an array's axes in order, of {', '.join(AXES)}, not {given!r}."
        )
    return axes


def _scanner_layers(given: str | Sequence[str] | None) -> tuple[str, ...] | None:
    if not given:
        return None
    names = SCANNER_LAYERS if given in ("all", True) else tuple(name.upper() for name in _listed(given))
    if names != tuple(name for name in SCANNER_LAYERS if name in names):
        raise InputError(
            f"--scanner-layers takes all, or some of {','.join(SCANNER_LAYERS)} in that order, not {given!r}."
        )
    return names


def _role(name: str) -> str:
    """Returns the role of that name. A unit of time may be plural, as in `years`."""
    if (unit := str(name).removesuffix("s")) in DAYS_PER_UNIT:
        return unit
    if name not in ROLES:
        raise InputError(f"{name!r} is not a role. The roles are {', '.join(ROLES)} and year.")
    return name


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(math.isfinite, value))
