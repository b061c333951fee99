"""What a kind of segmentation must define to be read from a store, learnt, scored, measured and drawn."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int

from octjax.errors import InputError, some, warn
from octjax.metrics import Metric, Score
from octjax.statistics import Draws
from octjax.storage.roles import SPACING_ROLES, column_name
from octjax.storage.store import Store
from octjax.storage.volumes import is_plausible
from octjax.targets.segmentation.views import Warp

if TYPE_CHECKING:
    from matplotlib.axes import Axes

logger = logging.getLogger(__name__)

Logits = Float[Array, "batch height width outputs"]
Shape = tuple[int, int]
Tally = dict[str, np.ndarray]
"""Sums that compare one scan's segmentation with the truth, or those of many scans along a first axis."""
Weights = Float[np.ndarray, "scans 1+resamples"]
COLOURS = ("#ff5a36", "#56b4e9", "#f0e442", "#00d68f", "#ff8ad8", "#ffa600", "#b39dff", "#a3e635")
"""They stand out on a grey scan."""
_SUFFIXES = {"µm": "um", "mm²": "mm2", "mm³": "mm3", "pixels": "px"}


class Segmented(NamedTuple):
    """A model's surfaces or mask of one scan, in the form that a store has them, and its confidence."""

    values: np.ndarray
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
class Segmentation:
    names: tuple[str, ...]
    learnt: tuple[bool, ...]
    """False for those that no training scan had. Nothing is predicted of them."""

    method: ClassVar[str]
    noun: ClassVar[str]
    """What one of `names` is."""
    order: ClassVar[str]
    """How `names` are listed."""
    array: ClassVar[str]
    """The store's array."""
    role: ClassVar[str]
    """The manifest's column."""
    suffix: ClassVar[str]
    metric: ClassVar[Metric]
    """What `scan_scores` gives."""
    chosen_by: ClassVar[str]
    """The metric of `results` that chooses the best step."""
    measure: ClassVar[str]
    """What `profiles` and `measures` give."""
    mirrored: ClassVar[bool] = True
    """Whether a prediction averages the scan and its mirror image."""
    tiled: ClassVar[bool] = False
    """Whether a prediction is made in tiles."""

    @classmethod
    def truth(cls, store: Store) -> np.ndarray:
        if (array := getattr(store, cls.array)) is None:
            raise InputError(
                f"{store.path} has no {cls.array}. Prepare it from a manifest with the column {cls.role}, or "
                f"name that column with --column {cls.role}=HEADER.",
                "no-outlines",
            )
        return array

    def rows(self, store: Store, split: str | None = None) -> Int[np.ndarray, " scans"]:
        """Returns the scans that a grader has segmented. The blank mask of any other would teach errors."""
        truth, among = self.truth(store), store.scans["split"].eq(split) | (split is None)
        listed = np.flatnonzero(among & store.scans.reindex(columns=[self.role]).notna().all(axis=1))
        rows = np.array([row for row in listed if self.is_graded(truth[row])], int)
        if left_out := among.sum() - len(rows):
            scans = f"{among.sum():,} scans{f' in {split!r}' if split else ''}"
            logger.info(f"{left_out:,} of {scans} have no {self.array}, and are left out.")
        return rows

    def survey(self, store: Store, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sums that `fitted` takes, and the number of patients behind each."""
        truth, height = self.truth(store), store.images.shape[1]
        total = 0 * self.survey_scan(np.zeros(truth.shape[1:], truth.dtype), height)
        patients = np.zeros_like(total[0])
        for own in store.scans.iloc[rows].groupby("patient_id").indices.values():
            found = np.sum([self.survey_scan(truth[row], height) for row in rows[own]], axis=0)
            total, patients = total + found, patients + (found[0] > 0)
        return total, patients

    def fitted(self, surveyed: np.ndarray) -> Self:
        """Returns a copy that knows what the training scans hold, and warns of what they lack."""
        learnt = surveyed[0].reshape(len(self.names), -1).any(axis=1).tolist()
        if not any(learnt):
            raise InputError(
                f"No training scan has any {self.noun}, so there is nothing to learn.", "no-labels"
            )
        if lost := [x for x, was, now in zip(self.names, self.learnt, learnt, strict=True) if was > now]:
            warn(
                f"No training scan has {some(lost)}, so the model will say nothing of that {self.noun}.",
                "absent-class",
            )
        return replace(self, learnt=tuple(learnt))

    def check(self, store: Store, who: str) -> None:
        """Refuses a store whose surfaces or classes cannot be the ones that `who` names."""
        raise NotImplementedError

    def survey_scan(self, truth: np.ndarray, height: int) -> np.ndarray:
        """Returns what one scan adds to a survey. Its first row counts each of `names`."""
        return self.present(truth)[None].astype(float)

    def present(self, truth: np.ndarray) -> np.ndarray:
        """Returns, for each of `names`, whether this scan has it."""
        raise NotImplementedError

    def is_graded(self, truth: np.ndarray) -> bool:
        """Whether there is anything to learn from, or to score against."""
        return bool(self.present(truth).any())

    @property
    def prior(self) -> tuple[float, ...]:
        """The logit that each of the network's outputs starts with."""
        return (0.0,) * len(self.names)

    def anchor(self, key: Array, truth: Array) -> tuple[Array, Array]:
        """Draws a row and a column that a view should hold."""
        raise NotImplementedError

    def move(self, warp: Warp, truth: Array) -> Array:
        """Returns the truth of a view."""
        raise NotImplementedError

    def losses(self, logits: Logits, truth: Array) -> tuple[Array, Array]:
        """Returns the cross-entropy, and a loss that is close to the metric."""
        raise NotImplementedError

    def decode(self, logits: Float[Array, "passes height width outputs"]) -> tuple[Array, Array]:
        """Returns the surfaces or mask, and the confidence, given several opinions of one scan."""
        raise NotImplementedError

    def settle(self, values: Any, confidence: Any) -> Segmented:
        """Applies any rule that what `decode` gave must obey, in NumPy or JAX."""
        return Segmented(values, confidence)

    def finish(self, found: Segmented, scaled: Shape, size: Shape) -> Segmented:
        """Takes what `decode` gave for a scan that was `scaled` back to the scan's own `size`."""
        raise NotImplementedError

    def write(self, values: np.ndarray, path: Path) -> None:
        """Writes the file that a manifest's `role` names."""
        np.save(path, values)

    @property
    def measured(self) -> tuple[str, ...]:
        """The names of the layers or classes that are measured."""
        return self.names

    def unit(self, scale: Scale) -> tuple[str, float]:
        """Returns the unit of `measures`, and a pixel in that unit."""
        raise NotImplementedError

    def within(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Returns what is to be measured, if only these columns show anything."""
        return values

    def profiles(self, values: np.ndarray) -> Float[np.ndarray, "measured width"]:
        """Returns how many rows each of `measured` takes up in each column."""
        raise NotImplementedError

    def measures(self, values: np.ndarray, scale: Scale) -> Float[np.ndarray, " measured"]:
        raise NotImplementedError

    def compare(self, truth: np.ndarray, found: np.ndarray, size: Shape, scale: Scale) -> Tally:
        """Tallies one scan. "true" and "found" are its `measures`, over the part that was graded."""
        raise NotImplementedError

    def score(self, tally: Tally) -> Score:
        """Returns the one figure by which validation chooses."""
        scans = len(tally["true"])
        results = self.results(tally, np.arange(scans), np.ones((scans, 1)), "")
        overall = next(one.draws[0] for one in results if one.metric == self.chosen_by)
        return Score(self.chosen_by, float(overall), self.metric.greater_is_better)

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

    def plot(self, axes: "Axes", values: np.ndarray) -> None:
        """Draws the surfaces or the classes' edges over a scan, each in its `colour`."""
        raise NotImplementedError

    @staticmethod
    def colour(number: int) -> str:
        """Later rounds differ a little in blue, as a palette must tell all classes apart."""
        rounds, place = divmod(number, len(COLOURS))
        return f"#{int(COLOURS[place][1:], 16) ^ rounds:06x}"

    def _named_by(self, who: str) -> str:
        return f"{who} names {len(self.names)} ({some(list(self.names))})"


class Overlay(NamedTuple):
    """One tested scan, to be shown with the truth and the model's answer."""

    title: str
    caption: str
    target: Segmentation
    image: np.ndarray
    drawn: dict[str, np.ndarray]


def scales(scans: pd.DataFrame) -> list[Scale]:
    """Returns each scan's scale. A table has one unit, so a spacing counts only if every scan has it."""
    spacings_um = scans.reindex(columns=SPACING_ROLES).to_numpy(float)
    # A store of an earlier release may hold a spacing in mm.
    known = [is_plausible(role, um).all() for role, um in zip(SPACING_ROLES, spacings_um.T, strict=True)]
    return [Scale(*(float(x) if ok else None for x, ok in zip(um, known, strict=True))) for um in spacings_um]


def measure_name(measure: str, name: str, unit: str) -> str:
    """Returns a header that `prepare` keeps as it is, such as thickness_total_um."""
    return column_name(f"{measure} {name} {_SUFFIXES[unit]}")


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Divides, with NaN where there is nothing below."""
    return np.divide(above, below, out=np.full(np.broadcast(above, below).shape, np.nan), where=below > 0)
