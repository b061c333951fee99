"""Tests a model of surfaces or masks on a store's outlined scans, with intervals over patients."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.files import write_whole
from octjax.common.progress import progress
from octjax.common.spreadsheets import as_csv
from octjax.errors import some, warn
from octjax.evaluation.scoring.options import Scoring
from octjax.evaluation.scoring.predictions_file import FILE as PREDICTIONS
from octjax.inference.outliner import Outliner
from octjax.statistics import estimate, patient_weights
from octjax.storage.overlap import Verdict
from octjax.storage.roles import SPACING_ROLES
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.targets.labels.regression import agreement
from octjax.targets.segmentation.base import Result, Tally, measure_name, scales
from octjax.training.tasks.subsets import Rows

SUMMARY_KEY = "outlines"
AGREEMENT = ("bias", "lower_limit", "upper_limit")
FEW_PATIENTS = 10


@dataclass(frozen=True, eq=False)
class Tested:
    outliner: Outliner
    store: Store
    rows: Rows
    tally: Tally
    unit: str
    """Of the measures, and of a surface's error."""

    @classmethod
    def on(cls, outliner: Outliner, store: Store, rows: Rows) -> "Tested":
        with progress("Outlining scans", len(rows)) as advance:
            tallied = outliner.tally(store, rows, advance=advance)
        return cls(
            outliner, store, rows, tallied, outliner.outlines.unit(scales(store.scans.iloc[rows])[0])[0]
        )

    @property
    def patients(self) -> np.ndarray:
        return pd.factorize(self.store.scans["patient_id"].iloc[self.rows], sort=True)[0]

    def results(self, resamples: int, seed: int) -> pd.DataFrame:
        outlines, patients, records = self.outliner.outlines, self.patients, []
        weights = patient_weights(patients, resamples, seed)
        for result in outlines.results(self.tally, patients, weights, self.unit) + self._agreement(weights):
            found, people = estimate(result.draws), len(set(patients[result.counted]))
            # Every resample of one patient is the same, which would look like certainty.
            found = found._replace(low=np.nan, high=np.nan) if people < 2 else found
            counts = {"scans": int(result.counted.sum()), "patients": people}
            records.append(
                {"metric": result.metric, **found._asdict(), "class": result.name, "unit": result.unit}
                | counts
            )
        return pd.DataFrame(records)

    def predictions(self) -> pd.DataFrame:
        """Returns a row for each scan. Its measures cover only the part that the truth has."""
        outlines, scans = self.outliner.outlines, self.store.scans.iloc[self.rows]
        columns = {name: scans[name].to_numpy() for name in ("path", "patient_id")}
        columns[outlines.metric.name] = outlines.scan_scores(self.tally)
        for number, name in enumerate(outlines.measured):
            name = measure_name(outlines.measure, name, self.unit)
            for side, key in ("true", "true"), ("predicted", "found"):
                columns[f"{side}_{name}"] = self.tally[key][:, number]
        return pd.DataFrame(columns)

    def cautions(self) -> list[str]:
        outlines, truth, texts = self.outliner.outlines, self.outliner.target.truth(self.store), []
        has = np.any([outlines.present(truth[row]) for row in self.rows], axis=0)
        if unlearnt := [x for n, x in enumerate(outlines.names) if has[n] and not outlines.learnt[n]]:
            effect = "It counts as missed." if outlines.measure == "area" else "It is left out of the error."
            texts.append(f"The model never learnt {some(unlearnt)}, which these scans have. {effect}")
        if absent := [name for name, found in zip(outlines.names, has, strict=True) if not found]:
            texts.append(f"None of these scans has {some(absent)}, so the overall figure leaves that out.")
        if self.unit == "pixels" and self.store.scans.iloc[self.rows].reindex(
            columns=SPACING_ROLES
        ).notna().any(axis=None):
            texts.append("The spacing is not known for every scan, so all figures are in pixels.")
        if (people := self.patients.max() + 1) < FEW_PATIENTS:
            texts.append(f"With so few patients ({people}), the scores are unsteady.")
        return texts

    def write(self, run: Run, cohort: str, verdicts: list[Verdict], scoring: Scoring, caution: str) -> None:
        """Writes the run's tables, and a summary from which `report` can make its page again."""
        outlines, facts = self.outliner.outlines, self.outliner.facts
        head = {"cohort": cohort, "task": outlines.method, "encoder": facts["network"]}
        results = self.results(scoring.resamples, scoring.seed)
        tables = {PREDICTIONS: (head, self.predictions())}
        tables[Run.RESULTS] = (head | {"labels": facts.get("train_scans")}, results)
        for text in (cautions := self.cautions()):
            warn(text)
        summary: dict[str, Any] = {
            "method": outlines.method,
            "names": outlines.names,
            "measured": outlines.measured,
            "unit": self.unit,
            "model": facts,
            "simulated": self.store.simulated,
            "scans": len(self.rows),
            "patients": int(self.patients.max() + 1),
            "cohort": cohort,
            "cautions": [caution] * bool(caution) + cautions,
            "leakage": [verdict._asdict() for verdict in verdicts],
        }
        for name, (first, table) in tables.items():
            write_whole(run.path / name, as_csv(table.assign(**first)[[*first, *table]]))
        write_whole(run.path / Run.SUMMARY, json.dumps({SUMMARY_KEY: summary}, indent=2).encode())

    def _agreement(self, weights: np.ndarray) -> list[Result]:
        outlines, by_figure = self.outliner.outlines, []
        for number, name in enumerate(outlines.measured):
            if (counted := outlines.agreeing(self.tally)[:, number]).any():
                true, found = (self.tally[key][counted, number] for key in ("true", "found"))
                limits = zip(AGREEMENT, agreement(true, found, weights[counted]), strict=True)
                by_figure += [
                    Result(f"{outlines.measure}_{x}", name, self.unit, y, counted) for x, y in limits
                ]
        return by_figure


def outline_summary(run: Run) -> dict[str, Any]:
    """Returns what `Tested.write` left in the run. It is empty for any other run."""
    path = run.path / Run.SUMMARY
    return json.loads(path.read_bytes()).get(SUMMARY_KEY, {}) if path.exists() else {}
