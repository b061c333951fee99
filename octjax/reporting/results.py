"""A run's results, read from its files, and cut into those of each task on each cohort."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import pandas as pd

from octjax.evaluation.scoring.comparison import YARDSTICKS
from octjax.evaluation.transfer import judge_saved_model
from octjax.metrics import Metric
from octjax.storage import summary as stored
from octjax.storage.run import Run
from octjax.storage.summary import INSIDE, OUTSIDE, Summary, combined_name
from octjax.targets.base import Target
from octjax.targets.kinds import find_metric, target_class
from octjax.targets.segmentation import KINDS, Segmentation

_OF_OUTLINES = {
    "mean_shape_mae": "MAE of the mean shape ({unit})",
    "dice": "Dice where it is present",
    "false_alarms": "false alarms where it is absent",
    "pooled_dice": "Dice over all pixels",
}


class RunResults:
    """Those of an evaluation, a validation, a federated study or a segmentation."""

    def __init__(self, run: Run) -> None:
        self.run, self.record, self.summary, self.table = run, run.info, Summary.read(run), cache(run.table)
        self.tasks = [
            [TaskResults(self, task, cohort, task.main_encoder) for cohort in task.cohorts]
            for task in self.summary.tasks
            if not self.summary.segmentation
        ]
        """For each label, its results on each cohort, with the inside one first."""

    @property
    def title(self) -> str:
        if self.summary.study:
            return "What would each site gain by joining?"
        name = self.summary.tasks[0].name
        if self.summary.segmentation:
            return f"{name.replace('_', ' ').capitalize()}: {self.run.path.resolve().name}"
        kind = "Outside validation" if self.summary.validation else "Evaluation"
        return f"{kind}: {name}" if len(self.tasks) == 1 else kind

    @property
    def outlines(self) -> type[Segmentation]:
        """The kind of a segmentation: surfaces or masks."""
        return KINDS[self.summary.tasks[0].kind]

    @property
    def logs(self) -> list[tuple[str, list[dict[str, Any]]]]:
        """What the run of each encoder logged, with the encoder's name."""
        return [(encoder.name, encoder.log) for encoder in self.summary.encoders]

    @property
    def unknown_patients(self) -> int:
        """The number of the inside cohort's scans that count as patients of their own."""
        return self.summary.cohorts[INSIDE].unknown_patients if INSIDE in self.summary.cohorts else 0

    @property
    def cautions(self) -> list[str]:
        """What is said under the answers. A label's own cautions are said with its patients."""
        outlined = self.summary.tasks[0].cohorts.values() if self.summary.segmentation else ()
        return self.leakage("unchecked") + self.summary.notes + [x for one in outlined for x in one.cautions]

    def leakage(self, *statuses: str) -> list[str]:
        """Returns the cautions of the checks for test patients seen in training that ended in these ways."""
        cautions = (check.caution for check in self.summary.leakage if check.status in statuses)
        return list(dict.fromkeys(filter(None, cautions)))


@dataclass(frozen=True, eq=False)
class TaskResults:
    """One label's results on one cohort. Those of a single model are of the saved model of `encoder`."""

    run: RunResults
    task: stored.TaskSummary
    cohort: str
    encoder: str

    @property
    def is_outside(self) -> bool:
        return self.cohort != INSIDE

    @property
    def title(self) -> str:
        return cohort_title(self.cohort) or ("cross-validation" if self.run.summary.folds else "test split")

    @property
    def place(self) -> str:
        """The title as it follows "in"."""
        return self.title if self.title == "cross-validation" else f"the {self.title}"

    @property
    def tested(self) -> stored.TaskInCohort:
        return self.task.cohorts[self.cohort]

    @property
    def target(self) -> type[Target]:
        return target_class(self.task.kind)

    @property
    def class_names(self) -> list[str]:
        """The classes among which the model decides."""
        return [one.name for one in self.tested.classes] if self.target.predicts_classes else []

    @property
    def positive_class(self) -> str:
        return self.class_names[1] if len(self.class_names) == 2 else ""

    @cached_property
    def metric(self) -> Metric:
        """The main metric. Its title has no unit that only repeats the label."""
        title = self.metric_title(self.task.metric).removesuffix(f" ({self.task.label})")
        return find_metric(self.task.metric)._replace(title=title)

    def metric_title(self, metric: str) -> str:
        return metric_title(metric, self.tested.unit)

    @property
    def model(self) -> stored.SavedModel:
        return self.run.summary.models[self.cohort][self.task.name][self.encoder]

    def of(self, encoder: str) -> "TaskResults":
        return self if encoder == self.encoder else replace(self, encoder=encoder)

    @property
    def image(self) -> "TaskResults":
        """The results of the best model that has the image alone."""
        return self.of(self.task.image_encoder or self.encoder)

    @property
    def combined(self) -> str:
        """The name of the model, with both the image and the clinical columns, that the report speaks of."""
        both = self.encoder.endswith(combined_name(""))
        return self.encoder if both else combined_name(self.image.encoder)

    @cached_property
    def by_encoder(self) -> dict[str, "TaskResults"]:
        return {name: self.of(name) for name in self.run.summary.models[self.cohort][self.task.name]}

    def table(self, name: str) -> pd.DataFrame:
        """Returns this task's and cohort's rows of one of the run's tables, with each metric's `title`."""
        rows = self.run.table(name)
        rows = rows[rows["cohort"].eq(self.cohort) & rows["task"].eq(self.task.name)]
        return rows.assign(title=rows["metric"].map(self.metric_title))

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Its rows of `results.csv`, which are means over repeats."""
        return self.table("results")

    @cached_property
    def image_rows(self) -> pd.DataFrame:
        """The main metric's rows, for the models that take every slice and no clinical columns."""
        return self.rows[self.rows["metric"].eq(self.task.metric) & ~self.rows["training"].isin(YARDSTICKS)]

    @cached_property
    def repeats(self) -> int:
        """The most repeats behind a mean at the most labels."""
        return distinct_repeats(at_most_labels(self.rows))

    @cached_property
    def verdicts(self) -> dict[str, stored.TransferVerdict]:
        """Whether the ranking, threshold and so on have carried over to an outside cohort, by subject."""
        if not self.is_outside:
            return {}
        summary, classes, note = self.run.summary, self.run.table("classes"), self.rows["note"].iloc[0]
        judged = judge_saved_model(summary, classes, note, self.cohort, self.task.name, self.encoder)
        return {verdict.subject: verdict for verdict in judged}

    @property
    def threshold_failed(self) -> bool:
        return "threshold" in self.verdicts and self.verdicts["threshold"].status == "failed"

    def figure_data(self, kind: str) -> Any:
        """Returns the numbers that were recorded for one kind of figure, or None if it has no such figure."""
        by_task = self.run.summary.figures.get(kind, {}).get(self.cohort, {})
        return by_task.get(self.task.name, {}).get(self.encoder)


def is_tested_segmentation(run: Run) -> bool:
    """Whether it trained surfaces or masks, and then had test scans to score."""
    return run.info.kind == "segmentation" and (run.path / Run.SUMMARY).exists()


@cache
def metric_title(metric: str, unit: str) -> str:
    """Names a metric for people. That of one class of a mask is written as in "dice:fluid"."""
    plain, _, of_class = metric.partition(":")
    title = (_OF_OUTLINES.get(plain) or find_metric(plain).title).format(unit=unit).removesuffix(" ()")
    return f"{title}: {of_class}" if of_class else title


def at_most_labels(rows: pd.DataFrame) -> pd.DataFrame:
    """Keeps each encoder's rows at its largest number of labels."""
    return rows[rows["labels"] == rows.groupby("encoder")["labels"].transform("max")]


def distinct_repeats(rows: pd.DataFrame) -> int:
    """Returns the most repeats behind these results. Seeds that draw the same labels give only one."""
    return int(rows["repeats"].where(rows["sd"] > 1e-4 * rows["value"].abs(), 1).max())


def directions(rows: pd.DataFrame, difference: Sequence[str]) -> pd.Series:
    """Returns 1 where the interval of a difference shows a gain, -1 where it shows a loss, and otherwise 0.

    `difference` names the columns of its value, its low end and its high end.
    """
    signs = [1 if find_metric(metric).greater_is_better else -1 for metric in rows["metric"]]
    return (rows[difference[1]].gt(0).astype(int) - rows[difference[2]].lt(0)) * signs


def cohort_title(cohort: str) -> str:
    """Names an outside cohort, and is empty for the inside one."""
    return {INSIDE: "", OUTSIDE: "outside cohort"}.get(cohort, f"outside cohort {cohort}")


def task_title(cohort: str, task: str) -> str:
    return ", ".join(filter(None, [task, cohort_title(cohort)]))
