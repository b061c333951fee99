"""Decides whom an evaluation tests when few of a store's patients are labelled, or `select` chose them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from octjax.errors import InputError, some
from octjax.inference.sources import Source
from octjax.storage.learnt_from import seen_by
from octjax.storage.overlap import check_overlap
from octjax.storage.roles import PURPOSE
from octjax.storage.splits import SPLITS
from octjax.storage.store import Store
from octjax.storage.task import Task, label_column
from octjax.targets.codes import decoded
from octjax.training.config.evaluation_spec import EvaluationSpec

PATIENTS_A_FOLD, MOST_FOLDS = 10, 5
MOST_CHOSEN = 0.2
"""A column's labels count as chosen if over this share of its training patients were chosen, and over this
share of the training scans lack it. A column that everyone has is none that `select` was run for."""
_CHOSEN = "octjax select chose its labels. "
_SEEN = "an encoder may have learnt from its scans, which pretrain's --exclude-labelled prevents. "


class Testing(NamedTuple):
    folds: int = 0
    """Of a cross-validation. Without any, the test split is tested."""
    keep_train: bool = False
    """Whether the training split only ever trains, so that the folds are of val and test."""
    few: bool = False
    """Whether most patients have no label. Rare classes are then put up with, as far as they can be."""
    note: str = ""
    """Says why, where the user did not ask for it."""

    @property
    def splits(self) -> tuple[str, ...]:
        """Those whose labelled patients are tested."""
        return SPLITS[self.keep_train :] if self.folds else ("test",)


BY_SPLITS = Testing()


def was_chosen(scans: pd.DataFrame, labelled: np.ndarray) -> bool:
    """Whether `select` chose so many of the training split's labels that they are no sample of the cohort."""
    trains = scans["split"].eq("train")
    train = scans.reindex(columns=["group_id", PURPOSE])[trains & labelled]
    chosen = train["group_id"][train[PURPOSE].eq("train")]
    lacking = trains.sum() - len(train) > MOST_CHOSEN * trains.sum()
    return bool(lacking) and chosen.nunique() > MOST_CHOSEN * train["group_id"].nunique()


def testing_for(
    store: Store, tasks: Mapping[str, Task], sources: Sequence[Source], spec: EvaluationSpec
) -> Testing:
    """Cross-validates if most patients have no label, and the test split has too few to score.

    It then tests all labelled patients, or only those of val and test, or else leaves the splits as they are.
    """
    scans, columns = store.scans, [task.label for task in tasks.values()]
    if any(task.is_forecast or not set(task.columns) <= set(scans) for task in tasks.values()):
        return BY_SPLITS
    given = [label_column(decoded(store, task.codes), task.label).notna() for task in tasks.values()]
    labelled, train = np.any(given, axis=0), scans["split"].eq("train")

    def patients(marked: np.ndarray | pd.Series) -> int:
        return scans["group_id"][labelled & marked].nunique()

    if not spec.fewest_tested or 2 * patients(labelled) > scans["group_id"].nunique():
        return BY_SPLITS
    usual, chosen = patients(scans["split"].eq("test")), was_chosen(scans, labelled)
    for keep_train in [] if usual >= spec.fewest_tested else [True] if chosen else [False, True]:
        tested = labelled & ~(train & keep_train)
        if (count := patients(tested)) > max(usual, PATIENTS_A_FOLD) and all(
            _never_saw(source, store, np.flatnonzero(tested), spec) for source in sources
        ):
            folds = int(np.clip(count // PATIENTS_A_FOLD, 2, MOST_FOLDS))
            note = (
                f"Only {usual} test patients have {some(list(dict.fromkeys(columns)))}, so {count} patients "
                f"are tested, in {folds} folds, and the saved model learns from them all. "
            )
            if keep_train:
                note += "The training split is not tested, as " + (_CHOSEN if chosen else _SEEN)
            note += "For the test split alone, pass --config.fewest_tested=0."
            return Testing(folds, keep_train, True, note)
    return Testing(few=True)


def _never_saw(source: Source, store: Store, rows: np.ndarray, spec: EvaluationSpec) -> bool:
    """An encoder that lists no scans is taken to have learnt from the training split, unless it is public."""
    if not (run := source.run) or run.at_sites:
        public = source.untrained or source.place.startswith("hf:")
        return public or not store.scans["split"].iloc[rows].eq("train").any()
    try:
        with warnings.catch_warnings(action="ignore"):  # The evaluation's own check gives them.
            return check_overlap("", seen_by(run), store, rows, False, spec.shared_ids).status != "doubt"
    except InputError:
        return False
