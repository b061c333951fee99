"""From the scores of single models to tables: their means, paired differences, and the labels needed."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from octjax.evaluation.scoring.scorer import DIFFERENCE, mean_over, ordered_by, subtract
from octjax.statistics import estimate, labels_to_match
from octjax.targets.kinds import find_metric

CLINICAL = ("covariates", "combined")
"""The values of `training` in the rows that use clinical columns."""
CENTRAL = "central slice"
"""Its value in a row that has only the central slice of each volume."""
YARDSTICKS = (*CLINICAL, CENTRAL)
"""These rows are set beside the encoders', and have no curve of labels."""
POINT = ["cohort", "task", "encoder", "labels"]
"""The columns that name one point of one curve."""
COUNTS = ["train_scans", "train_patients", "validation_scans", "test_scans", "test_patients"]
_CURVES = ["encoder", "task", "cohort", "labels"]
_FROM_VERSUS = ["versus_difference", "versus_low", "versus_high"]
_RESULTS = [
    *(*POINT, "metric", "value", "low", "high", "sd", "baseline", *DIFFERENCE, "validation", "repeats"),
    *("runs", *COUNTS, "training", "unit", "note", "per", "test_count", "folds", "versus", *_FROM_VERSUS),
]


def compare(
    repeats: pd.DataFrame, baseline: str, versus: Mapping[str, str], seed: int
) -> dict[str, pd.DataFrame]:
    """Returns an evaluation's tables by name, given the scores of every single model.

    Every encoder is set against the `baseline`, and those in `versus` against one more.
    """
    keys = [*POINT, "metric"]
    # Encoders share their subsets, so repeats are resampled alike. Their pretraining runs are not.
    by_encoder = mean_over(repeats, "repeat", [*keys, "run"], [seed, 1]).groupby("encoder", sort=False)
    means = [mean_over(rows, "run", keys, [seed, 2, number]) for number, (_, rows) in enumerate(by_encoder)]
    by_point = repeats.groupby(keys, sort=False, as_index=False)
    spread = by_point.agg(sd=("value", "std"), repeats=("value", "size"), runs=("run", "nunique"))
    spread[COUNTS] = by_point[COUNTS].mean()[COUNTS].round().astype("Int64")
    spread["validation"] = by_point["validation"].mean()["validation"].mask(spread.duplicated(POINT))

    results = pd.concat(means).drop(columns=[*COUNTS, "validation"]).merge(spread)
    results = results.assign(baseline=baseline, versus=[versus.get(name, "") for name in results["encoder"]])
    others, main = results[[*keys, "draws"]], results.drop_duplicates(POINT)
    results = subtract(results, others.rename(columns={"encoder": "baseline"}))
    results = subtract(results, others.rename(columns={"encoder": "versus"}), _FROM_VERSUS)
    results.loc[results["encoder"] == baseline, DIFFERENCE] = np.nan
    needed = [*POINT, "low", "high", "baseline", "metric", "target"]
    singly = [*POINT, "run", "repeat", "metric", "value", *COUNTS, *["pooling"] * ("pooling" in repeats)]
    return {
        "repeats": ordered_by(repeats, _CURVES)[singly],
        "differences": _differences(main[[*keys, "draws"]]),
        "labels_needed": pd.DataFrame(_labels_needed(main, baseline), columns=needed),
        "results": results[_RESULTS],
    }


def _differences(main: pd.DataFrame) -> pd.DataFrame:
    """Returns each encoder's main metric minus each other's."""
    names = ["difference", "low", "high"]
    pairs = subtract(main, main.rename(columns={"encoder": "versus"}), names)
    pairs = ordered_by(pairs, ["task", "cohort", "encoder", "versus"])
    return pairs.query("encoder != versus")[[*POINT, "versus", "metric", *names]]


def _labels_needed(main: pd.DataFrame, baseline: str) -> Iterator[tuple[Any, ...]]:
    """Yields the fewest labels with which each encoder matches the baseline's best, or infinity."""
    images = main[~main["training"].isin(YARDSTICKS)]
    for (cohort, task, metric), rows in images.groupby(["cohort", "task", "metric"], sort=False):
        sign = 1 if find_metric(str(metric)).greater_is_better else -1
        curves = {name: curve.sort_values("labels") for name, curve in rows.groupby("encoder", sort=False)}
        better = {name: sign * np.stack(list(curve["draws"])) for name, curve in curves.items()}
        for name, curve in curves.items() if baseline in curves else ():
            target = better[baseline].max(axis=0)
            needed = estimate(labels_to_match(curve["labels"].to_numpy(), better[name], target))
            yield cohort, task, name, *needed, baseline, metric, sign * target[0]
