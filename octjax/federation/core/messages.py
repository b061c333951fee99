"""All that passes between the server and a client: weights and plain numbers, none of them per scan."""

from typing import Any, NamedTuple

from flax.serialization import msgpack_restore, msgpack_serialize

from octjax.metrics import Score
from octjax.training.objectives.base import Weights


class SiteDescription(NamedTuple):
    name: str
    train_scans: int
    epoch_size: int  # examples in one epoch
    batch_size: int

    @property
    def epoch_steps(self) -> int:
        return -(-self.epoch_size // self.batch_size)


class ClientConfig(NamedTuple):
    round: int  # from 0
    rounds: int
    steps: int  # of this client, in each round
    seed: int  # of the run's first weights
    mu: float  # FedProx's, or 0
    keep_optimizer: bool
    send_best: bool  # the local epoch that does best on validation, and not the last
    max_skipped_in_a_row: int


class ClientMetrics(NamedTuple):
    finite: bool
    skipped: int
    means: dict[str, float]  # over the round's steps
    sent_step: int  # of the round, after which the weights were taken
    score: Score | None  # of those weights, if validation chose them


class FitIns(NamedTuple):
    weights: Weights  # the shared ones; those that stay at the sites are None
    config: ClientConfig


class FitRes(NamedTuple):
    weights: Weights
    metrics: ClientMetrics


class EvaluateIns(NamedTuple):
    weights: Weights


class EvaluateRes(NamedTuple):
    score: Score | None  # None where the site has too few validation scans
    scans: int


_TUPLES = SiteDescription, ClientConfig, ClientMetrics, FitIns, FitRes, EvaluateIns, EvaluateRes, Score
_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (*_TUPLES, Weights)}
_TYPE = "__type__"


def to_bytes(message: Any) -> bytes:
    return msgpack_serialize(_plain(message), in_place=True)


def from_bytes(encoded: bytes) -> Any:
    """Builds only the types of this module, so a message can run no code."""
    return _typed(msgpack_restore(encoded))


def _plain(value: Any) -> Any:
    if isinstance(value, (*_TUPLES, Weights)):
        fields = vars(value) if isinstance(value, Weights) else value._asdict()
        return {_TYPE: type(value).__name__, "fields": _plain(fields)}
    return {name: _plain(inner) for name, inner in value.items()} if isinstance(value, dict) else value


def _typed(value: Any) -> Any:
    if isinstance(value, dict) and _TYPE in value:
        return _TYPES[value[_TYPE]](**_typed(value["fields"]))
    return {name: _typed(inner) for name, inner in value.items()} if isinstance(value, dict) else value
