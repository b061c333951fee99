"""What a kind of outline must define to be learnt, scored, measured and drawn."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float, Int

from octjax.ingest.resizing import Resizing
from octjax.metrics import Metric, Score
from octjax.statistics import Draws
from octjax.targets.segmentation.views import Warp

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Logits = Float[Array, "batch height width outputs"]
Tally = dict[str, np.ndarray]
"""Sums that compare one scan's outlines with the truth, or those of many scans along a first axis."""
Weights = Float[np.ndarray, "scans 1+resamples"]
COLOURS = ("#ff5a36", "#56b4e9", "#f0e442", "#00d68f", "#ff8ad8", "#ffa600", "#b39dff", "#a3e635")
"""They stand out on a grey scan."""


class Drawn(NamedTuple):
    """A model's outlines on one scan, in the form that a store has them, and its confidence from 0 to 1."""

    outlines: np.ndarray
    confidence: np.ndarray


class Result(NamedTuple):
    metric: str
    name: str
    """Of the surface, layer or class. It is empty for the figure over all of them."""
    unit: str
    draws: Draws
    counted: np.ndarray
    """True for the scans that it rests on."""


class Scale(NamedTuple):
    """The size of a pixel in µm, or None where it is unknown."""

    axial_um: float | None = None
    lateral_um: float | None = None


@dataclass(frozen=True)
class Outlines:
    names: tuple[str, ...]
    learnt: tuple[bool, ...]
    """False for those that no training scan had. Nothing is predicted of them."""

    method: ClassVar[str]
    noun: ClassVar[str]
    """What one of `names` is."""
    array: ClassVar[str]
    """The store's array."""
    role: ClassVar[str]
    """The manifest's column."""
    suffix: ClassVar[str]
    metric: ClassVar[Metric]
    """What `scan_scores` gives."""
    measure: ClassVar[str]
    """What `profiles` and `measures` give."""

    def survey(self, truth: np.ndarray, height: int) -> np.ndarray:
        """Returns what `fitted` needs of one scan. Its first row counts, and those of all scans add up."""
        raise NotImplementedError

    def fitted(self, surveyed: np.ndarray) -> Self:
        """Returns a copy that knows what the training scans hold, given the sum of their surveys."""
        raise NotImplementedError

    def present(self, truth: np.ndarray) -> np.ndarray:
        """Returns, for each of `names`, whether this scan has it."""
        raise NotImplementedError

    def is_outlined(self, truth: np.ndarray) -> bool:
        """Whether there is anything to learn from, or to score against."""
        raise NotImplementedError

    @property
    def prior(self) -> tuple[float, ...]:
        """The logit that each of the network's outputs starts with."""
        raise NotImplementedError

    def anchor(self, key: Array, truth: Array) -> tuple[Array, Array]:
        """Draws a row and a column that a view should hold."""
        raise NotImplementedError

    def move(self, warp: Warp, truth: Array) -> Array:
        """Returns the outlines of a view."""
        raise NotImplementedError

    def losses(self, logits: Logits, truth: Array) -> tuple[Array, Array]:
        """Returns the cross-entropy, and a loss that is close to the metric."""
        raise NotImplementedError

    def decode(self, logits: Float[Array, "passes height width outputs"]) -> tuple[Array, Array]:
        """Returns the outlines and the confidence, given several opinions of one scan."""
        raise NotImplementedError

    def finish(self, drawn: Drawn, resizing: Resizing) -> Drawn:
        """Returns what `decode` gave at the size of the source."""
        raise NotImplementedError

    def write(self, outlines: np.ndarray, path: Path) -> None:
        """Writes the file that a manifest's `role` names."""
        raise NotImplementedError

    @property
    def measured(self) -> tuple[str, ...]:
        """The names of the layers or classes that are measured."""
        raise NotImplementedError

    def unit(self, scale: Scale) -> tuple[str, float]:
        """Returns the unit of `measures`, and a pixel in that unit."""
        raise NotImplementedError

    def within(self, outlines: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Returns the outlines to measure, if only these columns show anything."""
        return outlines

    def profiles(self, outlines: np.ndarray) -> Float[np.ndarray, "measured width"]:
        """Returns how many rows each of `measured` takes up in each column."""
        raise NotImplementedError

    def measures(self, outlines: np.ndarray, scale: Scale) -> Float[np.ndarray, " measured"]:
        raise NotImplementedError

    def compare(self, truth: np.ndarray, found: np.ndarray, size: tuple[int, int], scale: Scale) -> Tally:
        """Tallies one scan. "true" and "found" are its `measures`, over the part that was outlined."""
        raise NotImplementedError

    def score(self, tally: Tally) -> Score:
        """Returns the one figure by which validation chooses."""
        raise NotImplementedError

    def scan_scores(self, tally: Tally) -> Float[np.ndarray, " scans"]:
        raise NotImplementedError

    def results(
        self, tally: Tally, patients: Int[np.ndarray, " scans"], weights: Weights, unit: str
    ) -> list[Result]:
        """Returns the accuracy. For each metric, the figure over all of `names` comes first."""
        raise NotImplementedError

    def agreeing(self, tally: Tally) -> np.ndarray:
        """Returns, for each scan and each of `measured`, whether it counts towards their agreement."""
        return np.isfinite(tally["true"] + tally["found"])

    def plot(self, axes: "Axes", outlines: np.ndarray) -> None:
        """Draws the outlines over a scan, each in its `colour`."""
        raise NotImplementedError

    @staticmethod
    def colour(number: int) -> str:
        """Later rounds differ a little in blue, as a palette must tell all classes apart."""
        rounds, place = divmod(number, len(COLOURS))
        return f"#{int(COLOURS[place][1:], 16) ^ rounds:06x}"


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Divides, with NaN where there is nothing below."""
    return np.divide(above, below, out=np.full(np.broadcast(above, below).shape, np.nan), where=below > 0)
