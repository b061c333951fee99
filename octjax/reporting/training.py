"""The report's part on training runs: their settings and their curves."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from octjax.common.drawing import Styles, styles, training_curves
from octjax.reporting import forecasts
from octjax.reporting.gallery import Gallery
from octjax.storage.run import Run
from octjax.targets.kinds import target_classes


def describe_trainings(runs: Sequence[Run]) -> dict[str, Any]:
    names = [run.path.resolve().name for run in runs]
    names = [f"{name} ({n})" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]
    rows = [
        {
            "method": ", ".join(filter(None, [(record := run.info).method, run.federation])),
            "network": record.encoder["architecture"],
            "batch": record.batch_size,
            "seed": record.seed,
            "steps": f"{run.step:,} of {record.steps:,}",
            "scans": "simulated" if record.store.simulated else "real",
        }
        for run in runs
    ]
    logs = [(name, run.logged_rows()) for name, run in zip(names, runs, strict=True)]
    return {
        "table": pd.DataFrame(rows, index=names),
        "forecasts": forecasts.describe_forecasts(logs),
        "curves": training_figure(logs, styles(names), Gallery()),
    }


def training_figure(
    logs: Sequence[tuple[str, list[dict[str, Any]]]], looks: Styles, gallery: Gallery
) -> dict[str, str] | None:
    logged = [(name, pd.DataFrame(rows, dtype=float)) for name, rows in logs if rows]
    names = {
        metric.name: metric.title.partition(" (")[0]
        for cls in target_classes().values()
        for metric in cls.metrics
    }
    names |= {"score": "score", "abnormal_auroc": "AUROC, abnormal", "loss": "loss", "dice": "Dice"}
    names["pooled_dice"] = "Dice over all pixels"
    titles = {"effective_rank": "effective rank"} | {
        f"validation_{key}": f"validation {x}" for key, x in names.items()
    }
    titles |= {f"probe_{key}": f"probe {name} on validation" for key, name in names.items()}
    titles |= forecasts.TITLES
    shown = {key: title for key, title in titles.items() if any(key in log for _, log in logged)}
    caption = "Training curves. An effective rank near 1 means that the features have collapsed."
    return gallery.show(training_curves(logged, shown, looks) if logged else None, caption, "training")
