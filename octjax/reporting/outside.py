"""What has carried over to an outside cohort, for the report of `validate` and of `evaluate --test-data`."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from octjax.evaluation.scoring.transfer import Verdict, judge, scores_by_class
from octjax.reporting.results import Results
from octjax.reporting.wording import with_interval
from octjax.training.tasks.reference import Inside

_READINGS = {"failed": "no", "carried": "yes", "uncertain": "not settled", "unknown": "cannot be judged"}


def verdicts(outside: Results, inside: Results) -> list[Verdict]:
    """Returns those that `validate` recorded, or judges an evaluation's model by the same rules."""
    if recorded := outside.evaluation.validation:
        return [Verdict(**verdict) for verdict in recorded["verdicts"]]
    sides = _summarised(inside.of(outside.encoder)), _summarised(outside)
    return judge(outside.metric, *sides, _by_class(outside), outside.rows["note"].iloc[0], outside.unit)


def status(judged: Sequence[Verdict], subject: str) -> str:
    return next((verdict.status for verdict in judged if verdict.subject == subject), "")


def decisions_by_encoder(outside: Results, inside: Results) -> pd.DataFrame:
    """Returns the operating point of each encoder's saved model, inside and outside."""
    binary, rows = "sensitivity" in outside.scores, {}
    metrics = ["sensitivity", "specificity"] if binary else ["balanced_accuracy"]
    for name in outside.models:
        if found := status(verdicts(outside.of(name), inside), "threshold"):
            rows[name] = {
                f"{metric.replace('_', ' ')}, {side}": with_interval(*results.of(name).scores[metric])
                for metric in metrics
                for side, results in (("inside", inside), ("outside", outside))
            } | {"decisions carried over": _READINGS[found]}
    return pd.DataFrame.from_dict(rows, orient="index")


def their_classes(outside: Results) -> pd.DataFrame:
    """Returns what each class of the outside store counts as, unless each simply counts as itself."""
    rows = {
        one["theirs"]: {
            "counts as": one["ours"] or "left out",
            "scans": one["scans"],
            "patients": one["patients"],
        }
        for one in outside.tested.get("their_classes", ())
    }
    plain = all(name == row["counts as"] for name, row in rows.items())
    return pd.DataFrame.from_dict({} if plain else rows, orient="index")


def _by_class(results: Results) -> dict[str, dict[Any, Any]]:
    return scores_by_class(results.table("classes", results.encoder))


def _summarised(results: Results) -> Inside:
    split = "cross-validation" if results.evaluation.folds else "test"
    rates = {name: scores.get("sensitivity") for name, scores in _by_class(results).items()}
    classes = [{"name": x, "scans": n, "sensitivity": rates.get(x)} for x, n in results.counts.items()]
    scores = {metric: found._asdict() for metric, found in results.scores.items()}
    return Inside(
        split, results.tested["scans"], results.tested["patients"], classes, scores, results.tested["unit"]
    )
