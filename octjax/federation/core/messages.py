"""All that passes between the coordinator and a site: weights and plain numbers, none of them per scan.

The coordinator sends a `Request`, and the site's `Aggregator` makes the reply that the request names.
"""

import unicodedata
from dataclasses import dataclass, is_dataclass
from functools import cache
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, get_args

import jax
import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize
from pydantic import ConfigDict, PositiveInt, TypeAdapter

from octjax.errors import InputError
from octjax.metrics import Score
from octjax.training.objectives.base import Weights

Reply = TypeVar("Reply")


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

    @property
    def epoch_steps(self) -> int:
        return -(-self.epoch_size // self.batch_size)


class SumsRes(NamedTuple):
    total: np.ndarray
    withheld: str = ""  # why the total is 0, if that is not the sum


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
    weights: Weights
    kept: Weights  # those that are not shared, whose mean completes the model
    metrics: ClientMetrics


class Bins(NamedTuple):
    """Each row is of some scans of one class whose outputs are alike."""

    scans: np.ndarray
    patients: np.ndarray
    targets: np.ndarray  # the scans' mean
    outputs: np.ndarray
    spreads: np.ndarray | None  # the outputs' standard deviation, as a vector along their widest direction


class EvaluateRes(NamedTuple):
    score: Score | None
    scans: int  # of the classes that enough patients have
    bins: Bins | None
    figures: dict[str, float]  # more to log
    rare_scans: int = 0  # a guess at those of the other classes, which does not depend on their number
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

    @classmethod
    def reply_type(cls) -> type[Reply]:
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]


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
class SumsIns(Request[SumsRes]):
    """Asks for the sums over the training scans to which the task is fitted."""

    verb = "sums"


@dataclass(frozen=True)
class FitIns(Request[FitRes]):
    verb = "fit"
    weights: Weights  # the shared ones; those that stay at the sites are None
    config: ClientConfig


@dataclass(frozen=True)
class EvaluateIns(Request[EvaluateRes]):
    verb = "evaluate"
    weights: Weights
    calibrating: bool


@dataclass(frozen=True)
class EmbedIns(Request[SumsRes]):
    """Has the site embed this share of its training scans for a readout, and asks for their moments."""

    verb = "embed"
    weights: Weights
    share: float


@dataclass(frozen=True)
class ScatterIns(Request[SumsRes]):
    """Asks for the `PairedStatistics.scatter` of the scans that the site has embedded."""

    verb = "scatter"
    matrix: np.ndarray
    mean: np.ndarray | None


@dataclass(frozen=True)
class ScoreIns(Request[ScoreRes]):
    """Has the site score the job's model on its test patients."""

    verb = "test"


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
