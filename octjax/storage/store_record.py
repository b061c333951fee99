"""What a store says of itself: the contents of its store.json and history.json, as typed records.

They have only today's form. `migrations/store.py` gives an older store that form when it is opened.
"""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from octjax import __version__
from octjax.storage.options import StoreOptions

FORMAT_VERSION = 2


class SkippedRow(NamedTuple):
    """A row or file that `--skip-bad` left out."""

    error: str
    patient: str | None


@dataclass(frozen=True)
class Withdrawn:
    """Digests by which withdrawn patients are recognised without being named (see `ingest/update/`)."""

    ids: frozenset[str] = frozenset()
    plain_ids: frozenset[str] = frozenset()
    pixels: frozenset[str] = frozenset()
    paths: frozenset[str] = frozenset()
    numbering: frozenset[str] = frozenset()
    """Whether the ids were "global" or "per-site". A store that replaces another may number otherwise."""

    def __or__(self, other: "Withdrawn") -> "Withdrawn":
        return Withdrawn(**{name: found | getattr(other, name) for name, found in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class StoreRecord:
    """The contents of store.json. The defaults suit a store that exists only in memory."""

    # What follows from the store's other files. Their writer fills it in.
    format_version: int = FORMAT_VERSION
    octjax_version: str = __version__
    fingerprint: str = ""
    protocol_fingerprint: str | None = None
    file_hashes: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    spacing_um: tuple[float, float] | None = None

    # How it was made
    cohort: str = ""
    time: str | None = None
    """What the column `day` was read from: "date", a unit such as "week", or "mixed" for both kinds."""
    sources: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    """The names of later sources, and those that were put in front of their paths."""
    options: StoreOptions = field(default_factory=StoreOptions)
    skipped: tuple[SkippedRow, ...] = ()

    # What later changes need
    folders: tuple[str, ...] | None = None
    """Digests of the folders from which the sources' paths count, or None if they are unknown."""
    modalities: tuple[str, ...] = ()
    """What its DICOM files said that they are."""
    mask_classes: tuple[tuple[int, str | None], ...] = ()
    """The classes that its masks had, and the colour of each."""
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """All the group names that sources gave a patient, for each patient who was given any."""
    shares: tuple[float, ...] | None = None
    """The shares of the splits for new patients. They are fixed when patients first come or go."""
    cached_as: tuple[str, ...] = ()
    """The keys that its cached features had before it changed."""
    withdrawn: Withdrawn = Withdrawn()

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "StoreRecord":
        """Raises `KeyError`, `TypeError` or `ValueError` unless `stored` has today's form."""
        values = {each.name: _with_tuples(stored[each.name]) for each in fields(cls)}
        skipped = zip(stored["skipped"], stored["skipped_patients"], strict=True)
        values["skipped"] = tuple(SkippedRow(*row) for row in skipped)
        values["options"] = StoreOptions(**values["options"])
        values["withdrawn"] = Withdrawn(**{name: frozenset(x) for name, x in values["withdrawn"].items()})
        return cls(**values)

    def as_json(self) -> str:
        values = asdict(self) | {
            "skipped": [row.error for row in self.skipped],
            "skipped_patients": [row.patient for row in self.skipped],
            # Sorted, so that the order does not tell which digests are one patient's.
            "withdrawn": {name: sorted(found) for name, found in vars(self.withdrawn).items()},
        }
        return json.dumps(values, indent=2, default=str) + "\n"


@dataclass(frozen=True)
class HistoryEntry:
    """One change to a store. history.json is a list of these, oldest first."""

    date: str
    change: str
    """A sentence, which names no patient."""
    fingerprint_before: str
    labels: list[str]
    """The labels that it changed."""


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
