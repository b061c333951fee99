"""How a model gives one answer for all the slices of a visit, an eye or a patient."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float
from scipy.special import softmax

from octjax.common.wording import counted
from octjax.errors import InputError
from octjax.storage.store import Store
from octjax.targets.base import OF_OUTPUTS, Outputs, Target
from octjax.targets.units import Index, by_size

Slices = Float[np.ndarray, "units slices values"]
Positions = Float[np.ndarray, "units slices"]
"""From −1 to 1 across a volume, and 0 if unknown."""
Mask = Bool[np.ndarray, "units slices"]
"""False where a unit with fewer slices than the others is padded."""
Linear = Callable[[Any], Any]
"""A `Probe`, which takes a row of features for each scan or unit."""

WAVES = 4
"""Attention may favour any positions that so many cosines across a volume can tell apart."""
USUAL_PERCENTILES, TOLERATED_FACTOR = (2.5, 97.5), 1.5
"""A number of slices is unusual if it lies beyond these percentiles in training by over this factor."""
_RULES = {
    "features": "answer comes from the mean, the maximum and the spread of its scans' features.",
    "attention": "score is a mean of its scans' scores, with weights learnt from those scores and positions.",
}


@dataclass(frozen=True, eq=False)
class Pooler:
    """Turns the features of a unit's slices into its outputs. It computes in NumPy or in JAX.

    Runs and model files store these fields by name.
    """

    unit: str
    method: str
    """One of `POOLINGS`. With `features`, the probe takes the three statistics of `pool_features`."""
    attention: Float[np.ndarray, "terms outputs"] | None = None
    """What the method `attention` has learnt. See `attend`."""
    slices: tuple[int, int] | None = None
    """The usual numbers of slices in a training unit, as `usual_slices` gives them."""
    central_only: bool = False
    """Whether it learnt from no more than one B-scan of each volume."""

    @classmethod
    def for_training(
        cls, store: Store, unit: str, method: str, index: Index, attention: Any = None
    ) -> "Pooler":
        """Returns a pooler that knows what it learnt from, given the unit of each training scan."""
        slices = usual_slices(index)
        return cls(unit, method, attention, slices, slices[1] == 1 or has_only_centres(store))

    def __call__(
        self, probe: Linear, target: Target, features: Slices, positions: Positions, mask: Mask
    ) -> Outputs:
        if self.method == "features":
            return probe(pool_features(features, mask))
        return self.shares(probe, target, features, positions, mask).sum(axis=1)

    def shares(
        self, probe: Any, target: Target, features: Slices, positions: Positions, mask: Mask
    ) -> Slices:
        """Returns what each slice adds to each of its unit's outputs. The shares sum to those outputs."""
        if self.method != "features":
            scores = self._scores(probe, target, features)
            return self._weights(target, scores, positions, mask) * scores
        xp, even, pooled = features.__array_namespace__(), _even(mask), pool_features(features, mask)
        # What the slices do not add by their distances from their mean is shared evenly.
        apart = features - pooled[:, None, : features.shape[2]]
        own = xp.concatenate([x * apart for x in statistic_weights(features, mask)], axis=2) @ probe.weights
        return own + even * (probe(pooled) - own.sum(axis=1))[:, None]

    def weights(
        self, probe: Linear, target: Target, features: Slices, positions: Positions, mask: Mask
    ) -> Slices:
        """Returns the weight of each slice's score in each output, for any method but `features`."""
        return self._weights(target, self._scores(probe, target, features), positions, mask)

    def _scores(self, probe: Linear, target: Target, features: Slices) -> Slices:
        outputs = probe(features.reshape(-1, features.shape[2]))
        scores = target.pooling().scores(outputs) if self.method in OF_OUTPUTS else outputs
        return scores.reshape(*features.shape[:2], -1)

    def _weights(self, target: Target, scores: Slices, positions: Positions, mask: Mask) -> Slices:
        if self.attention is not None:
            return attend(self.attention, scores, positions, mask)
        reduction = target.pooling(self.method).reduction
        if reduction == "mean":
            return np.ones((1, 1, scores.shape[2])) * _even(mask)
        return _highest(scores if reduction == "max" else -scores, mask)

    def over(
        self,
        probe: Linear,
        target: Target,
        features: Float[np.ndarray, "scans features"] | Callable[[np.ndarray], np.ndarray],
        positions: Float[np.ndarray, " scans"],
        index: Index,
    ) -> Outputs:
        """Returns the outputs of units of any sizes. `features` may be a function of the scans' places."""
        read = features if callable(features) else features.__getitem__
        units, outputs = [], []
        for places in by_size(index):
            slices = read(places.ravel()).reshape(*places.shape, -1)
            outputs.append(self(probe, target, slices, positions[places], np.ones(places.shape, bool)))
            units.append(index[places[:, 0]])
        return np.concatenate(outputs)[np.concatenate(units).argsort()]

    def rescaled(self, scale: float) -> "Pooler":
        """Returns the pooler that attends alike once the probe's outputs are multiplied by `scale`."""
        return self if self.attention is None else replace(self, attention=rescaled(self.attention, scale))

    def describe(self, target: Target) -> str:
        """Says in a sentence how it pools, and how many slices it is used to."""
        rule = _RULES.get(self.method) or target.pooling(self.method).rule
        usual = f" It learnt from {self.unit}s of {_span(*self.slices)}." if self.slices else ""
        return f"Each {self.unit}'s {rule}{usual}"

    def unusual(self, counts: np.ndarray) -> Bool[np.ndarray, " units"]:
        """Marks the units whose numbers of slices differ much from those in training."""
        fewest, most = self.slices or (0, np.inf)
        return (counts * TOLERATED_FACTOR < fewest) | (counts > most * TOLERATED_FACTOR)

    def caution(self, counts: np.ndarray, unit: str = "") -> str:
        """Returns a warning if any of these numbers of slices is unusual."""
        if not len(odd := counts[self.unusual(counts)]) or not self.slices:
            return ""
        return (
            f"The model learnt from {self.unit}s of {_span(*self.slices)}, so it may be wrong for the "
            f"{counted(len(odd), unit or self.unit)} with {_span(odd.min(), odd.max())}."
        )

    def check_slices(self, store: Store) -> None:
        """Refuses a store that lacks the slices which the model needs, as it would miss what they show."""
        if has_only_centres(store) and not self.central_only:
            raise InputError(
                f"The model judges every slice of each {self.unit}, but {store.path} kept only the central "
                "B-scan of each volume. Prepare it again with --slices all.",
                "central-only",
            )


def pool_features(features: Slices, mask: Mask) -> Float[np.ndarray, "units statistics"]:
    """Returns the mean, the maximum and the standard deviation of each feature, side by side."""
    xp, even = features.__array_namespace__(), _even(mask).astype(features.dtype)
    mean = (even * features).sum(axis=1)
    most = (_highest(features, mask) * features).sum(axis=1)
    # The plain root has no gradient at zero.
    spread = xp.sqrt((even * (features - mean[:, None]) ** 2).sum(axis=1) + 1e-20)
    return xp.concatenate([mean, most, spread], axis=1)


def statistic_weights(features: Slices, mask: Mask) -> tuple[Slices, Slices, Slices]:
    """Returns the weights by which each of those three is a sum over the slices' features."""
    mean, _, spread = features.__array_namespace__().split(pool_features(features, mask)[:, None], 3, axis=2)
    return _even(mask), _highest(features, mask), _even(mask) * (features - mean) / spread


def attend(attention: Any, scores: Slices, positions: Positions, mask: Mask) -> Slices:
    """Returns each slice's weight for each output: a softmax over a × its score + b(its position).

    With b = 0, a = 0 gives the mean and a large a the maximum, as in McFee et al.'s auto-pool. The first row
    of `attention` is a. The others weigh cosines in b, which are shifted to be 0 at an unknown position.
    """
    xp, rates = (
        scores.__array_namespace__(),
        np.pi / 2 * np.arange(1, WAVES + 1, dtype=np.float32)[None, None],
    )
    odd = np.arange(WAVES)[None, None] % 2 == 0
    waves = xp.where(odd, xp.sin(rates * positions[..., None]), xp.cos(rates * positions[..., None]) - 1)
    logits: Any = xp.where(mask[..., None], attention[None, :1] * scores + waves @ attention[1:], -np.inf)
    normalise: Any = jax.nn.softmax if isinstance(logits, jax.Array) else softmax
    return normalise(logits, axis=1)


def initial_attention(outputs: int, target: Target | None = None) -> Float[np.ndarray, "terms outputs"]:
    """Returns the attention that training starts from. It leans to the slices that `max` would pick."""
    lean = {"max": 1, "mean": 0, "min": -1}[target.pooling("max").reduction if target else "max"]
    return np.vstack([np.full(outputs, lean), np.zeros((WAVES, outputs))], dtype=np.float32)


def rescaled(attention: Any, scale: float) -> Float[np.ndarray, "terms outputs"]:
    """Returns the attention that gives the same weights once the scores are multiplied by `scale`."""
    return np.asarray(attention) / np.r_[scale, np.ones(WAVES)][:, None]


def usual_slices(index: Index) -> tuple[int, int]:
    """Returns the range of the numbers of slices in these units, without the rarest."""
    fewest, most = np.percentile(np.unique(index, return_counts=True)[1], USUAL_PERCENTILES, method="nearest")
    return int(fewest), int(most)


def has_only_centres(store: Store) -> bool:
    """Whether `prepare` took the central B-scan of some volume, and left out its other slices."""
    return store.recorded.options.slices == "central" and bool(np.any(store.origins.get("central", False)))


def _span(low: int, high: int) -> str:
    return counted(low, "scan") if low == high else f"{low:,} to {high:,} scans"


def _even(mask: Mask) -> Slices:
    return (mask / mask.sum(axis=1, keepdims=True))[..., None]


def _highest(values: Slices, mask: Mask) -> Slices:
    """Marks the highest of each column. Once XLA has fused a step, no value need equal their `max`."""
    highest = values.__array_namespace__().where(mask[..., None], values, -np.inf).argmax(axis=1)
    return highest[:, None] == np.arange(values.shape[1])[None, :, None]
