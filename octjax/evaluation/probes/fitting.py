"""Fits linear probes on frozen features, as many at once as fit in memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float, Int

from octjax.common.progress import Advance
from octjax.evaluation.probes.probe_training import Bags, Problem, train_probes
from octjax.inference.labels import Probe
from octjax.runtime import cpu
from octjax.runtime.devices import DataMesh
from octjax.training.config.evaluation_spec import Settings

MOST_NUMBERS = 2**27
"""In the largest array of one compiled batch: half a gigabyte."""
MOST_UNITS = 64
"""In a batch of attention, as each has many slices."""
RIDGE_PENALTIES = np.logspace(-5, 3, 9)
"""Relative to the features' mean variance."""
IMPUTATION_ROUNDS = 20


def fit_probes(
    features: Float[np.ndarray, "views scans features"],
    problems: Sequence[Problem],
    settings: Settings,
    reference_rows: Int[np.ndarray, " rows"],
    advance: Advance = lambda amount=1, note=None: None,
    bags: Bags | None = None,
) -> list[Probe]:
    """Returns a probe for each problem. View 0 is the plain scan, and any others are augmented for training.

    Features are standardised by their spread over `reference_rows`, which need no labels. With `bags`,
    each probe is `Attending`.
    """
    mean, inverse_std = np.zeros(features.shape[2]), np.ones(features.shape[2])
    if settings.standardise:
        mean, std = _moments(features[0], reference_rows)
        # A feature that varies only by rounding is left out rather than magnified.
        inverse_std = 1 / np.where(std > 1e-6 * abs(mean), std, np.inf)
        features = features - mean.astype(np.float32)
        features *= inverse_std.astype(np.float32)

    probes: dict[int, Probe] = {}
    alike = defaultdict(list)  # problems that share a compiled batch, whatever their tasks and seeds
    for number, problem in enumerate(problems):
        if problem.target.continuous and settings.ridge and not bags:
            probes[number] = ridge(features, problem)
            advance()
        else:
            alike[problem.target.loss, problem.target.continuous, problem.targets.shape].append(number)

    mesh = DataMesh(_devices(sum(map(len, alike.values())), features.nbytes))
    on_device = jax.device_put(features, mesh.whole)  # jnp.asarray would make two copies
    del features  # a large copy, if they were standardised
    for (*_, shape), numbers in alike.items():
        batch_size = min(settings.batch_size, _padded(max(len(problems[number].train) for number in numbers)))
        validated = len(np.unique(np.concatenate([problems[number].validation for number in numbers])))
        width, slices = shape[2] * len(settings.penalties), bags.rows.shape[1] if bags else 1
        batch_size = min(batch_size, MOST_UNITS) if bags else batch_size
        each = max(batch_size * slices * len(mean), max(validated * slices, len(mean)) * width)
        at_once = max(MOST_NUMBERS // each, 1)
        for start in range(0, len(numbers), at_once):
            batch = numbers[start : start + at_once]
            chosen = [problems[number] for number in batch]
            fitted = train_probes(on_device, chosen, settings, batch_size, mesh, bags)
            probes |= dict(zip(batch, fitted, strict=True))
            advance(len(batch))

    def on_raw_features(probe: Probe) -> Probe:
        weights = probe.weights * inverse_std[:, None]
        return replace(probe, weights=weights, bias=probe.bias - mean @ weights)

    return [on_raw_features(probes[number]) for number in range(len(problems))]


def ridge(features: Float[np.ndarray, "views scans features"], problem: Problem) -> Probe:
    """Solves least squares exactly, with the L2 penalty that gives the least absolute error on validation.

    One eigendecomposition serves every output and every penalty.
    """
    views = features[1:] if len(features) > 1 else features[:1]
    x = views[:, problem.train].reshape(-1, features.shape[2]).astype(float)
    y = problem.targets[-len(views) :, problem.train]
    y = np.broadcast_to(y, (len(views), *y.shape[1:])).reshape(len(x), -1)
    centre = x.mean(axis=0)
    x -= centre
    variances, axes = principal_axes(x)
    # From here single precision is enough, and layer surfaces have thousands of outputs.
    scores = (x @ axes).astype(np.float32)
    held_out = ((features[0, problem.validation] - centre) @ axes).astype(np.float32)
    shrinkages = 1 / (len(x) * (variances + RIDGE_PENALTIES[:, None] * variances.sum() / x.shape[1]))

    unknown = np.isnan(y)
    counts = (~unknown).sum(axis=0)
    column_means = np.where(counts > 0, np.nansum(y, axis=0) / np.maximum(counts, 1), np.nanmean(y))
    y = np.where(unknown, column_means, y).astype(np.float32)
    wanted = problem.targets[0, problem.validation]
    known = ~np.isnan(wanted)

    def error(coefficients: np.ndarray, mean: np.ndarray) -> float:
        return abs(held_out @ coefficients + mean - wanted).sum(where=known)

    # Unknown targets take the fit's own values, which converges to the fit on the known ones alone.
    for _ in range(IMPUTATION_ROUNDS):
        mean = y.mean(axis=0)
        covariance = scores.T @ (y - mean)
        candidates = [shrinkage[:, None] * covariance for shrinkage in shrinkages.astype(np.float32)]
        best = candidates[np.argmin([error(candidate, mean) for candidate in candidates])]
        if not unknown.any():
            break
        y = np.where(unknown, scores @ best + mean, y)
    weights = axes @ best
    return Probe(weights, mean - centre @ weights)


def principal_axes(x: Float[np.ndarray, "rows features"]) -> tuple[np.ndarray, np.ndarray]:
    """The variances and unit directions of centred rows, from the smaller of their two Gram matrices."""
    wide = len(x) < x.shape[1]
    squares, vectors = np.linalg.eigh(x @ x.T if wide else x.T @ x)
    kept = squares > 1e-10 * squares[-1]
    squares, vectors = squares[kept], vectors[:, kept]
    return squares / len(x), x.T @ vectors / np.sqrt(squares) if wide else vectors


def _devices(probes: int, feature_bytes: int) -> list[jax.Device]:
    """Returns one accelerator, or as many CPU devices as have a probe and room for a copy of the features."""
    most = (
        min(probes, cpu.memory_bytes() // max(8 * feature_bytes, 1)) if jax.default_backend() == "cpu" else 1
    )
    return jax.local_devices()[: max(most, 1)]


def _moments(
    features: Float[np.ndarray, "scans features"], rows: np.ndarray
) -> Float[np.ndarray, "2 features"]:
    """Returns each feature's mean and standard deviation, a few at a time, as float64 needs much memory."""
    blocks = (block[rows] for block in np.array_split(features, max(features.shape[1] // 64, 1), axis=1))
    return np.hstack([[block.mean(axis=0, dtype=float), block.std(axis=0, dtype=float)] for block in blocks])


def _padded(scans: int) -> int:
    """Few distinct batch sizes mean few compilations."""
    size = 128
    while size < scans:
        size *= 4
    return size
