"""How to read a source: the keywords of `prepare` and `inspect`, each named for its command-line flag."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from octjax.common.files import Location


@dataclass(frozen=True, kw_only=True)
class ScanOptions:
    """How to read a source's scans. In Python, a pair such as HxW is a tuple.

    Tables and folders:
        columns (--column ROLE=HEADER): The header that holds a role, like `eye=Laterality`. It may be
            repeated. In Python, it is a dict.
        pattern (--pattern PATTERN): Reads roles from paths, like `'{patient_id}/W{week}/{eye}/*'`.
        root (--root FOLDER): Where a manifest's paths start. By default, that is its own folder.
        encoding (--encoding NAME): Of a text table, like cp1251. By default, it is detected and printed.
        date_format (--date-format FORMAT): Like `%d/%m/%Y`; for day numbers, their origin, like `sas`.
        shifted_dates (--shifted-dates): Accepts visits in the future or before 1991.
        decimal (--decimal MARK): `.` or `,`, where the numbers leave it open.
        skip_bad (--skip-bad): Leaves out bad rows and unreadable files, and records them.

    Answers to doubts, which an error asks for:
        hidden_rows (--hidden-rows): What to do with the rows that a workbook does not show.
        swapped_dates (--swapped-dates): What to do with dates whose day and month seem to be swapped.
        doubtful_dates (--doubtful-dates): What to do with headers' dates that may not be the visit's.
        accept (--accept DOUBT,...): Goes on despite these doubts: `blanks`, `blank-scans`, `eyes`,
            `multiline-cells` and `patient-ids`; `stored-scans` and `new-patients` when a store changes; and
            `spacing`, when a model is given a store whose scans show another field than its own.

    Patients:
        patient_per_image (--patient-per-image): A scan without a patient id is its own patient.
        patient_ids (--patient-ids): Whether an id is one person at every site.
        similar_ids (--similar-ids): Whether `007` and `7` are one patient or site, and `Mild` and `mild` one
            class.

    Pixels:
        size (--size HxW): The size of the stored scans.
        channels (--channels): By default, there are 3 if any scan has colour, and otherwise 1.
        slices (--slices): The B-scans taken from a volume.
        modality (--modality NAME): The DICOM files to take: `OPT` (OCT) or `OP` (photographs).
        pixel_range (--pixel-range BLACK:WHITE): For pixels with more than 8 bits, like `0:4095`.
        cube_shape (--cube-shape ASCANSxBSCANS): Of Cirrus .img cubes whose names lack it, like `512x128`.
        variables (--variables ROLE=NAME,...): The array that is the `scan`, `mask` or `layers`, in a .mat
            or .npz file with several. `layers=ILM+RPE` takes an array for each surface.
        volume_axes (--volume-axes AXIS,...): The order of `slices`, `rows`, `columns` and `colours` in NIfTI,
            .npy and .mat scans.
        remove_white_borders (--remove-white-borders): Blackens the white wedges that registration leaves.
        spacing_um (--spacing-um AXIALxLATERAL): Resamples to these µm per pixel, then crops or pads to size.
        source_spacing_um (--source-spacing-um AXIALxLATERAL): The µm per pixel of scans that give none.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    pattern: str | None = None
    root: Location | None = None
    encoding: str | None = None
    date_format: str | None = None
    shifted_dates: bool = False
    decimal: Literal[".", ","] | None = None
    skip_bad: bool = False

    hidden_rows: Literal["read", "skip"] | None = None
    swapped_dates: Literal["mend", "keep"] | None = None
    doubtful_dates: Literal["use", "blank"] | None = None
    accept: Any = ()

    patient_per_image: bool = False
    patient_ids: Literal["global", "per-site"] | None = None
    similar_ids: Literal["same", "different"] | None = None

    size: tuple[int, int] = (208, 256)
    channels: Literal[1, 3] | None = None
    slices: Literal["central", "all"] = "central"
    modality: str | None = None
    pixel_range: tuple[float, float] | None = None
    cube_shape: tuple[int, int] | None = None
    variables: Any = None
    volume_axes: Any = None
    remove_white_borders: bool = False
    spacing_um: tuple[float, float] | None = None
    source_spacing_um: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class StoreOptions(ScanOptions):
    """All the options that a store records.

    A store that is older than an option has its default, which must therefore be what octjax did before.

    Masks and layers:
        mask_colours (--mask-colours COLOUR,...): The colours or values of the classes 0, 1, 2, …, like
            `black,red,lime`.
        mask_ignore (--mask-ignore VALUE|COLOUR): Marks the pixels that nobody graded, like 255.
        mask_labels (--mask-labels NAME,...): The classes 1, 2, …, as labelme or the masks' paths name them.
        scanner_layers (--scanner-layers all|NAME,...): Takes these surfaces in Heidelberg's .vol and XML
            files as tracings, like `ILM,BM`.

    Splits:
        split (--split TRAIN/VAL/TEST): Splits anew in these shares; `given` keeps splits that share
            patients. By default, they are the source's own, or else 70/15/15.
        stratify (--stratify COLUMN,...): Keeps these columns in proportion in each split.
        seed (--seed S): The seed of the split, by default 0.

    Labels from another table:
        labels (--labels TABLE): Joins its labels by patient, eye and nearest date.
        label_columns (--label-column ROLE=HEADER): As `--column`, for that table. In Python, it is a dict.
        keep_labels (--keep-labels COLUMN,...): The labels to take from that table, by default all.
        tolerance_days (--tolerance-days DAYS): How far a record may be from its scan, by default 0.
        labels_for_all_visits (--labels-for-all-visits): That table's dates are labels, and not visits.
        labels_for_both_eyes (--labels-for-both-eyes): That table's column of eyes is only a label.
    """

    mask_colours: Any = None
    mask_ignore: int | str | None = None
    mask_labels: Any = None
    scanner_layers: Any = None

    split: str | Sequence[float] | None = None
    stratify: str | Sequence[str] = ()
    seed: int = 0

    labels: Location | None = None
    label_columns: Mapping[str, str] = field(default_factory=dict)
    keep_labels: str | Sequence[str] = ()
    tolerance_days: float = 0.0
    labels_for_all_visits: bool = False
    labels_for_both_eyes: bool = False
