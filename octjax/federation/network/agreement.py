"""Before the first round, the coordinator finds one task in what the sites say of their scans and label."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from octjax.errors import InputError, some, warn
from octjax.federation.core.messages import SurveyRes
from octjax.storage.task import Task
from octjax.targets.base import Target
from octjax.targets.kinds import resolve, target_class
from octjax.training.tasks.base import Terms

_MUST_AGREE = {
    "size": "the size of their scans. Prepare every store with the same --size",
    "channels": "the channels of their scans. Prepare every store with the same --channels",
    "kind": "the kind of label. Set config.task.kind, or record it alike",
    "geometry": "what is predicted. Prepare every store with the same surfaces",
    "names": "what is predicted. Prepare every store with the same surfaces",
}


@dataclass(frozen=True)
class ClassNames:
    """A table with a row for each class that some site names, which is all that a task is resolved by."""

    scans: pd.DataFrame
    surfaces: int
    path: str = "All sites"


def agree(
    surveys: Mapping[str, SurveyRes], label: Task | None, allow_missing: bool, private: bool = False
) -> Terms:
    """Returns the terms of the job. It refuses differences that matter, and warns of the others.

    The sites of a `private` job name no class, so each is taken to have those that the label names.
    """
    if private and label:
        named = label.at_risk if label.is_forecast else label.positive + label.negative + label.classes
        surveys = {site: survey._replace(classes=named) for site, survey in surveys.items()}
    for key, advice in _MUST_AGREE.items():
        if found := _differences(surveys, key):
            raise InputError(f"The sites differ in {advice}: {found}.", "sites-differ")
    if found := _differences(surveys, "preparation"):
        warn(
            f"The stores were prepared differently ({found}). The model has the first's way.", "sites-differ"
        )
    first, simulated = next(iter(surveys.values())), any(one.simulated for one in surveys.values())
    label = label and _resolved(replace(label, kind=first.kind), surveys, allow_missing)
    return Terms(first.size, first.channels, first.surfaces, first.preparation, simulated, first.names, label)


def class_column(target: Target) -> str:
    """Returns the column whose classes the sites must spell alike, if there is one."""
    return target.task.class_column if target.task.source_classes or target.predicts_classes else ""


def _differences(surveys: Mapping[str, SurveyRes], key: str) -> str:
    values = {site: getattr(survey, key) for site, survey in surveys.items()}
    texts = {site: str(list(x) if isinstance(x, tuple) else x) for site, x in values.items()}
    return "; ".join(f"{site} has {x}" for site, x in texts.items()) * (len(set(texts.values())) > 1)


def _resolved(task: Task, surveys: Mapping[str, SurveyRes], allow_missing: bool) -> Task:
    everyone = sorted({name for survey in surveys.values() for name in survey.classes})
    if column := class_column(target_class(task.kind)(task)):
        named = task.at_risk if column != task.label else task.positive + task.negative + task.classes
        cautions = [
            f"Site {site} has scans in classes with too few patients to be named. Those count only if "
            "another site names their class."
            for site, survey in surveys.items()
            if survey.has_rare
        ]
        if (missing := _missing(surveys, named or everyone)) and not allow_missing:
            raise InputError(
                f"{' '.join([missing, *cautions])} If a site only spells it otherwise, it should join with "
                "--rename-class THEIRS=OURS. If it has few or none, submit with --allow-missing-classes.",
                "missing-class",
            )
        for text in filter(None, [*cautions, missing]):
            warn(text, "sites-differ")
    values = pd.Series(everyone, dtype=str)
    values = pd.to_numeric(values) if all(survey.numbered for survey in surveys.values()) else values
    table = pd.DataFrame({task.label: np.nan, column or task.label: values})
    names: Any = ClassNames(table, next(iter(surveys.values())).surfaces)
    return resolve(task, names)


def _missing(surveys: Mapping[str, SurveyRes], wanted: Sequence[str]) -> str:
    sentences = []
    for site, survey in surveys.items():
        folded = {value.casefold(): value for value in survey.classes}
        for name in (name for name in wanted if name not in survey.classes):
            close = difflib.get_close_matches(name.casefold(), folded, n=1)
            has = f"but has {folded[close[0]]!r}" if close else f"and has {some([*survey.classes]) or 'none'}"
            sentences.append(f"Site {site} lacks the class {name!r}, {has}.")
    return some(sentences, " ")
