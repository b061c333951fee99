"""Turns the arguments of `evaluate` into its cohorts and its tasks."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from octjax.common.files import Location
from octjax.common.spreadsheets import as_text
from octjax.errors import BadConfig, InputError
from octjax.evaluation.probes.protocol import naming_task
from octjax.storage.store import Store, open_store
from octjax.storage.summary import INSIDE, OUTSIDE
from octjax.storage.task import Task
from octjax.targets.codes import as_codes
from octjax.targets.kinds import resolve
from octjax.training.config.evaluation_spec import EvaluationSpec

TestStores = Store | Location | Sequence[Store | Location] | Mapping[str, Store | Location]


def open_cohorts(store: Store | Location, test_stores: TestStores | None) -> dict[str, Store]:
    """Returns the stores by cohort. A lone outside one is "outside"; several take their folders' names."""
    given = [test_stores] if isinstance(test_stores, Store | str | os.PathLike) else test_stores or []
    if isinstance(given, Mapping):
        names, outside = list(given), list(map(open_store, given.values()))
    else:
        outside = [open_store(one) for one in given if one != ""]
        paths = [one.path.resolve() for one in outside]
        names = [OUTSIDE] if len(paths) == 1 else [path.name for path in paths]
        if len({INSIDE, *names}) <= len(names):
            names = [f"{path.parent.name}/{path.name}" for path in paths]
    if len({INSIDE, *names}) <= len(names):
        raise InputError(
            f"The outside cohorts need names that differ, and are not {INSIDE!r}, unlike {', '.join(names)}. "
            "Give each store once, in a folder with a name of its own.",
            "same-name",
        )
    return {INSIDE: open_store(store), **dict(zip(names, outside, strict=True))}


def choose_tasks(spec: EvaluationSpec, labels: str | Sequence[str]) -> dict[str, Task]:
    """Returns the tasks that `--label` names, or else the config's."""
    if labels:
        tasks = {text: Task.parse(text) for text in ([labels] if isinstance(labels, str) else labels)}
        return {
            text: task.with_follow_up_of(spec.outcome) if spec.outcome and task.is_forecast else task
            for text, task in tasks.items()
        }
    if not spec.tasks:
        raise InputError(
            "This config has no tasks. Name a label column with --label COLUMN.", "missing-option"
        )
    if unknown := [name for name in spec.only or () if name not in spec.tasks]:
        raise BadConfig(f"config.only names {unknown[0]!r}, but the tasks are {', '.join(spec.tasks)}.")
    return {name: spec.tasks[name] for name in spec.only or spec.tasks}


def resolve_tasks(
    tasks: Mapping[str, Task], store: Store, grades: str | Sequence[str], codes: str | Sequence[str] = ()
) -> dict[str, Task]:
    """Checks the tasks against the store, with what `--grades` and `--codes` say."""
    resolved = {}
    for name, task in tasks.items():
        with naming_task(name):
            resolved[name] = resolve(replace(task, codes=as_codes(task.codes) + as_codes(codes)), store)
    graded = with_grades(resolved, grades)
    for name, task in graded.items():
        if task.kind == "binary" and task.grades and not tasks[name].positive + tasks[name].negative:
            graded[name] = replace(task, negative=task.grades[:1], positive=task.grades[1:])
    return graded


def with_grades(tasks: Mapping[str, Task], grades: str | Sequence[str]) -> dict[str, Task]:
    """Puts in order the resolved tasks whose classes are the `grades`."""
    order = tuple(map(as_text, grades.split(",") if isinstance(grades, str) and grades else grades))
    classes = {name: task.classes or task.negative + task.positive for name, task in tasks.items()}
    graded = [name for name in tasks if order and sorted(classes[name]) == sorted(order)]
    if order and not graded:
        known = "; ".join(f"{name} has {', '.join(values)}" for name, values in classes.items() if values)
        raise InputError(
            f"--grades {','.join(order)} must name each class of a task once, from the mildest to the worst, "
            f"but {known or 'no task has classes'}.",
            "grade-order",
        )
    return {**tasks, **{name: replace(tasks[name], grades=order) for name in graded}}
