"""Reads an evaluation's files, and cuts them into the results of each task on each cohort."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from octjax.common.spreadsheets import read_csv
from octjax.errors import InputError
from octjax.evaluation.probes.protocol import INSIDE, OUTSIDE
from octjax.evaluation.scoring.comparison import CLINICAL
from octjax.metrics import Metric
from octjax.reporting.wording import metric_name
from octjax.statistics import Estimate
from octjax.storage.run import Run
from octjax.storage.run_record import RunRecord
from octjax.targets.kinds import find_metric, target_class

_NEWER_TABLES = {"classes": ["class"], "subgroups": ["column", "group"]}
"""A release's run lacks these, and gets tables with no rows and the columns that rows are grouped by."""


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A run of `evaluate` or `validate`."""

    record: RunRecord
    summary: dict[str, Any]
    tables: dict[str, pd.DataFrame]

    @classmethod
    def read(cls, run: Run) -> "Evaluation":
        try:
            summary = json.loads((run.path / Run.SUMMARY).read_bytes())
            tables = {"results": run.results, "labels_needed": read_csv(run.path / "labels_needed.csv")}
            for name, keys in _NEWER_TABLES.items():
                empty = pd.DataFrame(columns=["cohort", "task", "encoder", *keys])
                tables[name] = read_csv(run.path / f"{name}.csv") if "models" in summary else empty
            return cls(run.info, summary, tables)
        except (FileNotFoundError, ValueError) as error:
            raise InputError(
                f"{run.path} is unfinished or damaged ({error}). Run its command again."
            ) from error

    @cached_property
    def tasks(self) -> list[list["Results"]]:
        """Each task's results on each of its cohorts, with the inside one first."""
        return [[Results(self, task, cohort) for cohort in task["cohorts"]] for task in self.summary["tasks"]]

    @property
    def validation(self) -> dict[str, Any]:
        """What `validate` records of the fixed model. It is empty for an evaluation."""
        return self.summary.get("validation", {})

    @property
    def folds(self) -> int:
        return self.summary.get("folds", 0)


@dataclass(frozen=True, eq=False)
class Results:
    """One task on one cohort."""

    evaluation: Evaluation
    task: dict[str, Any]
    cohort: str
    chosen: str = ""
    """An encoder to take the main model's place."""

    @property
    def is_outside(self) -> bool:
        return self.cohort != INSIDE

    @property
    def title(self) -> str:
        return cohort_title(self.cohort) or ("cross-validation" if self.evaluation.folds else "test split")

    @property
    def place(self) -> str:
        """The title as it follows "in"."""
        return self.title if self.title == "cross-validation" else f"the {self.title}"

    @property
    def tested(self) -> dict[str, Any]:
        """The counts of the scans and patients that were tested."""
        return self.task["cohorts"][self.cohort]

    @property
    def unit(self) -> str:
        """What is scored: a scan, a visit, an eye or a patient."""
        return self.tested.get("scored", {}).get("per", "scan")

    @property
    def count(self) -> int:
        return self.tested.get("scored", {}).get("count", self.tested["scans"])

    @property
    def counts(self) -> dict[str, int]:
        """How many units of each class were scored."""
        if scored := self.tested.get("scored"):
            return {one["name"]: one["count"] for one in scored["classes"]}
        return {one["name"]: one["scans"] for one in self.tested["classes"]}

    @property
    def class_names(self) -> list[str]:
        """The classes among which the model decides."""
        decides = target_class(self.task["kind"]).predicts_classes
        return [one["name"] for one in self.tested["classes"] if decides]

    @property
    def metric(self) -> Metric:
        return find_metric(self.task["metric"])

    @property
    def metric_title(self) -> str:
        """The main metric's, without a unit that only repeats the label."""
        return metric_name(self.metric.name, self.tested["unit"]).removesuffix(f" ({self.task['label']})")

    def table(self, name: str, encoder: str | None = None) -> pd.DataFrame:
        """Returns its rows of one of the run's tables."""
        table = self.evaluation.tables[name]
        rows = table[table["cohort"].eq(self.cohort) & table["task"].eq(self.task["name"])]
        return rows if encoder is None else rows[rows["encoder"] == encoder]

    @cached_property
    def largest(self) -> pd.DataFrame:
        """The rows of `results.csv` at each encoder's most labels."""
        rows = self.table("results")
        return rows[rows["labels"] == rows.groupby("encoder")["labels"].transform("max")]

    @cached_property
    def encoder(self) -> str:
        """The main model's, which did best on validation. Test scores have no say in the choice."""
        if name := self.chosen or self.task.get("main_encoder"):
            return name
        return self.by_validation["encoder"].iloc[0]

    @cached_property
    def by_validation(self) -> pd.DataFrame:
        """The main metric's rows of `largest` for the image alone, with the best on validation first."""
        rows = self.largest[
            self.largest["metric"].eq(self.metric.name) & ~self.largest["training"].isin(CLINICAL)
        ]
        return rows.sort_values("validation", ascending=not self.metric.greater_is_better, kind="stable")

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The main model's encoder's rows of `largest`, by metric."""
        return self.largest[self.largest["encoder"] == self.encoder].set_index("metric")

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        """What is recorded of each encoder's saved model. A release's run records nothing."""
        return self.evaluation.summary.get("models", {}).get(self.cohort, {}).get(self.task["name"], {})

    @property
    def model(self) -> dict[str, Any]:
        return self.models.get(self.encoder, {})

    @cached_property
    def scores(self) -> dict[str, Estimate]:
        """The main model's. In a release's run they are means over its repeats."""
        return estimates(self.model.get("scores") or self.rows.to_dict("index"))

    def of(self, encoder: str) -> "Results":
        return replace(self, chosen=encoder)

    def figure_data(self, kind: str) -> dict[str, Any]:
        """Returns what the target recorded for one kind of figure, by encoder."""
        by_task = self.evaluation.summary["figures"].get(kind, {}).get(self.cohort, {})
        return {name: data for name, data in by_task.get(self.task["name"], {}).items() if data}

    def paired(self, training: str | None = None) -> pd.DataFrame:
        """Returns the rows that are set against their start or, with `training`, those of that kind."""
        rows = self.table("results")
        if "versus" not in rows:
            return rows.iloc[:0]
        chosen = rows["training"] == training if training else ~rows["training"].isin(CLINICAL)
        return rows[chosen & (rows["versus"] != "")]


def distinct_repeats(rows: pd.DataFrame) -> int:
    """Returns the most repeats behind these results. Seeds that draw the same labels give only one."""
    return int(rows["repeats"].where(rows["sd"] > 1e-4 * rows["value"].abs(), 1).max())


def estimates(scores: Mapping[str, Any]) -> dict[str, Estimate]:
    """Reads each metric's value, low and high, which are None in JSON where they are undefined."""
    return {
        metric: Estimate(*(math.nan if found[part] is None else found[part] for part in Estimate._fields))
        for metric, found in scores.items()
    }


def cohort_title(cohort: str) -> str:
    """Names an outside cohort, and is empty for the inside one."""
    return {INSIDE: "", OUTSIDE: "outside cohort"}.get(cohort, f"outside cohort {cohort}")
