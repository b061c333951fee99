"""The numbers behind the report's figures of a model that predicts the time to an event."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octjax.common.drawing import as_json_list
from octjax.metrics import Scores
from octjax.statistics import estimate, patient_weights
from octjax.survival import cumulative_incidence
from octjax.targets.survival.intervals import Pieces, Times, cut_spans

RISK_GROUPS = {1: ["all"], 2: ["lower risk", "higher risk"], 3: ["low risk", "middle risk", "high risk"]}
CALIBRATION_GROUPS, CURVE_POINTS, RESAMPLES = 5, 200, 500
TICK_DAYS = (1, 7, 30, 90, 180, 365, 730, 1825)


def by_risk_group(times: Times, scores: Scores, risks: Scores, patients: np.ndarray) -> dict[str, Any]:
    """Returns the share without the event in each third of risk, with bands and the numbers at risk."""
    days = times.days
    step = next((step for step in TICK_DAYS if days.max() / step <= 6), TICK_DAYS[-1])
    grid, ticks = np.linspace(0, days.max(), CURVE_POINTS), np.arange(0, days.max() + 1e-9, step)
    weights, groups, curves = patient_weights(patients, RESAMPLES, 0), _groups(risks, 3), []
    pieces = cut_spans(times, scores, grid[4::4])
    for name, rows in zip(RISK_GROUPS[len(groups)], groups, strict=True):
        part = pieces.take(rows)
        curve = cumulative_incidence(part.days, part.status, part.weights(weights))
        free, *band = np.transpose([estimate(1 - x) for x in curve.at(grid[grid <= days[rows].max()])])
        at_risk = [rows & (days >= tick) for tick in ticks]
        curves.append(
            {
                "name": name,
                "free": as_json_list(free),
                "band": as_json_list(band),
                "scans": [int(among.sum()) for among in at_risk],
                "patients": [len(np.unique(patients[among])) for among in at_risk],
            }
        )
    return {"days": as_json_list(grid), "ticks": as_json_list(ticks), "groups": curves}


def calibration(pieces: Pieces, risks: np.ndarray, horizons: Sequence[float]) -> dict[str, Any] | None:
    """Returns each fifth's mean risk and cumulative incidence, where follow-up reaches the horizon."""
    curves = []
    for horizon, risk in zip(horizons, risks.T, strict=True):
        groups = [(rows, pieces.take(rows)) for rows in _groups(risk, CALIBRATION_GROUPS)]
        points = [
            (risk[rows].mean(), cumulative_incidence(x.days, x.status, x.shares[:, None]).at(horizon)[0])
            for rows, x in groups
            if x.days.max() >= horizon
        ]
        if points:
            predicted, observed = map(as_json_list, np.transpose(points))
            curves.append({"days": horizon, "risk": predicted, "observed": observed})
    return {"horizons": curves} if curves else None


def _groups(risks: Scores, count: int) -> list[np.ndarray]:
    """Cuts at quantiles, so that equal risks stay together. There may be fewer groups than `count`."""
    codes = np.searchsorted(np.quantile(risks, np.arange(1, count) / count), risks)
    return [codes == code for code in np.unique(codes)]
