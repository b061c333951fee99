"""What a report says of training: its settings, its curves, and whether a forecaster learnt time."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from octjax.common.drawing import Styles, styles, training_curves
from octjax.privacy.budget import in_words
from octjax.reporting.rendering import Drawn
from octjax.storage.run import Run
from octjax.targets.kinds import target_classes

Logs = Sequence[tuple[str, list[dict[str, Any]]]]
"""The rows that were logged, with the name of their run or encoder."""

MOST_SHUFFLED_RATIO, FEWEST_GROWING = 0.9, 0.8
_OF_FORECASTS = {
    "forecast_over_unmoved": "error ÷ that of no forecast",
    "true_over_shuffled_gaps": "error ÷ that with shuffled gaps",
    "eyes_where_displacement_grows": "eyes whose displacement grows",
}
FORECASTS_EXPLAINED = (
    "These are of pairs of visits of validation patients, at the last step. A forecaster has learnt time "
    f"if it beats leaving the features unmoved, if its error is at most {MOST_SHUFFLED_RATIO:g} of that "
    f"with other pairs' gaps, and if it moves at least {FEWEST_GROWING:.0%} of eyes further for a longer "
    "gap. If it has not, its encoder may still be useful, but do not read its forecasts as change over time."
)


def logs_of(runs: Sequence[Run]) -> Logs:
    names = [run.path.resolve().name for run in runs]
    names = [f"{name} ({n})" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]
    return [(name, run.logged_rows()) for name, run in zip(names, runs, strict=True)]


def settings(runs: Sequence[Run], logs: Logs) -> pd.DataFrame:
    rows = [
        {
            "method": ", ".join(filter(None, [(record := run.info).method, run.federation])),
            "network": record.encoder["architecture"],
            "batch": "patients" if record.guarantee else record.batch_size,
            "seed": record.seed,
            "steps": f"{run.step:,} of {record.steps:,}",
            "scans": "simulated" if record.store.simulated else "real",
        }
        for run in runs
    ]
    return pd.DataFrame(rows, [name for name, _ in logs])


def guarantees(runs: Sequence[Run], logs: Logs) -> Iterator[tuple[str, str]]:
    for run, (name, _) in zip(runs, logs, strict=True):
        if "epsilon" in (guarantee := run.info.guarantee or {}):
            yield name, in_words(guarantee)


def curves(logs: Logs, looks: Styles | None = None) -> Iterator[Drawn]:
    # A private run logs only its rounds.
    logs = [
        (name, rows) for name, rows in logs if any("images_per_second" in x or x.get("loss") for x in rows)
    ]
    if not (logged := [(name, pd.DataFrame(rows, dtype=float)) for name, rows in logs]):
        return
    names = {
        one.name: one.title.partition(" (")[0] for cls in target_classes().values() for one in cls.metrics
    }
    names |= {"score": "score", "abnormal_auroc": "AUROC, abnormal", "loss": "loss", "dice": "Dice"}
    names["pooled_dice"] = "Dice over all pixels"
    titles = {"effective_rank": "effective rank"}
    titles |= {f"validation_{key}": f"validation {name}" for key, name in names.items()}
    titles |= {f"probe_{key}": f"probe {name} on validation" for key, name in names.items()} | _OF_FORECASTS
    shown = {key: title for key, title in titles.items() if any(key in log for _, log in logged)}
    caption = "Training curves. An effective rank near 1 means that the features have collapsed."
    yield Drawn(training_curves(logged, shown, looks or styles(dict(logs))), "training", caption)


def forecasts(logs: Logs) -> pd.DataFrame:
    """Returns the last checks that each forecaster's run logged on validation patients."""
    names, rows = [], []
    for name, log in logs:
        if checked := [row for row in log if _OF_FORECASTS.keys() <= row.keys()]:
            unmoved, shuffled, growing = pd.Series(checked[-1], list(_OF_FORECASTS), float)
            learnt = unmoved < 1 and shuffled <= MOST_SHUFFLED_RATIO and growing >= FEWEST_GROWING
            names.append(name)
            rows.append([f"{unmoved:.3f}", f"{shuffled:.3f}", f"{growing:.0%}", "yes" if learnt else "no"])
    return pd.DataFrame(rows, names, [*_OF_FORECASTS.values(), "learnt time"])
