"""Matches the classes of an outside store to a task's, and counts those that match none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from octjax.common.spreadsheets import as_text
from octjax.errors import BadOption, InputError, some
from octjax.storage.store import Store
from octjax.storage.summary import OutsideClass
from octjax.storage.task import Task, classes_present, label_column
from octjax.targets.base import Target
from octjax.targets.kinds import target_class
from octjax.targets.labels.class_names import findings, having

Renames = Mapping[str, str]
"""The task's class for each class that an outside store spells otherwise."""


def parse_renames(given: Renames | Sequence[str] | str | None) -> dict[str, str]:
    """Reads a mapping, or one or several texts of the form THEIRS=OURS."""
    if isinstance(given, Mapping):
        return {as_text(theirs): as_text(ours) for theirs, ours in given.items()}
    renames: dict[str, str] = {}
    for text in [given] if isinstance(given, str) else given or ():
        theirs, _, ours = text.partition("=")
        if not (theirs and ours):
            raise BadOption(f"--rename-class {text}: write their class and then ours, as in NORMAL=NO.")
        if renames.setdefault(theirs, ours) != ours:
            raise BadOption(f"--rename-class gives {theirs} two names, {renames[theirs]} and {ours}.")
    return renames


def renames_by_task(
    tasks: Mapping[str, Task], stores: Sequence[Store], renames: Renames
) -> dict[str, dict[str, str]]:
    """Gives each resolved task the renames that apply to it, and refuses any that applies to none."""
    by_task: dict[str, dict[str, str]] = {name: {} for name in tasks}
    targets = {name: target_class(task.kind)(task) for name, task in tasks.items()}
    spellings = {name: _spellings(target) for name, target in targets.items()}
    for theirs, ours in renames.items():
        flag = f"--rename-class {theirs}={ours}"
        if not stores:
            raise BadOption(f"{flag} is for the classes of an outside cohort. Give one with --test-data.")
        if not (knowing := [name for name in tasks if ours in spellings[name]]):
            known = sorted({value for values in spellings.values() for value in values.values()})
            hint = f"Choose from {some(known)}" if known else "It has no classes"
            raise InputError(f"{flag}: {ours!r} is no class of the model. {hint}.", "unknown-class")
        present = {
            name: [x for store in stores for x in classes_present(store, targets[name].task.class_column, ())]
            for name in knowing
        }
        if not (matching := [name for name in knowing if theirs in present[name]]):
            found = some(list(dict.fromkeys(present[knowing[0]])))
            raise InputError(
                f"{flag}: no outside scan is {theirs!r}. Their classes are {found}.", "unknown-class"
            )
        for name in matching:
            by_task[name][theirs] = spellings[name][ours]
    for name, task in tasks.items():
        by_task[name] = _lists(task, stores) | by_task[name]
    return by_task


def _lists(task: Task, stores: Sequence[Store]) -> dict[str, str]:
    """Returns the side of each outside cell that lists several findings in a way new to the task."""
    if task.kind != "binary":
        return {}
    known, found = task.positive + task.negative, {}
    cleared = frozenset().union(*map(findings, task.negative))
    deciding = [name for name in task.positive if not findings(name) & cleared]
    for value in {x for store in stores for x in classes_present(store, task.label, ())} - set(known):
        if len(findings(value)) > 1 and having(deciding, [value]):
            found[value] = task.positive[0]
        elif len(findings(value)) > 1 and findings(value) <= cleared:
            found[value] = task.negative[0]
    return dict(sorted(found.items()))


def renamed(store: Store, task: Task, renames: Renames) -> Store:
    """Returns the store with the task's column in the task's own spelling."""
    if not renames:
        return store
    name = task.class_column
    column = label_column(store, name).map(lambda x: renames.get(as_text(x), as_text(x)), "ignore")
    return replace(store, scans=store.scans.assign(**{name: column}))


def their_classes(target: Target, store: Store, renames: Renames) -> list[OutsideClass]:
    """Returns each class of an outside store, with the one that it counts as."""
    if not (known := target.task.source_classes):
        return []
    column = label_column(store, target.task.class_column).map(as_text, "ignore")
    groups = {str(name): patients for name, patients in store.scans["patient_id"].groupby(column)}
    return [
        OutsideClass(theirs=name, ours=known.get(renames.get(name, name)), scans=len(x), patients=x.nunique())
        for name, x in groups.items()
    ]


def unmatched_warning(target: Target, classes: Sequence[OutsideClass]) -> str:
    """Says which of `their_classes` are left out. It is empty if none is."""
    if not (unmatched := [one for one in classes if one.ours is None]):
        return ""
    counts = some([f"{one.theirs} ({one.scans:,})" for one in unmatched])
    if target.task.is_forecast:
        return (
            f"Scans that are not at risk are left out: {counts}. Only if one of those means "
            f"{some(list(target.task.source_classes))}, match it with --rename-class THEIRS=OURS."
        )
    return (
        f"{sum(one.scans for one in unmatched):,} of {sum(one.scans for one in classes):,} labelled "
        f"scans are left out, as the model lacks their classes: {counts}. Its own are "
        f"{some(list(target.task.source_classes))}. Match any that mean the same with "
        "--rename-class THEIRS=OURS."
    )


def _spellings(target: Target) -> dict[str, str]:
    """Returns the value that each way of naming a class stands for. A side's name stands for its first."""
    ours = target.task.source_classes
    return {name: value for value, name in reversed(ours.items())} | {value: value for value in ours}
