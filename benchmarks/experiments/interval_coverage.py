"""Measures how often octjax's 95% intervals hold the truth, and how wide they are, on simulated cohorts.

    python benchmarks/experiments/interval_coverage.py --json FILE [--only WORD...]

Patients have 1 to 8 scans, which share 70% of their noise. Two encoders give 16 features each, of which one
may follow the label. Models are ridge regressions, calibrated, scored and resampled by octjax's own code. A
score's true value is the one that the same models have on many new patients. Under cross-validation, the
main score is also set against its mean over all the trials' cohorts (`expected`), which refitting must cover.
"""

import argparse
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from octjax.evaluation.scoring.scorer import Group
from octjax.evaluation.scoring.subgroups import score_groups
from octjax.federation.core.aggregator import Aggregator
from octjax.federation.network.site_scores import results_table
from octjax.federation.study.scores import grading_scores
from octjax.statistics import Estimate, estimate, labels_to_match, mean_over_repeats, patient_weights
from octjax.storage.store import Store
from octjax.storage.store_record import StoreRecord
from octjax.storage.task import Task
from octjax.targets.base import Predictions
from octjax.targets.calibration import Calibration
from octjax.targets.kinds import Labels, read_labels
from octjax.targets.segmentation.masks import Masks
from octjax.targets.segmentation.surfaces import Surfaces
from octjax.targets.survival.figures import by_risk_group
from octjax.targets.survival.intervals import Times
from octjax.training.tasks.base import ScanOutputs
from octjax.training.tasks.subsets import deal_folds

RESAMPLES, FOLDS, SEEDS, FEATURES, SHARED = 500, 5, 5, 16, 0.7
TRIALS_OF_A_MODEL, LEARNT_FROM, MEAN_DAYS = 50, 200, 700
FORECAST = {"follow_up_label": "end", "last_free_label": "free"}
TASKS = {
    "two classes": Task("y", "binary", ("1",), ("0",)),
    "grades": Task("y", "multiclass", classes=("0", "1", "2")),
    "measurement": Task("y", "regression"),
    "@365": Task("y", "window", window_days=365, **FORECAST),
    "@time": Task("y", "time", horizons_days=(365,), **FORECAST),
}
SIGNALS = {"none": 0.0, "some": 1.5, "nearly perfect": 4.5}

Found = Iterator[tuple[str, Estimate, float]]
"""An interval's name, the interval, and the true value."""


class Cohort(NamedTuple):
    patients: np.ndarray
    labels: Labels
    features: np.ndarray
    """Encoders × scans × features."""


class Model(NamedTuple):
    weights: np.ndarray
    bias: np.ndarray
    calibration: Calibration | None


def noise(rng: np.random.Generator, patients: np.ndarray, width: int) -> np.ndarray:
    own = rng.standard_normal((patients[-1] + 1, width), np.float32)[patients]
    return SHARED**0.5 * own + (1 - SHARED) ** 0.5 * rng.standard_normal(own.shape, np.float32)


def draw_patients(rng: np.random.Generator, count: int, most_scans: int = 8) -> np.ndarray:
    return np.repeat(np.arange(count), rng.integers(1, most_scans + 1, count))


def cohort(rng: np.random.Generator, kind: str, count: int, signal: str, most_scans: int = 8) -> Cohort:
    patients, task = draw_patients(rng, count, most_scans), TASKS[kind]
    if task.is_forecast:
        # Visits are 60 days apart, and follow-up ends at any of them from 4 to 36 months.
        cause, end = rng.normal(0, 0.5, count), 60.0 * rng.integers(2, 19, count)
        found = 60 * np.ceil(rng.exponential(MEAN_DAYS * np.exp(-2 * cause)) / 60)
        event = np.where(found <= end, found, np.nan)
        columns = {"y": event[patients], "free": event[patients] - 60, "end": end[patients]}
        cause = cause[patients]
    elif task.kind == "regression":
        columns = {"y": 2 * (cause := noise(rng, patients, 1)[:, 0] / 2)}
    else:
        shares = [0.6, 0.4] if task.kind == "binary" else [0.45, 0.3, 0.25]
        columns = {"y": (cause := rng.choice(len(shares), count, p=shares)[patients])}
    scans = pd.DataFrame(columns | {"patient_id": patients, "eye": "R", "day": 0.0})
    store = Store(Path("simulated"), scans, np.zeros(0), None, None, StoreRecord(time="day"))
    features = noise(rng, patients, 2 * FEATURES).reshape(-1, 2, FEATURES)
    features[:, :, 0] += SIGNALS[signal] * cause[:, None] * [1, 0.7]
    return Cohort(patients, read_labels(task, store), features.transpose(1, 0, 2))


def fit(data: Cohort, encoder: int, train: np.ndarray, validation: np.ndarray | None = None) -> Model:
    target, targets, features = data.labels.target, data.labels.targets, data.features[encoder]
    x, y = features[train] - features[train].mean(axis=0), target.for_least_squares(targets[train])
    weights = np.linalg.solve(x.T @ x + len(x) / 2 * np.eye(FEATURES), x.T @ (y - y.mean(axis=0)))
    bias = y.mean(axis=0)
    if target.task.is_forecast:  # The features move the first output, which scales every hazard.
        bias = target.initial_bias(targets[train], 1.0)
        weights = np.pad(weights, [(0, 0), (0, len(bias) - 1)])
    bias = bias - features[train].mean(axis=0) @ weights
    if validation is None:
        return Model(weights, bias, None)
    outputs = features[validation] @ weights + bias
    return Model(weights, bias, target.calibrate(targets[validation], outputs, data.patients[validation]))


def predict(data: Cohort, encoder: int, models: list[Model], folds: np.ndarray) -> Predictions:
    outputs = np.empty((len(folds), len(models[0].bias)))
    for fold, model in enumerate(models):
        outputs[folds == fold] = data.features[encoder, folds == fold] @ model.weights + model.bias
    rows, calibrations = np.arange(len(folds)), [model.calibration for model in models]
    return Predictions.make(rows, data.patients, data.labels.targets, outputs, folds, calibrations)


def scores(data: Cohort, made: list[Predictions], weights: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the first encoder's scores, those of its last class, and its lead in the main score."""
    ours, theirs = (data.labels.scores(one, weights) for one in made)
    for by_class in list(data.labels.target.class_scores(made[0], weights).values())[-1:]:
        ours |= {f"class {metric}": draws for metric, draws in by_class.items()}
    return ours | {"paired difference": ours[main := next(iter(ours))] - theirs[main]}


def true_scores(new: Cohort, models: list[list[Model]]) -> dict[str, float]:
    made = [predict(new, n, one, new.patients % len(one)) for n, one in enumerate(models)]
    return {name: x[0] for name, x in scores(new, made, np.ones((len(new.patients), 1), np.float32)).items()}


def fixed_models(
    rng: np.random.Generator, trials: int, kind: str, count: int, signal: str
) -> Iterator[tuple[Cohort, list[Predictions], dict[str, float]]]:
    """Yields each trial's test cohort, the two encoders' predictions, and the true scores."""
    for trial in range(trials):
        if trial % TRIALS_OF_A_MODEL == 0:
            flat = True
            while flat:  # A model that gives all scans one risk would have no slope to test.
                own = cohort(rng, kind, LEARNT_FROM, signal)
                models = [[fit(own, n, own.patients % 4 > 0, own.patients % 4 == 0)] for n in range(2)]
                flat = getattr(models[0][0].calibration, "slope", 1) == 0
            new = cohort(rng, kind, 8_000 if TASKS[kind].is_forecast else 60_000, signal, most_scans=1)
            truth = true_scores(new, models)
        data = cohort(rng, kind, count, signal)
        yield data, [predict(data, n, one, 0 * data.patients) for n, one in enumerate(models)], truth


def held_out(rng: np.random.Generator, trials: int, kind: str, count: int, signal: str) -> Found:
    for trial, (data, made, truth) in enumerate(fixed_models(rng, trials, kind, count, signal)):
        for name, draws in scores(data, made, patient_weights(data.patients, RESAMPLES, trial)).items():
            yield name, estimate(draws), truth[name]


def subgroup(rng: np.random.Generator, trials: int, kind: str, count: int, signal: str) -> Found:
    """A third of the patients, who are like the others."""
    for trial, (data, made, truth) in enumerate(fixed_models(rng, trials, kind, count, signal)):
        groups = pd.Categorical(np.where(data.patients % 3, "the rest", "a third"))

        def resample(patients: np.ndarray, fewest: int, seed: int = trial) -> np.ndarray:
            return patient_weights(patients, RESAMPLES, seed, fewest=fewest)

        table = score_groups(groups, data.labels, made[0], resample, np.ones(len(groups), int))
        for row in table[table["group"] == "a third"].to_dict("records"):
            yield row["metric"], Estimate(row["value"], row["low"], row["high"]), truth[row["metric"]]
            gap = Estimate(row["difference"], row["difference_low"], row["difference_high"])
            yield f"{row['metric']} minus the rest's", gap, 0.0


def cross_validated(
    rng: np.random.Generator, trials: int, kind: str, count: int, signal: str, deals: int = 1
) -> Found:
    """With several `deals` of the folds, scores are means over them, as in `results.csv`."""
    mains = []
    for trial in range(trials):
        if trial % 10 == 0:
            new = cohort(rng, kind, 2_000 if TASKS[kind].is_forecast else 5_000, signal, most_scans=1)
        data, draws, truths = cohort(rng, kind, count, signal), [], []
        weights = patient_weights(data.patients, RESAMPLES, trial, FOLDS)
        table, rows = pd.DataFrame({"group_id": data.patients}), np.arange(len(data.patients))
        for seed in range(trial * deals, (trial + 1) * deals):
            folds, models = deal_folds(data.labels, table, rows, FOLDS, seed), [[], []]
            validates = (rng.permutation(count) % FOLDS == 0)[data.patients]
            for others in (folds != fold for fold in range(FOLDS)):
                models[0].append(first := fit(data, 0, others & ~validates, others & validates))
                # Only the second encoder's main score is used, which no calibration changes.
                models[1].append(fit(data, 1, others & ~validates)._replace(calibration=first.calibration))
            draws.append(scores(data, [predict(data, n, x, folds) for n, x in enumerate(models)], weights))
            truths.append(true_scores(new, models))
        for number, name in enumerate(draws[0]):
            found = estimate(mean_over_repeats(np.stack([one[name] for one in draws]), [trial]))
            yield (result := (name, found, np.mean([one[name] for one in truths])))
            mains += [result] * (number == 0)
    expected = np.nanmean([truth for *_, truth in mains])
    yield from ((f"expected {name}", found, expected) for name, found, _ in mains)


def over_seeds(rng: np.random.Generator, trials: int, kind: str, count: int, signal: str) -> Found:
    """Means over five draws of few labels. The truth is the mean over very many draws."""
    pool, new = (cohort(rng, kind, n, signal, most_scans=1) for n in (5_000, 20_000))
    sizes = np.array([20, 80, 320])

    def curves(data: Cohort, weights: np.ndarray) -> np.ndarray:
        rows, order = np.arange(len(data.patients)), rng.permutation(len(pool.patients))
        models = [[fit(pool, encoder, order[:size]) for size in sizes] for encoder in range(2)]
        return np.array(
            [
                [data.labels.weighted_scores(rows, features @ x.weights + x.bias, weights) for x in by_size]
                for features, by_size in zip(data.features, models, strict=True)
            ]
        )

    true = np.mean([curves(new, np.ones((len(new.patients), 1))) for _ in range(100)], axis=0)
    for trial in range(trials):
        data = cohort(rng, kind, count, signal)
        weights = patient_weights(data.patients, RESAMPLES, trial)
        by_seed = np.stack([curves(data, weights) for _ in range(SEEDS)], axis=2)
        ours, theirs = np.array([[mean_over_repeats(x, [trial]) for x in curve] for curve in by_seed])
        yield "auroc with 20 labels", estimate(ours[0]), true[0, 0, 0]
        yield "paired difference with 20 labels", estimate(ours[0] - theirs[0]), (true[0] - true[1])[0, 0]
        if SIGNALS[signal]:  # Without one, every number of labels is as good as any other.
            needed = labels_to_match(sizes, ours, theirs.max(axis=0))
            yield "labels needed", estimate(needed), labels_to_match(sizes, true[0], true[1].max(axis=0))[0]


def study(rng: np.random.Generator, trials: int, kind: str, count: int, signal: str) -> Found:
    """One site's scores of two fixed models."""

    def of(data: Cohort, resamples: int, seed: int) -> dict[str, np.ndarray]:
        codes = data.labels.codes(np.arange(len(data.patients)))
        group, apart = Group.of(data.patients, resamples, seed), max(SIGNALS[signal], 1) * np.arange(3)
        ours, theirs = (grading_scores(codes, -((x[:, :1] - apart) ** 2), True, group) for x in data.features)
        return ours | {f"paired difference in {name}": ours[name] - theirs[name] for name in ours}

    truth = of(cohort(rng, kind, 200_000, signal, most_scans=1), 0, 0)
    for trial in range(trials):
        for name, draws in of(cohort(rng, kind, count, signal), RESAMPLES, trial).items():
            yield name, estimate(draws), truth[name][0]


def outlines(rng: np.random.Generator, trials: int, kind: str, count: int, signal: str) -> Found:
    """Lesions of log-normal area in 60% of the patients, and surfaces with log-normal errors."""

    def of(patients: np.ndarray, resamples: int, seed: int) -> dict[str, np.ndarray]:
        size, miss, extra, error, has = np.hsplit(noise(rng, patients, 5), 5)
        true = np.exp(6 + 0.7 * size) * (has > -0.25)
        overlap = true / (1 + np.exp(miss + 1 - 2 * SIGNALS[signal]))
        tally = {"true": true, "overlap": overlap, "found": overlap + 100 * (extra - SIGNALS[signal]).clip(0)}
        errors = 100 * np.exp(error / 2 - SIGNALS[signal])
        tally |= {"points": 100 + 0 * errors, "mae": errors, "mean_shape_mae": errors}
        weights = patient_weights(patients, resamples, seed)
        models = Masks(("lesion",), (True,)), Surfaces(("surface",), (True,))
        results = [result for one in models for result in one.results(tally, patients, weights, "")]
        return {one.metric: one.draws for one in results if one.name and one.metric != "mean_shape_mae"}

    truth = of(np.arange(400_000), 0, 0)
    for trial in range(trials):
        for name, draws in of(draw_patients(rng, count), RESAMPLES, trial).items():
            yield name, estimate(draws), truth[name][0]


def from_bins(rng: np.random.Generator, trials: int, kind: str, count: int, signal: str) -> Found:
    """A consortium's score of two sites together, which send only bins."""
    for data, made, truth in fixed_models(rng, trials, kind, count, signal):
        replies = {}
        for site in range(2):
            rows = np.flatnonzero(data.patients % 2 == site)
            found = ScanOutputs(data.labels.targets[rows], made[0].outputs[rows], data.patients[rows])
            own = dict.fromkeys(Estimate._fields, np.nan) | {
                "scans": len(rows),
                "patients": len(set(found.patients)),
            }
            table, facts = pd.DataFrame([{"metric": "auroc", **own}]), {"overlap": "", "preparation": ""}
            replies[str(site)] = Aggregator().scores(table, (data.labels.target, found), left_out=0, **facts)
        pooled = results_table(data.labels.target, replies).iloc[-1]
        yield "auroc", Estimate(*pooled[["value", "low", "high"]]), truth["auroc"]


def bands(rng: np.random.Generator, trials: int, kind: str, count: int, signal: str) -> Found:
    """Of the curve of the third with the lowest risk. The true curve is from its eyes' own hazards."""
    cause = rng.normal(0, 0.5, 400_000)
    score = rng.normal(size=len(cause)) + SIGNALS[signal] * cause
    hazards = np.exp(2 * cause[score < np.quantile(score, 1 / 3)]) / MEAN_DAYS
    for _ in range(trials):
        data = cohort(rng, kind, count, signal)
        score = data.features[0, :, 0].astype(float)
        drawn = by_risk_group(Times.of(data.labels.targets), score, score, data.patients)
        curve = drawn["groups"][0]
        for day in (120, 365):
            n = int(np.searchsorted(drawn["days"], day))
            found = Estimate(curve["free"][n], curve["band"][0][n], curve["band"][1][n])
            yield f"free at {day} days", found, np.exp(-hazards * drawn["days"][n]).mean()


def dealt_five_times(rng: np.random.Generator, trials: int, kind: str, count: int, signal: str) -> Found:
    return cross_validated(rng, trials, kind, count, signal, SEEDS)


def settings() -> Iterator[tuple[Any, str, int, str]]:
    for signal in ("none", "some"):
        for kind in TASKS:
            yield held_out, kind, 150 if TASKS[kind].is_forecast else 75, signal
            yield cross_validated, kind, 150 if TASKS[kind].is_forecast else 100, signal
        for kind in ("two classes", "measurement"):
            yield held_out, kind, 300, signal
        yield subgroup, "two classes", 150, signal
        yield dealt_five_times, "measurement", 100, signal
        yield over_seeds, "two classes", 150, signal
        yield from_bins, "two classes", 150, signal
        yield bands, "@time", 150, signal
        yield study, "grades", 75, signal
        yield outlines, "masks and surfaces", 75, signal
    yield from ((held_out, "two classes", count, "some") for count in (15, 30))
    yield from ((held_out, "two classes", count, "nearly perfect") for count in (75, 300))
    yield cross_validated, "two classes", 300, "none"
    yield cross_validated, "two classes", 100, "nearly perfect"


def summarise(found: Found) -> dict[str, dict[str, Any]]:
    """A trial counts where the score has an interval, which a slope lacks where all risks are the same."""
    by_name, summary = defaultdict(list), {}
    for name, (_, low, high), truth in found:
        if not np.isnan([low, high, truth]).any():
            by_name[name].append((low - 1e-9 <= truth <= high + 1e-9, high - low if high > low else 0, truth))
    for name, rows in by_name.items():
        covered, widths, truths = np.array(rows, float).T
        figures = {"coverage": covered.mean(), "median_width": np.median(widths), "true": np.median(truths)}
        # The labels needed may have no upper end, and JSON has no infinity.
        rounded = {key: round(float(x), 3) if np.isfinite(x) else None for key, x in figures.items()}
        summary[name] = {"trials": len(rows)} | rounded
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--only", nargs="+", default=[""], help="settings whose name has any of these words")
    parser.add_argument("--json", type=Path, help="the other settings' results in it are kept")
    args = parser.parse_args()
    results = json.loads(args.json.read_text())["settings"] if args.json and args.json.exists() else {}
    for design, kind, count, signal in settings():
        name = f"{design.__name__.replace('_', ' ')}; {kind}; {count} patients; signal: {signal}"
        if any(word in name for word in args.only):
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            results[name] = summarise(design(rng, args.trials, kind, count, signal))
            print(name, pd.DataFrame(results[name]).T.to_string(), sep="\n", flush=True)
            if args.json:
                args.json.write_text(json.dumps({"simulated": True, "settings": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
