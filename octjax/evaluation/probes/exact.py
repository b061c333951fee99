"""Penalised linear fits that are solved to convergence, with the penalty chosen on held-out patients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from octjax.evaluation.probes.fitting import principal_axes
from octjax.inference.labels import Probe
from octjax.inference.reference import Features
from octjax.targets.base import Loss, Outputs, Target, Targets, summed_loss
from octjax.targets.calibration import ONE_SIDED_95

ByView = Float[np.ndarray, "views rows features"]
PENALTIES = np.logspace(1, -6, 22)
"""From the strongest, for each feature. Each adds λ‖w‖²/2 to the mean loss, on standardised features."""
PATIENCE = 3
"""The search ends once so many penalties in a row have done worse than the best."""
BIAS_PENALTY = 1e-4
"""So that the bias of a class that a fold lacks stays finite."""
CLEAR_GAIN = ONE_SIDED_95
"""The standard errors by which further inputs must lower the held-out loss, to be used. An image of noise
does so in about one fit in fifty."""


class Folds(NamedTuple):
    """Several fits to the same rows. The last is the one that is kept."""

    learns: Bool[np.ndarray, "fits rows"]
    judge: Int[np.ndarray, " rows"]
    """The fit that predicts a row without having learnt from its patient, or −1 if there is none."""
    patients: Int[np.ndarray, " rows"]

    @classmethod
    def inner(cls, fold: Int[np.ndarray, " rows"], patients: np.ndarray) -> "Folds":
        """Cross-validation, and then a refit on all rows."""
        return cls(fold != np.arange(fold.max() + 2)[:, None], fold, patients)

    @classmethod
    def split(cls, validates: Bool[np.ndarray, " rows"], patients: np.ndarray) -> "Folds":
        """One fit, which the validation rows judge."""
        return cls(~validates[None], validates - 1, patients)


@dataclass(frozen=True, eq=False)
class Solution:
    weights: Float[np.ndarray, "fits features outputs"]
    bias: Float[np.ndarray, "fits outputs"]
    losses: Float[np.ndarray, " rows"]
    """Each row's when it is held out, and 0 if it never is."""
    shrinkage: float = 0.0
    """Its penalty, as that of a ridge regression that would shrink about as much, for each row."""

    @property
    def probe(self) -> Probe:
        return Probe(self.weights[-1], self.bias[-1])

    def outputs(self, features: Features) -> Float[np.ndarray, "fits rows outputs"]:
        return features @ self.weights + self.bias[:, None]

    def held_out(self, features: Features, judge: Int[np.ndarray, " rows"]) -> Outputs:
        return self.outputs(features)[judge, np.arange(len(judge))]


# NumPy and SciPy each bring a pool of threads, which together are many times slower here than one.
@threadpool_limits.wrap(1, "blas")
def fit_exact(
    features: ByView,
    targets: Float[np.ndarray, "views rows columns"],
    target: Target,
    folds: Folds,
    positive_weight: float = 1.0,
    offsets: Float[np.ndarray, "fits rows outputs"] | None = None,
) -> Solution:
    """Minimises the target's loss with each of `PENALTIES`, and returns the best on the held-out rows.

    View 0 is the plain scan, by which a row is judged. `offsets` are added to the outputs, and not fitted.
    """
    (views, rows, width), fits = features.shape, len(folds.learns)
    learnt, known = features[0, folds.learns[-1]], targets[0, folds.learns[-1]]
    mean, std = learnt.mean(axis=0, dtype=float), learnt.std(axis=0, dtype=float)
    inverse_std = 1 / np.where(std > 1e-6 * abs(mean), std, np.inf)
    x = (features.reshape(-1, width) - mean) * inverse_std
    # On the principal axes one step size for each makes the problem nearly round, so few steps are needed.
    variances, axes = principal_axes(x[np.tile(folds.learns[-1], views)])
    x, axes = np.column_stack([x @ axes, np.ones(len(x))]), axes * inverse_std[:, None]

    start, unit = target.initial_bias(known, positive_weight), 1.0
    if target.continuous:
        start = np.ma.masked_invalid(known).mean(axis=0, dtype=float).filled(np.nanmean(known))
        unit = float(np.nanstd(known - start)) or 1.0
    base = np.broadcast_to(start if offsets is None else offsets, (fits, rows, len(start)))
    base, y = np.tile(base, (1, views, 1)) / unit, np.broadcast_to(targets, (views, *targets.shape[1:]))
    differentiate = _differentiator(
        target.loss, np.tile(np.vstack(list(y)), (fits, 1)) / unit, positive_weight
    )
    shares = np.tile(folds.learns / (views * folds.learns.sum(axis=1, keepdims=True)), views)
    curvature = 2 if target.continuous else 0.15  # of the loss, roughly

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(shape) * steps
        losses, slopes = differentiate(_each(x, weights) + base)
        gradient = _each(x.T, slopes * shares[..., None]) + penalties * weights
        return (losses * shares).sum() + (penalties * weights**2).sum() / 2, (gradient * steps).ravel()

    weights, path = np.zeros(shape := (fits, x.shape[1], len(start))), list[Solution]()
    for number, penalty in enumerate(PENALTIES * max(int(np.count_nonzero(inverse_std)), 1)):
        penalties = np.r_[np.full(len(variances), penalty), BIAS_PENALTY][:, None]
        steps = (curvature * np.r_[variances, 1][:, None] + penalties) ** -0.5
        options = {"maxiter": 200, "ftol": 1e-7, "gtol": 1e-5}
        weights = minimize(
            objective, (weights / steps).ravel(), jac=True, method="L-BFGS-B", options=options
        ).x
        weights = weights.reshape(shape) * steps
        # What a fold lacks the others have, so each fold's own bias would rank the folds backwards.
        shared = np.concatenate([weights[:, :-1], np.repeat(weights[-1:, -1:], fits, axis=0)], axis=1)
        losses = differentiate(_each(x, shared) + base)[0][folds.judge, np.arange(rows)] * (folds.judge >= 0)
        raw = unit * axes @ shared[:, :-1]
        bias = unit * shared[:, -1] - mean @ raw + start * (offsets is None)
        path.append(Solution(raw, bias, losses, penalty / curvature))
        if number - (best := int(np.argmin([one.losses.sum() for one in path]))) >= PATIENCE:
            break
    return path[best]


def add_image(
    clinical: Solution,
    columns: Features,
    features: ByView,
    targets: Float[np.ndarray, "views rows columns"],
    target: Target,
    folds: Folds,
    positive_weight: float = 1.0,
) -> Solution:
    """Fits the features to what the clinical model leaves. The weights are of the features, then the columns.

    The features first lose what the columns say of them, as far as the clinical model uses those. Unless they
    then clearly lower the held-out loss, their weights are 0 and the clinical model is unchanged.
    """
    learnt = folds.learns[-1]
    centred, spread = columns - columns[learnt].mean(axis=0, dtype=float), columns[learnt].std(axis=0)
    scaled = centred[learnt] / (spread := np.where(spread > 1e-6 * abs(columns).max(axis=0), spread, np.inf))
    gram = scaled.T @ scaled + (1 + len(scaled) * clinical.shrinkage) * np.eye(len(spread))
    explained = np.linalg.solve(gram, scaled.T @ features[0, learnt]) / spread[:, None]
    left = features - (columns @ explained).astype(np.float32)
    image = fit_exact(left, targets, target, folds, positive_weight, clinical.outputs(columns))
    if not clearly_better(image, clinical, folds):
        image = Solution(0 * image.weights, 0 * image.bias, clinical.losses)
    weights = np.concatenate([image.weights, clinical.weights - explained @ image.weights], axis=1)
    return Solution(weights, clinical.bias + image.bias, image.losses)


def clearly_better(ours: Solution, theirs: Solution, folds: Folds) -> bool:
    judged = folds.judge >= 0
    patients = np.unique(folds.patients[judged], return_inverse=True)[1]
    gains = np.bincount(patients, (theirs.losses - ours.losses)[judged])
    return bool(gains.sum() > CLEAR_GAIN * np.sqrt(len(gains)) * gains.std())


def _each(matrix: np.ndarray, by_fit: np.ndarray) -> np.ndarray:
    """Returns `matrix @ by_fit`, as one product."""
    return np.tensordot(matrix, by_fit, (1, 1)).swapaxes(0, 1)


def _differentiator(
    loss: Loss, targets: Targets, positive_weight: float
) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Returns what gives each row's loss and its gradient, for outputs shaped fits × rows × outputs."""
    count = len(targets)
    padding = (0, max(1 << (count - 1).bit_length(), 512) - count), (0, 0)  # to compile less
    with jax.enable_x64(True):
        padded = jax.device_put(np.pad(targets.astype(float), padding, constant_values=np.nan))

    def differentiate(outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        flat = np.zeros((len(padded), outputs.shape[2]))
        flat[:count] = outputs.reshape(count, -1)
        with jax.enable_x64(True):
            losses, slopes = map(np.asarray, _with_slopes(loss, flat, padded, positive_weight))
        return losses[:count].reshape(outputs.shape[:2]), slopes[:count].reshape(outputs.shape)

    return differentiate


def row_loss(loss: Loss, positive_weight: float, outputs: Array, targets: Array) -> Float[Array, ""]:
    return summed_loss(loss, outputs[None], targets[None], positive_weight)[0]


@partial(jax.jit, static_argnums=0)
def _with_slopes(loss: Loss, outputs: Array, targets: Array, positive_weight: float) -> tuple[Array, Array]:
    return jax.vmap(jax.value_and_grad(partial(row_loss, loss, positive_weight)))(outputs, targets)
