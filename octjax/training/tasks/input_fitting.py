"""Fits a model's input check, to varied copies of its training scans and to spoilt ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd
from jaxtyping import Float
from PIL import Image

from octjax.inference.input_check import SIDE, SPOILT, TEXTURES, InputCheck, batches_of_textures, thumbnail
from octjax.storage.store import Store
from octjax.training.tasks.subsets import Rows

Picture = Float[np.ndarray, "side side"]
Random = np.random.Generator

FEWEST_PATIENTS = 5
"""To learn from, or to set the limits. With under twice as many in all, good scans would be rejected."""
PATIENTS_PER_DIRECTION = 20
"""A covariance whose rank is near the number of patients shows who is among them."""
SCANS, COPIES = 160, 4
"""So many scans are drawn, and each gives so many good pictures, of which the first is unchanged."""
UNFAMILIAR_SHARE, FALSE_SHARE = 0.02, 0.01
"""Of the validation scans, those that are unfamiliar, and at most those that one head rejects."""
FAR = 1.4
"""A scan is rejected at so many times the distance within which 95% of the varied copies lie."""
PENALTY = 10
LEAST_CAUGHT = 0.8
"""A head that finds less of its kind is switched off."""
_DOWN, _ACROSS = np.mgrid[:SIDE, :SIDE].astype(np.float32) / SIDE - 0.5


def fit_input_check(
    store: Store, train: Rows, validation: Rows, rank: int | None = None
) -> InputCheck | None:
    """Returns None for too few patients. With too few for validation, some training patients set the limits.

    The result depends only on the pixels and the patients, and not on the order of the rows.
    """
    scans = store.scans[["patient_id", "pixel_hash"]].assign(row=np.arange(len(store)))
    learnt, held_out = (scans.iloc[rows].sort_values("pixel_hash") for rows in (train, validation))
    patients, others = (part["patient_id"].nunique() for part in (learnt, held_out))
    if patients < FEWEST_PATIENTS or patients + others < 2 * FEWEST_PATIENTS:
        return None
    if others < FEWEST_PATIENTS:
        aside = learnt["patient_id"].factorize()[0] % 4 == 0
        learnt, held_out = learnt[~aside], pd.concat([held_out, learnt[aside]])

    def drawn(part: pd.DataFrame) -> bytes:
        """Takes a scan of each patient before it takes a second of any."""
        rows = part["row"].iloc[part.groupby("patient_id").cumcount().argsort(kind="stable")[:SCANS]]
        return np.array([thumbnail(store.images[row]) for row in rows]).tobytes()

    allowed = min(patients, SCANS) // PATIENTS_PER_DIRECTION
    return _fit(drawn(learnt), drawn(held_out), allowed if rank is None else rank)


def as_sums(check: InputCheck | None) -> Float[np.ndarray, " sums"]:
    """Returns a site's part of the total from which `from_sums` makes the mean of checks of rank 0."""
    if check is None:
        return np.zeros(3 + 2 * TEXTURES + (TEXTURES + 1) * len(SPOILT))
    mean, std = check.mean.astype(float), check.std.astype(float)
    return np.r_[1, check.limits, mean, mean**2 + std**2, check.bias, check.weights.ravel()]


def from_sums(total: Float[np.ndarray, " sums"]) -> InputCheck | None:
    if not total[0]:
        return None
    ends = np.cumsum([2, TEXTURES, TEXTURES, len(SPOILT)])
    limits, mean, squares, bias, weights = np.split(total[1:] / total[0], ends)
    fields = mean, np.sqrt(squares - mean**2), np.zeros((TEXTURES, 0)), limits, weights.reshape(TEXTURES, -1)
    return InputCheck(*(x.astype(np.float32) for x in (*fields, bias)))


@lru_cache(maxsize=8)
def _fit(train: bytes, validation: bytes, rank: int) -> InputCheck:
    """Takes thumbnails. The models of a study or a notebook share them, and so the work."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    rng = np.random.default_rng(0)

    def with_copies(content: bytes, copies: int) -> tuple[list[Picture], np.ndarray]:
        scans = list(np.resize(np.frombuffer(content, np.float32), (SCANS, SIDE, SIDE)))
        pictures = scans + [_varied(scan, rng) for scan in scans * (copies - 1)]
        return pictures, np.concatenate([*batches_of_textures(pictures)])

    (pictures, good), (_, held_out) = with_copies(train, COPIES), with_copies(validation, 2)
    mean, std = good.mean(axis=0), np.sqrt(good.var(axis=0) + 0.01 * good.var(axis=0).mean())
    weights, bias = np.zeros((TEXTURES, len(SPOILT)), np.float32), np.full(len(SPOILT), -1, np.float32)
    scale = std * PENALTY**0.5  # scikit-learn's own name for the penalty differs between its versions.
    # A fundus photograph has no way up, and another camera's may look like the clouds.
    not_junk = ["layers"] if _are_layered(np.array(pictures[:SCANS])) else ["upside down", "turned", "clouds"]
    for number, name in enumerate(SPOILT):
        if name in not_junk:
            continue
        # A steep or swollen retina can look a little turned, so those heads get more copies, and a margin.
        count, margin = (320, 0.5) if name in ("upside down", "turned") else (160, 0)
        copies = (_SPOILERS[name](pictures[x], rng) for x in rng.permutation(len(pictures))[:count])
        spoilt = np.concatenate([*batches_of_textures(copies)])
        head = LogisticRegression(class_weight="balanced", solver="newton-cholesky")
        head.fit((np.r_[good, spoilt] - mean) / scale, np.arange(len(good) + len(spoilt)) >= len(good))
        own = head.coef_[0] / scale
        limit = mean @ own - head.intercept_[0] + margin
        if name == "blank" and np.mean(blank := held_out @ own > limit) < 0.25:
            # A clinic's own scans have some blinks, which must not loosen any limit.
            held_out = held_out[~np.tile(blank[: len(blank) // 2], 2)]
        limit = max(limit, np.quantile(held_out @ own, 1 - FALSE_SHARE))
        if np.mean(spoilt @ own > limit) >= LEAST_CAUGHT:
            weights[:, number], bias[number] = own, -limit

    _, spreads, directions = np.linalg.svd((good - mean) / std, full_matrices=False)
    rest = (spreads[rank:] ** 2).mean()
    directions = directions[:rank].T * np.sqrt(1 - rest / spreads[:rank] ** 2)
    check = InputCheck(mean, std, directions.astype(np.float32), np.zeros(2), weights, bias)
    plain, varied = np.split(check.distances(held_out), 2)
    unfamiliar = np.quantile(plain, 1 - UNFAMILIAR_SHARE)
    limits = unfamiliar, FAR * max(np.quantile(varied, 0.95), np.quantile(plain, 0.95))
    return replace(check, limits=np.maximum.accumulate(limits).astype(np.float32))


def _are_layered(scans: np.ndarray) -> bool:
    """Whether most vary more down than across. B-scans' usual ratio is over 1.6, and photographs' 1."""
    return bool(np.mean(scans.var(axis=1).mean(axis=1) > 1.3 * scans.var(axis=2).mean(axis=1)) > 0.5)


def _varied(scan: Picture, rng: Random) -> Picture:
    """Returns the scan as another device might show it: zoomed, tilted, mirrored, or with a white border."""
    down, across = np.exp(-rng.uniform([-1.1, -0.3], [0.8, 0.3])) * [1, rng.choice([-1, 1])]
    signal = (scan - scan.min()).mean(axis=1) ** 2 + 1e-9
    matrix = np.array([[across, 0], [down * rng.normal(0, 0.15), down]])
    centre = SIDE * (0.5 + rng.uniform(-1, 1, 2) * [0.05, 0.25])
    offset = np.array([SIDE / 2, np.average(np.arange(SIDE), weights=signal)]) - matrix @ centre
    affine, dark = np.c_[matrix, offset].ravel().tolist(), float(np.sort(scan, None)[scan.size // 10])
    moved = Image.fromarray(scan).transform(
        scan.shape, Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR, fillcolor=dark
    )
    varied = (moved + _noise(rng, 0.02 * rng.random())).clip(0, 1) ** np.exp(rng.uniform(-0.5, 0.4))
    varied = varied * rng.uniform(0.7, 1.3) + rng.uniform(-0.08, 0.05)
    if rng.random() < 0.25:
        tilt, down, across = rng.normal(0, [0.1, 0.08, 0.02])
        varied[(abs(_DOWN + tilt * _ACROSS + down) > 0.5) | (abs(_ACROSS - tilt * _DOWN + across) > 0.51)] = 1
    return varied.clip(0, 1)


def _blank(scan: Picture, rng: Random) -> Picture:
    """Returns a dim trace of the scan under noise or, as after a late blink, a narrow strip of it."""
    trace, level, noise = rng.random(3) ** 2
    if rng.random() < 0.3:
        kept = abs(_ACROSS - rng.uniform(-0.5, 0.5)) < rng.uniform(0.03, 0.15)
        return np.where(kept, scan, np.sort(scan, None)[scan.size // 5] + _noise(rng, 0.02 * noise)).clip(
            0, 1
        )
    return (0.1 * trace * scan + level + _noise(rng, 0.2 * noise)).clip(0, 1)


def _clouds(scan: Picture, rng: Random) -> Picture:
    """Returns noise with a photograph's spectrum, at times with lines like vessels, or within a circle."""
    frequencies = np.hypot(np.fft.fftfreq(SIDE)[:, None], np.fft.rfftfreq(SIDE)) + 0.01
    noise = (
        np.fft.rfft2(rng.normal(size=(2, SIDE, SIDE)))
        / frequencies ** rng.uniform([1, 2], 2.5)[:, None, None]
    )
    clouds, curves = (x / x.std() for x in np.fft.irfft2(noise))
    clouds -= (
        rng.integers(2)
        * rng.uniform(0.5, 3)
        * np.exp(-((curves - curves.mean()) ** 2) * rng.uniform(20, 200))
    )
    clouds = (clouds - clouds.mean()) * rng.uniform(0.03, 0.25) + rng.uniform(0.2, 0.7)
    inside = np.hypot(_DOWN * rng.uniform(0.7, 1.1), _ACROSS * rng.uniform(0.8, 1.3)) < 0.5
    return (clouds * (inside | (rng.random() < 0.4))).clip(0, 1)


def _shapes(scan: Picture, rng: Random) -> Picture:
    """Returns discs and boxes that hide each other, as things in a photograph do."""
    picture, contrast = np.full(scan.shape, rng.random(), np.float32), rng.uniform(0.3, 1)
    for size in np.sort(rng.uniform(0.15, 0.6, rng.integers(3, 40)) ** 2)[::-1]:
        down, across = ((x - rng.uniform(-0.5, 0.5)) * rng.uniform(0.5, 1.5) for x in (_DOWN, _ACROSS))
        distance = down**2 + across**2 if rng.random() < 0.6 else np.maximum(down**2, across**2)
        picture += (rng.random() - picture) * contrast * (0.5 + (size - distance**0.5) * SIDE / 2).clip(0, 1)
    return (picture + _noise(rng, 0.02 * rng.random())).clip(0, 1)


def _layers(scan: Picture, rng: Random) -> Picture:
    """Returns a bent band of bright layers on a dark ground, much as a B-scan has."""
    depths = (_DOWN + np.polyval(rng.normal(0, [1, 0.2, 0.1]), _ACROSS)) / rng.uniform(0.08, 0.3)
    layers = np.interp(depths, np.linspace(-1, 1, 10), np.r_[0, rng.uniform(0.1, 0.7, 8), 0])
    return _varied((layers + 0.1 + _noise(rng, 0.03)).clip(0, 1).astype(np.float32), rng)


def _noise(rng: Random, std: float) -> Picture:
    return std * rng.standard_normal((SIDE, SIDE), np.float32)


_SPOILERS: dict[str, Callable[[Picture, Random], Picture]] = {
    "blank": _blank,
    "upside down": lambda scan, rng: scan[::-1],
    "turned": lambda scan, rng: np.rot90(scan, rng.choice([1, 3])),
    "negative": lambda scan, rng: 1 - scan,
    "clouds": _clouds,
    "shapes": _shapes,
    "layers": _layers,
}
