"""How to read a source: the keywords of `prepare` and `inspect`, each named for its command-line flag."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from octjax.common.files import Location


@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    """The options that a store records. See docs/data.md for what each does.

    A store that is older than an option has its default, which must therefore be what octjax did before.
    """

    # Tables and folders
    columns: Mapping[str, str] = field(default_factory=dict)
    pattern: str | None = None
    root: Location | None = None
    encoding: str | None = None
    date_format: str | None = None
    shifted_dates: bool = False
    decimal: Literal[".", ","] | None = None
    skip_bad: bool = False

    # The answers to doubts that would stop the reading
    hidden_rows: Literal["read", "skip"] | None = None
    swapped_dates: Literal["mend", "keep"] | None = None
    doubtful_dates: Literal["use", "blank"] | None = None
    accept: Any = ()

    # Patients
    patient_per_image: bool = False
    patient_ids: Literal["global", "per-site"] | None = None
    similar_ids: Literal["same", "different"] | None = None

    # Pixels; pairs are (vertical, horizontal)
    size: tuple[int, int] = (208, 256)
    channels: Literal[1, 3] | None = None
    slices: Literal["central", "all"] = "central"
    modality: str | None = None
    pixel_range: tuple[float, float] | None = None
    cube_shape: tuple[int, int] | None = None  # A-scans by B-scans, where a Cirrus file's name lacks them
    variables: Any = None  # the arrays to take from a .mat or .npz file
    volume_axes: Any = None
    remove_white_borders: bool = False
    spacing_um: tuple[float, float] | None = None
    source_spacing_um: tuple[float, float] | None = None

    # Masks and layers; a list may be one text with commas
    mask_colours: Any = None
    mask_ignore: int | str | None = None
    mask_labels: Any = None
    scanner_layers: Any = None

    # Splits
    split: str | Sequence[float] | None = None
    stratify: str | Sequence[str] = ()
    seed: int = 0

    # Labels from another table
    labels: Location | None = None
    label_columns: Mapping[str, str] = field(default_factory=dict)
    keep_labels: str | Sequence[str] = ()
    tolerance_days: float = 0.0
    labels_for_all_visits: bool = False
    labels_for_both_eyes: bool = False
