"""All that passes between the coordinator and a site: weights and plain numbers, none of them per scan.

The coordinator sends a `Request`, and the site's `Aggregator` makes the reply that the request names.
"""

import unicodedata
from dataclasses import dataclass, field, is_dataclass
from functools import cache
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, get_args

import jax
import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize
from pydantic import ConfigDict, NonNegativeInt, PositiveInt, TypeAdapter

from octjax.data.sampling import UnitCounts
from octjax.errors import InputError
from octjax.metrics import Score
from octjax.training.objectives.base import Weights

Reply = TypeVar("Reply")
Summand = dict[str, Any]
"""A site's part of a sum: named arrays in fixed point, which a real site has also masked."""


class Part(dict[str, Any]):
    """A `Summand` as a site makes it. Only the site's own log has what it `stands_for`."""

    stands_for: dict[str, Any]


class Refusal(InputError):
    """One party will not do what another asks. Its text is sent, so it names no patient and no path."""

    code = "refused"


class StoreChanged(Refusal):
    """A site's scans or labels are no longer those with which the job began, so the job must stop."""


class AcceptRes(NamedTuple):
    """It says nothing but that the site has not refused."""


class SurveyRes(NamedTuple):
    size: tuple[int, int]
    channels: int
    surfaces: int
    preparation: dict[str, Any]
    simulated: bool
    names: tuple[str, ...] = ()  # of the surfaces or the masks' classes
    kind: str = ""  # of the label
    geometry: str = ""
    classes: tuple[str, ...] = ()
    numbered: bool = False  # whether the classes are numbers
    has_rare: bool = False  # whether there are classes that it does not name


class SiteDescription(NamedTuple):
    train_scans: PositiveInt
    train_patients: int
    epoch_size: PositiveInt  # examples in one epoch
    batch_size: PositiveInt
    batch: dict[str, tuple[str, tuple[int, ...]]]  # each array's type and shape, by its path
    gaps_days: tuple[float, ...]  # the shortest and the longest that a forecaster learns from
    validates: bool
    checked_keys: bool = False  # whether it has been given the other sites' fingerprints
    units: UnitCounts | None = None  # for a model of a unit

    @property
    def epoch_steps(self) -> int:
        return -(-self.epoch_size // self.batch_size)


class Cohort(NamedTuple):
    """The sites of one sum, and the terms on which it is unmasked."""

    purpose: str = ""  # which no other sum of the job has
    sites: tuple[str, ...] = ("",)
    fewest: int = 1  # of them, over whom it may be unmasked; 1 if it is not masked
    sizes: dict[str, float] = {}  # noqa: RUF012
    """What each site counts for, or its patients. Each checks its own, and all are told the same."""
    sealed: dict[str, dict[str, bytes]] = {}  # noqa: RUF012
    """The shares of the masks, by their sender and their receiver."""


class SumsRes(NamedTuple):
    summand: Summand


class EmbedRes(NamedTuple):
    patients: int  # whose scans it has embedded, or 0 if it will send no sums
    fewest: int  # that must be behind any total of its sums
    finite: bool
    withheld: str = ""  # why it will send none


class KeysRes(NamedTuple):
    sealing: bytes
    pairing: bytes
    certificate: bytes
    signature: bytes


class SharesRes(NamedTuple):
    shares: dict[str, bytes]  # sealed, by the site that each is for; or open, by the site whose secret it is


class ConfirmRes(NamedTuple):
    signature: bytes


class ClientConfig(NamedTuple):
    round: int  # from 0
    rounds: int
    rounds_used: int  # in which the server took this client's update
    steps: int  # of this client, in each round
    mu: float  # FedProx's, or 0
    keep_optimizer: bool
    send_best: bool  # the local epoch that does best on validation, and not the last
    max_skipped_in_a_row: int


class ClientMetrics(NamedTuple):
    finite: bool
    skipped: int
    means: dict[str, float]  # over the round's steps, without any that too few patients are behind
    sent_step: int  # of the round, after which the weights were taken
    score: Score | None  # of those weights, if validation chose them


class FitRes(NamedTuple):
    summand: Summand | None  # its share of the mean weights and losses, if they are finite
    kept: Weights  # those that are not shared, whose mean completes the model
    metrics: ClientMetrics  # under masks, its own losses and score are NaN


class Bins(NamedTuple):
    """Each row is of some scans of one class whose outputs are alike."""

    scans: np.ndarray
    patients: np.ndarray
    targets: np.ndarray  # the scans' mean
    outputs: np.ndarray
    spreads: np.ndarray | None  # the outputs' standard deviation, as a vector along their widest direction


class EvaluateRes(NamedTuple):
    """Under masks, the values of the site's own score and figures are NaN."""

    summand: Summand  # its score, figures, counts and bins
    score: Score | None
    figures: dict[str, float]  # more to log
    binned: bool = False  # whether it has added any bin
    withheld: str = ""  # why there is no score


class ScoreRow(NamedTuple):
    metric: str
    value: float
    low: float
    high: float
    scans: int
    patients: int
    name: str = ""  # of the surface or the masks' class, unless it is over all of them
    unit: str = ""


class ScoreRes(NamedTuple):
    scores: list[ScoreRow]  # the main metric first
    left_out: int | None  # None if it is withheld
    bins: Bins | None
    overlap: str
    preparation: str  # how the scans were prepared otherwise than the model's, if they were


class Request(Generic[Reply]):
    verb: ClassVar[str]
    """The method that answers it."""
    growth: ClassVar[int] = 1
    """How many times as large as the request's arrays the reply's may be."""

    @classmethod
    def reply_type(cls) -> type[Reply]:
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Summed(Request[Reply]):
    """Its reply has a `summand`, of which the coordinator gets only the sites' total."""

    growth = 4
    cohort: Cohort = field(default=Cohort(), kw_only=True)

    @property
    def purpose(self) -> str:
        """Names the sum, for people and for the sites. Sums of one purpose must be over the same sites."""
        raise NotImplementedError


@dataclass(frozen=True)
class AcceptIns(Request[AcceptRes]):
    """Asks only whether the site takes part in the job as it stands."""

    verb = "accept"


@dataclass(frozen=True)
class SurveyIns(Request[SurveyRes]):
    """Asks what the site's store holds, so that the sites can agree on one task."""

    verb = "survey"


@dataclass(frozen=True)
class DescribeIns(Request[SiteDescription]):
    verb = "describe"


@dataclass(frozen=True)
class SumsIns(Summed[SumsRes]):
    """Asks for the sums over the training scans to which the task is fitted."""

    verb, purpose = "sums", "the task's sums"


@dataclass(frozen=True)
class CheckIns(Summed[SumsRes]):
    """Asks for an input check that is fitted to the site's training scans. The model takes their mean."""

    verb, purpose = "check", "the input check"


@dataclass(frozen=True)
class FitIns(Summed[FitRes]):
    verb, growth = "fit", 1
    weights: Weights  # the shared ones; those that stay at the sites are None
    config: ClientConfig

    @property
    def purpose(self) -> str:
        return f"round {self.config.round + 1}"


@dataclass(frozen=True)
class EvaluateIns(Summed[EvaluateRes]):
    verb = "evaluate"
    weights: Weights
    calibrating: bool
    round: int = 0  # from 1

    @property
    def purpose(self) -> str:
        return "calibration" if self.calibrating else f"the validation of round {self.round}"


@dataclass(frozen=True)
class NoisyIns(Summed[SumsRes]):
    """Asks for one of a private run's sums, by its name in the run's `Budget` and its number."""

    verb = "noisy"
    weights: Weights
    name: str
    number: NonNegativeInt

    @property
    def purpose(self) -> str:
        return f"the private sum {self.name} {self.number + 1}"


@dataclass(frozen=True)
class EmbedIns(Request[EmbedRes]):
    """Has the site embed this share of its training scans for a readout."""

    verb = "embed"
    weights: Weights
    share: float


@dataclass(frozen=True)
class MomentsIns(Summed[SumsRes]):
    """Asks for the `PairedStatistics.moments` of the scans that the site has embedded."""

    verb, purpose = "moments", "the readout"


@dataclass(frozen=True)
class ScatterIns(Summed[SumsRes]):
    """Asks for the `PairedStatistics.scatter` of the scans that the site has embedded."""

    verb, purpose = "scatter", MomentsIns.purpose
    matrix: np.ndarray
    mean: np.ndarray | None


@dataclass(frozen=True)
class ScoreIns(Request[ScoreRes]):
    """Has the site score the job's model on its test patients."""

    verb = "test"


class MaskStep(Request[Reply]):
    """One of the four exchanges around a masked sum, in which nothing depends on a patient."""


@dataclass(frozen=True)
class KeysIns(MaskStep[KeysRes]):
    verb = "keys"
    purpose: str


@dataclass(frozen=True)
class SharesIns(MaskStep[SharesRes]):
    verb = "shares"
    cohort: Cohort
    keys: dict[str, KeysRes]


@dataclass(frozen=True)
class ConfirmIns(MaskStep[ConfirmRes]):
    verb = "confirm"
    sites: tuple[str, ...]  # whose masked parts have arrived


@dataclass(frozen=True)
class UnmaskIns(MaskStep[SharesRes]):
    verb = "unmask"
    signatures: dict[str, bytes]


def request_types(base: Any = Request) -> dict[str, Any]:
    """Returns each kind of request, by its verb."""
    own = {vars(base)["verb"]: base} if "verb" in vars(base) else {}
    return own | {verb: x for kind in base.__subclasses__() for verb, x in request_types(kind).items()}


def printable(text: object) -> str:
    """Keeps another party's words from steering a terminal. Any space or joiner in a name stays."""

    def is_harmless(letter: str) -> bool:
        return letter.isprintable() or unicodedata.category(letter) == "Zs" or letter in "\u200c\u200d"

    return "".join(letter if is_harmless(letter) else " " for letter in str(text)[:2_000])


def to_bytes(message: Any) -> bytes:
    return msgpack_serialize(as_plain(message), in_place=True)


def from_bytes(kind: type[Reply], encoded: bytes) -> Reply:
    """Builds only the type that the receiver expects, and checks each field, so a message can run no code.

    It raises `Refusal` if that is what was sent.
    """
    fields = as_plain(msgpack_restore(encoded))
    if "refused" in fields:
        raise (StoreChanged if fields.get("changed") else Refusal)(printable(fields["refused"]))
    return typed(kind, fields)


def typed(kind: Any, fields: Any) -> Any:
    return _adapter(kind).validate_python([fields])[0]


def as_plain(value: Any) -> Any:
    """Returns a message as dicts, lists, NumPy's arrays, numbers and printable text."""
    if is_dataclass(value) or hasattr(value, "_asdict"):
        value = vars(value) if is_dataclass(value) else value._asdict()
    if isinstance(value, dict):
        return {printable(name): as_plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_plain, value))
    if isinstance(value, jax.Array | np.generic):
        return value.item() if isinstance(value, np.generic) else np.asarray(value)
    return printable(value) if isinstance(value, str) else value


@cache
def _adapter(kind: Any) -> TypeAdapter:
    # Only within a list does a dataclass take these settings.
    return TypeAdapter(list[kind], config=ConfigDict(arbitrary_types_allowed=True, extra="forbid"))
