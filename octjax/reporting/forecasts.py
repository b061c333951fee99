"""Whether each forecaster learnt time, from the checks that its run logged on validation patients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

TITLES = {
    "forecast_over_unmoved": "error ÷ that of no forecast",
    "true_over_shuffled_gaps": "error ÷ that with shuffled gaps",
    "eyes_where_displacement_grows": "eyes whose displacement grows",
}
MOST_SHUFFLED_RATIO, FEWEST_GROWING = 0.9, 0.8
EXPLANATION = (
    "These are of pairs of visits of validation patients, at the last step. A forecaster has learnt time "
    f"if it beats leaving the features unmoved, if its error is at most {MOST_SHUFFLED_RATIO:g} of that "
    f"with other pairs' gaps, and if it moves at least {FEWEST_GROWING:.0%} of eyes further for a longer "
    "gap. If it has not, its encoder may still be useful, but do not read its forecasts as change over "
    "time."
)


def describe_forecasts(logs: Sequence[tuple[str, list[dict[str, Any]]]]) -> dict[str, Any]:
    names, rows = [], []
    for name, log in logs:
        if checked := [row for row in log if TITLES.keys() <= row.keys()]:
            unmoved, shuffled, growing = np.array([checked[-1][key] for key in TITLES], float)
            learnt = unmoved < 1 and shuffled <= MOST_SHUFFLED_RATIO and growing >= FEWEST_GROWING
            names.append(name)
            rows.append([f"{unmoved:.3f}", f"{shuffled:.3f}", f"{growing:.0%}", "yes" if learnt else "no"])
    return {"table": pd.DataFrame(rows, names, [*TITLES.values(), "learnt time"]), "explanation": EXPLANATION}
