"""The regression on the clinical columns that a paper reports: odds ratios and the like, with intervals."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float
from scipy.optimize import minimize
from scipy.special import stdtr, stdtrit

from octjax.evaluation.probes.exact import row_loss
from octjax.evaluation.probes.exact_probes import Sample
from octjax.inference.covariates import FEWEST_PATIENTS, Covariate
from octjax.inference.reference import Features
from octjax.statistics import LEVEL, Estimate
from octjax.storage.summary import Coefficient
from octjax.targets.base import Loss, Target, Targets

PRIOR_PRECISION = 1e-3
"""For a standardised term. It changes nothing that the data settle, and keeps all else finite."""
MOST_PARAMETERS = 500


def coefficients(
    covariates: Sequence[Covariate], columns: pd.DataFrame, sample: Sample, target: Target
) -> list[Coefficient]:
    """Fits the columns without a penalty, which would bias them, to the sample's training and validation.

    A number's coefficient is for one more of its unit, and a level's is against the commonest.
    """
    table = columns.astype(float)
    for one in covariates:
        if one.levels:  # The commonest level's column makes way for one of those too rare to have their own.
            levels = dict(zip(one.terms, one.levels, strict=False))
            usual = str(table[list(levels)].sum().idxmax())
            table[usual], against = 1 - table[one.terms].sum(axis=1), levels[usual]
            named = levels | {usual: "any other"}
            table = table.rename(columns={x: f"{one.name}: {named[x]}, against {against}" for x in named})
    table, patients = table.groupby(sample.index).mean(), sample.folds.patients
    table = table.loc[:, table.std() > 0]
    size = len(effects := target.effects()) * table.shape[1]
    if not 0 < size <= MOST_PARAMETERS or (freedom := patients.max() - table.shape[1]) < 1:
        return []
    x, spread = ((table - table.mean()) / table.std()).to_numpy(), table.std().to_numpy()[:, None]
    values, errors = (y / spread for y in regress(x, sample.targets[0], target, patients))
    reach, scale = (
        stdtrit(freedom, (1 + LEVEL) / 2),
        float if target.continuous else lambda y: np.exp(min(y, 700)),
    )
    # A term that sets under five patients apart would tell their outcomes.
    apart = [len(set(patients[term != term.mode()[0]])) for _, term in table.items()]
    return [
        Coefficient(
            term=term,
            effect=effect,
            estimate=Estimate(*map(scale, value + np.array([0, -reach, reach]) * error)),
            p=2 * stdtr(freedom, -abs(value / error)),
        )
        for row, term in enumerate(table.columns)
        for effect, value, error in zip(effects, values[row], errors[row], strict=True)
        if apart[row] >= FEWEST_PATIENTS
    ]


def regress(
    x: Features, targets: Targets, target: Target, patients: np.ndarray
) -> tuple[Float[np.ndarray, "terms effects"], Float[np.ndarray, "terms effects"]]:
    """Returns the coefficients of maximum likelihood, and standard errors that are clustered by patient.

    The variance is Mancl and DeRouen's, which in one Newton step leaves out each patient in turn. It would
    vanish where a term separates the classes, so it is never below that of independent rows.
    """
    start, chosen = target.initial_bias(targets, 1.0).astype(float), list(target.effects().values())
    centre, unit = (targets.mean(dtype=float), targets.std(dtype=float) or 1) if target.continuous else (0, 1)
    outputs, size, targets = np.eye(len(start)), x.shape[1] * len(chosen), (targets - centre) / unit
    slopes = np.einsum("nt,ke->nkte", x, outputs[:, chosen]).reshape(len(x), len(start), size)
    design = np.concatenate([slopes, np.broadcast_to(outputs, (len(x), *outputs.shape))], axis=2)
    prior = PRIOR_PRECISION * np.eye(design.shape[2])

    def by_row(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the losses, their gradients, and their second derivatives times the design."""
        with jax.enable_x64(True):
            losses, first, second = jax.device_get(
                _derivatives(target.loss, start + design @ parameters, targets)
            )
        return losses, np.einsum("nkp,nk->np", design, first), second @ design

    def hessian(curved: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.tensordot(design[rows], curved[rows], ((0, 1), (0, 1)))

    def objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        losses, gradients, _ = by_row(parameters)
        return losses.sum() + parameters @ prior @ parameters / 2, gradients.sum(axis=0) + prior @ parameters

    found = minimize(
        objective,
        np.zeros(len(prior)),
        jac=True,
        hess=lambda at: hessian(by_row(at)[2]) + prior,
        method="trust-exact",
    ).x
    losses, gradients, curved = by_row(found)
    whole = hessian(curved) + prior
    steps = [
        np.linalg.solve(whole - hessian(curved, rows), gradients[rows].sum(axis=0))
        for rows in pd.RangeIndex(len(x)).groupby(patients).values()
    ]
    # A squared error is the likelihood's loss times twice the variance.
    dispersion = 2 * losses.sum() / max(len(x) - len(found), 1) if target.continuous else 1
    variances = np.maximum(np.square(steps).sum(axis=0), dispersion * np.linalg.inv(whole).diagonal() + 1e-30)
    return unit * found[:size].reshape(-1, len(chosen)), unit * np.sqrt(variances[:size]).reshape(
        -1, len(chosen)
    )


@partial(jax.jit, static_argnums=0)
def _derivatives(loss: Loss, outputs: Array, targets: Array) -> tuple[Array, ...]:
    of_row = partial(row_loss, loss, 1.0)
    return tuple(jax.vmap(f)(outputs, targets) for f in (of_row, jax.grad(of_row), jax.hessian(of_row)))
