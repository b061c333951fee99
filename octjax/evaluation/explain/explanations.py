"""What `explain` says of each scan beside its map: the result, the truth, the error and the similar scans."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from octjax.common.spreadsheets import as_text
from octjax.errors import InputError, warn
from octjax.evaluation.explain.activation_maps import ActivationMaps
from octjax.evaluation.explain.slices import Slices
from octjax.evaluation.scoring.renaming import renamed, renames_by_task, their_classes, unmatched_warning
from octjax.inference.input_check import Checked
from octjax.inference.labels import LabelModel
from octjax.inference.reference import Features
from octjax.storage.store import Store
from octjax.storage.task import Task, label_column
from octjax.targets.kinds import Labels, read_labels
from octjax.targets.units import group_scans
from octjax.training.tasks.units import labels_of_units

SIMILAR, WORST = 3, 24
BLOCK = 2**24
"""The most similarities that are held at once."""
KIN = ("patient_id", "group_id", "pixel_hash", "source_hash")


@dataclass(frozen=True, eq=False)
class LabelledScans:
    """A store with the labels of its scans. A scan without one has NaN."""

    store: Store
    values: pd.Series
    """Each scan's measurement, or its class as the model names it."""
    labels: pd.Series
    """The same, but with a class as the store names it."""

    @classmethod
    def read(cls, task: Task, store: Store, renames: Mapping[str, str], per: str = "scan") -> Self:
        """Gives each scan the label of its unit. It warns of classes that the model does not know."""
        own_renames = renames_by_task({"": task}, [store], renames)[""]
        labels = read_labels(task, renamed(store, task, own_renames))
        own = _values(labels)
        values = own if per == "scan" else _values(labels_of_units(labels, store, per)[0])
        if not (classes := their_classes(labels.target, store, own_renames)):
            return cls(store, values, values)
        if warning := unmatched_warning(labels.target, classes):
            warn(f"{store.path}: {warning}", "unknown-class")
        cells = label_column(store, task.label).map(as_text, "ignore").where(values.notna() & own.eq(values))
        if per != "scan":
            cells = cells.groupby(group_scans(store.scans, np.arange(len(store)), per)).transform("first")
        return cls(store, values, cells)

    @property
    def rows(self) -> Int[np.ndarray, " labelled"]:
        return np.flatnonzero(self.values.notna())

    @classmethod
    def for_comparison(cls, model: LabelModel, store: Store, label: str, renames: Mapping[str, str]) -> Self:
        """The store may name its column and classes as the explained scans do, or as the model does."""
        task = model.task_in(label if label in store.scans else "")
        present = set(store.scans[task.label].map(as_text, "ignore")) if task.label in store.scans else set()
        truth = cls.read(task, store, {old: new for old, new in renames.items() if old in present})
        if not len(truth.rows):
            raise InputError(
                f"No scan of {store.path} has a label for {model.task_name} to show.", "no-labels"
            )
        model.warn_of_preparation(store)
        return truth

    def search(self, scans: pd.DataFrame, features: Features, own_features: Features) -> "Similar":
        """Finds its labelled scans that are most like each of these `scans`.

        Similarity is the cosine between features, taken from the labelled scans' mean. A scan is never
        matched with a copy of itself, or with its own patient or group, which are alike whatever the disease.
        """
        known = own_features[labelled := self.rows]
        ours, theirs = (_unit(values - known.mean(axis=0)) for values in (features, known))
        both = pd.concat([scans, self.store.scans.iloc[labelled]]).reindex(columns=KIN)
        codes = [np.split(both[name].factorize()[0], [len(ours)]) for name in KIN]
        rows, similarities = np.full((len(ours), SIMILAR), -1), np.full((len(ours), SIMILAR), np.nan)
        for start in range(0, len(ours), step := max(BLOCK // len(theirs), 1)):
            cosines = ours[block := slice(start, start + step)] @ theirs.T
            for mine, others in codes:
                cosines[(mine[block, None] == others) & (others >= 0)] = -np.inf
            for rank in range(SIMILAR):
                best = np.arange(len(cosines)), cosines.argmax(axis=1)
                rows[block, rank], similarities[block, rank] = labelled[best[1]], cosines[best]
                cosines[best] = -np.inf
        found = np.isfinite(similarities)
        return Similar(self, np.where(found, rows, -1), np.where(found, similarities, np.nan))


@dataclass(frozen=True, eq=False)
class Similar:
    """Each scan's most similar scans, as rows of the store `among`. A row of -1 means none."""

    among: LabelledScans
    rows: Int[np.ndarray, "scans similar"]
    similarities: Float[np.ndarray, "scans similar"]

    def columns(self) -> dict[str, np.ndarray]:
        columns: dict[str, np.ndarray] = {}
        shown = {"path": self.among.store.scans["path"], "label": self.among.labels}
        for rank, (rows, similarities) in enumerate(zip(self.rows.T, self.similarities.T, strict=True), 1):
            columns |= {
                f"similar {rank} {name}": cells.reindex(rows).to_numpy() for name, cells in shown.items()
            }
            columns[f"similar {rank} similarity"] = similarities
        return columns


@dataclass(frozen=True, eq=False)
class Explanations:
    model: LabelModel
    store: Store
    maps: ActivationMaps
    truth: LabelledScans | None
    similar: Similar | None
    """For a model of a unit, the scans like the slice that decided most."""
    slices: Slices | None = None

    def table(self, checked: Checked) -> pd.DataFrame:
        """Returns a row for each scan or unit. `error_rank` is 1 for the worst error, and blank for none."""
        maps, slices = self.maps, self.slices
        rows, index = (slices.deciding[:, 0], slices.index) if slices else (np.arange(len(self.store)),) * 2
        answers = self.model.answers(slices.outputs if slices else self.model.head.probe(maps.features))
        columns = {name: checked.blanked(x) for name, x in answers.items()}
        table = pd.DataFrame({"predicted": next(iter(columns.values()))} | columns)
        if self.truth:
            table = table.assign(truth=self.truth.values.array[rows], label=self.truth.labels.array[rows])
            errors = self._errors(table).rank(method="first", ascending=False)
            table = table.assign(error_rank=errors.astype("Int64"))
        parts = {"map_sum": maps.maps.sum(axis=(1, 2)), "constant": maps.constant, "output": maps.outputs}
        table = table.assign(map_of=np.array(maps.names)[maps.explained[rows]])
        table = table.assign(**{name: np.bincount(index, part) for name, part in parts.items()})
        table = table.assign(**slices.columns(self.store)) if slices else table
        return table.assign(**self.similar.columns()) if self.similar else table

    def _errors(self, table: pd.DataFrame) -> pd.Series:
        """Returns the size of each error: the risk given to the wrong classes, or the absolute difference."""
        wrong = table[table["truth"].ne(table["predicted"])].dropna(subset=["truth", "predicted"])
        if not (names := self.model.target.class_names):
            return (wrong["truth"] - wrong["predicted"]).abs()
        if positive := self.model.target.positive_class:
            return (wrong["truth"].eq(positive) - wrong["risk"]).abs()
        return 1 - sum(wrong[f"risk of {name}"] * wrong["truth"].eq(name) for name in names)


def worst_errors(table: pd.DataFrame, by_class: bool) -> Int[np.ndarray, " errors"]:
    """Returns the rows to show. Classes take turns, so that many false alarms cannot hide a few misses."""
    if "error_rank" not in table:
        return np.empty(0, int)
    errors = table.dropna(subset="error_rank").sort_values("error_rank")
    turns = errors.groupby("truth").cumcount() if by_class else errors["error_rank"]
    return turns.sort_values(kind="stable").index[:WORST].to_numpy()


def _values(labels: Labels) -> pd.Series:
    """Returns each scan's measurement or class, where it is certain."""
    known, names = np.flatnonzero(labels.known), labels.target.class_names
    known = known[labels.target.is_certain(labels.targets[known])]
    values = pd.Series(np.array(names)[labels.codes(known)] if names else labels.targets[known, 0], known)
    return values.reindex(range(len(labels.targets)))


def _unit(features: Features) -> Features:
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(np.finfo(np.float32).tiny)
