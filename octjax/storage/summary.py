"""What `summary.json` says, as a typed record: all that a report needs besides the tables."""

import json
import math
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, PlainSerializer

from octjax.common.files import write_whole
from octjax.errors import InputError
from octjax.statistics import Estimate
from octjax.storage.migrations.results import summary_from_format_1
from octjax.storage.run import Run

FORMAT_VERSION = 2
INSIDE, OUTSIDE = "test", "outside"
"""The cohort that the models are made on, and the name of an only outside one."""
COVARIATES = "covariates"
"""The name of the model that has the clinical columns alone."""


def combined_name(encoder: str) -> str:
    return f"{encoder} + {COVARIATES}"


def _read_interval(given: Any) -> Any:
    return {name: math.nan if x is None else x for name, x in given.items()} if type(given) is dict else given


def _write_interval(found: Estimate) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in found._asdict().items()}


Interval = Annotated[Estimate, BeforeValidator(_read_interval), PlainSerializer(_write_interval)]
"""What is undefined is NaN here, and null in JSON."""
_AS_OBJECT = PlainSerializer(lambda row: row._asdict())


class Counts(BaseModel):
    scans: int
    patients: int


class ClassCounts(Counts):
    name: str
    sensitivity: Interval | None = None
    """A model's, in `InternalResults` of three classes or more."""


class Column(BaseModel):
    """The patients of one split, by one column: its `quartiles` if it is a measurement, or else `counts`."""

    missing: int
    quartiles: list[float | None] = []
    counts: dict[str, int] = {}


class Split(Counts):
    eyes: int
    sites: int = 0
    classes: list[ClassCounts] = []
    columns: dict[str, Column] = {}


class Cohort(BaseModel):
    simulated: bool
    unknown_patients: int
    """The number of scans that count as patients of their own."""
    size: str
    splits: dict[str, Split]


class Flow(BaseModel):
    """From a store to the splits that a task used."""

    store: Counts
    excluded: dict[str, int]
    patients_lost: int
    included: Counts
    splits: dict[str, Split]


class Scored(BaseModel):
    """What got one result: each scan, visit, eye or patient."""

    per: str = "scan"
    count: int
    classes: dict[str, int] = {}
    pooling: str = ""
    """Sentences on what a unit is, and on its truth."""
    mixed: int = 0
    """The number of units whose scans differ in their labels."""
    excluded: dict[str, int] = {}


class OutsideClass(Counts):
    theirs: str
    ours: str | None
    """The class that it counts as, or None if it is left out."""


class TaskInCohort(Counts):
    unit: str
    """That of the main metric."""
    classes: list[ClassCounts] = []
    excluded: dict[str, int] = {}
    cautions: list[str]
    flow: Flow | None = None
    scored: Scored
    their_classes: list[OutsideClass] = []


class Coefficient(BaseModel):
    """One term of a regression on the clinical columns."""

    term: str
    effect: str
    """What the `estimate` is, such as "odds ratio"."""
    estimate: Interval
    p: float


class TaskSummary(BaseModel):
    name: str
    kind: str
    label: str
    window_days: float | None = None
    definition: str = ""
    metric: str
    main_encoder: str
    """The name of the model that did best on validation."""
    image_encoder: str = ""
    """With clinical columns, that of the best that has the image alone."""
    coefficients: list[Coefficient] = []
    cohorts: dict[str, TaskInCohort]


class InternalResults(BaseModel):
    """A model's results in its own cohort. Model files hold them too."""

    split: str
    """"test", "cross-validation", or "validation", on which the threshold was chosen too."""
    scans: int
    patients: int | None
    classes: list[ClassCounts]
    scores: dict[str, Interval]
    unit: str = ""
    """That of the main metric."""
    per: str = "scan"
    """What got one result."""


class SavedModel(BaseModel):
    """How the one model that is kept of an encoder did on one task and cohort."""

    labels: int
    labelled: str = "scan"
    """What `labels` counts."""
    unlabelled_scans: int = 0
    """Those that it also learnt from, by self-training."""
    inner_folds: int = 0
    """In a small cohort, the folds that took the place of validation. `labels` then counts both splits."""
    pooling: str = ""
    """Sentences on how it pools the scans of a unit."""
    run: int = 0
    repeat: int = 0
    scores: dict[str, Interval]
    threshold: float | None = None
    thresholds: list[float | None] = []
    """Under cross-validation, each fold's."""
    rule: str = ""
    no_signal: bool = False
    caution: str = ""
    inside: InternalResults | None = None


class EncoderSummary(BaseModel):
    name: str
    kind: str
    network: str
    overlap: str
    cautions: list[str] = []
    """Of overlap with the inside test patients. Model files repeat them, so they name no outside cohort."""
    log: list[dict[str, Any]] = []


class OverlapCheck(NamedTuple):
    """Whether one model learnt from the tested patients of one cohort."""

    who: str
    whose: str
    """The patients that were looked for."""
    status: Literal["checked", "unchecked", "doubt", "found"]
    compared: str
    caution: str = ""


TransferStatus = Literal["failed", "uncertain", "unknown", "carried"]


class TransferVerdict(NamedTuple):
    """Whether a model's ranking, threshold, calibration or features have carried over to another cohort."""

    subject: str
    status: TransferStatus
    text: str


class FeatureShift(BaseModel):
    """How far a cohort's features lie from those that a model was fitted to."""

    far_share: Interval
    expected_share: float
    mean_shift: float
    percentiles: list[int]
    inside: list[float]
    outside: list[float]


class Validation(BaseModel):
    """What `validate` knows of the fixed model."""

    model: dict[str, Any]
    inside: InternalResults
    shift: FeatureShift | None
    preparation: str
    """A warning if these scans were prepared unlike the model's own."""
    verdicts: list[Annotated[TransferVerdict, _AS_OBJECT]] = []


class Study(BaseModel):
    classes: list[str]
    ordered: bool
    labels: dict[str, str]
    """The column of the "reference" labels, and of any "clinical" ones."""
    excluded: dict[str, dict[str, int]]
    margin: float
    origin: str | None
    maps: dict[str, Any] | None
    privacy: list[dict[str, Any]] = []
    """The guarantee of each private model, by rising ε."""
    unit: str = "scan"


class Segmentation(BaseModel):
    names: list[str]
    """Of the surfaces, or of the classes of a mask."""
    measured: list[str]
    model: dict[str, Any]


class Summary(BaseModel):
    """That of an evaluation, a validation, a study or a segmentation."""

    format_version: int = FORMAT_VERSION
    cohorts: dict[str, Cohort]
    leakage: list[Annotated[OverlapCheck, _AS_OBJECT]]
    encoders: list[EncoderSummary] = []
    tasks: list[TaskSummary] = []
    models: dict[str, dict[str, dict[str, SavedModel]]] = {}
    """By cohort, task and encoder."""
    figures: dict[str, Any] = {}
    """The numbers behind each kind of figure."""
    covariates: list[str] = []
    notes: list[str] = []
    folds: int = 0
    dealt_anew: bool = False
    """Whether each repeat had folds of its own."""
    small_sample_correction: bool = True
    """False where each resample drew all patients, as earlier releases' did."""
    input_check: dict[str, int] = {}
    """Of a validation, how many of the tested scans have each status."""
    validation: Validation | None = None
    study: Study | None = None
    segmentation: Segmentation | None = None

    @classmethod
    def read(cls, run: Run) -> "Summary":
        with run.refusing_unfinished():
            stored = json.loads((run.path / Run.SUMMARY).read_bytes())
            if (version := stored.get("format_version", 1)) <= FORMAT_VERSION:
                return cls.model_validate(summary_from_format_1(stored, run.path) if version == 1 else stored)
        raise InputError(
            f"{run.path} has results of format {version}. Upgrade octjax to open them.", "later-format"
        )

    def write(self, run: Run) -> None:
        write_whole(run.path / Run.SUMMARY, json.dumps(self.model_dump()).encode())
