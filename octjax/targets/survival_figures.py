"""The numbers behind the report's figures of a model that predicts the time to an event."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octjax.drawing import as_json_list
from octjax.metrics import Scores
from octjax.statistics import LEVEL, patient_weights
from octjax.survival import Days, Events, kaplan_meier

RISK_GROUPS = {1: ["all"], 2: ["lower risk", "higher risk"], 3: ["low risk", "middle risk", "high risk"]}
CALIBRATION_GROUPS, CURVE_POINTS, RESAMPLES = 5, 200, 500
TICK_DAYS = (1, 7, 30, 90, 180, 365, 730, 1825)


def by_risk_group(days: Days, event: Events, risks: Scores, patients: np.ndarray) -> dict[str, Any]:
    """Returns Kaplan-Meier curves for the thirds of risk, with bands over patients and numbers at risk."""
    step = next((step for step in TICK_DAYS if days.max() / step <= 6), TICK_DAYS[-1])
    grid, ticks = np.linspace(0, days.max(), CURVE_POINTS), np.arange(0, days.max() + 1e-9, step)
    weights, groups, curves = patient_weights(patients, RESAMPLES, 0), _groups(risks, 3), []
    for name, rows in zip(RISK_GROUPS[len(groups)], groups, strict=True):
        free = kaplan_meier(days[rows], event[rows], weights[rows]).at(grid[grid <= days[rows].max()])
        at_risk = [rows & (days >= tick) for tick in ticks]
        curves.append(
            {
                "name": name,
                "free": as_json_list(free[:, 0]),
                "band": as_json_list(np.quantile(free[:, 1:], [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=1)),
                "scans": [int(among.sum()) for among in at_risk],
                "patients": [len(np.unique(patients[among])) for among in at_risk],
            }
        )
    return {"days": as_json_list(grid), "ticks": as_json_list(ticks), "groups": curves}


def calibration(
    days: Days, event: Events, risks: np.ndarray, horizons: Sequence[float]
) -> dict[str, Any] | None:
    """Returns each fifth's mean risk and Kaplan-Meier's estimate, where follow-up reaches the horizon."""
    curves = []
    for horizon, risk in zip(horizons, risks.T, strict=True):
        groups = [rows for rows in _groups(risk, CALIBRATION_GROUPS) if days[rows].max() >= horizon]
        free = [kaplan_meier(days[x], event[x], np.ones((x.sum(), 1))).at(horizon)[0] for x in groups]
        points = {"risk": [risk[rows].mean() for rows in groups], "observed": 1 - np.array(free)}
        curves += [{"days": horizon} | {name: as_json_list(x) for name, x in points.items()}] * bool(groups)
    return {"horizons": curves} if curves else None


def _groups(risks: Scores, count: int) -> list[np.ndarray]:
    """Cuts at quantiles, so that equal risks stay together. There may be fewer groups than `count`."""
    codes = np.searchsorted(np.quantile(risks, np.arange(1, count) / count), risks)
    return [codes == code for code in np.unique(codes)]
