"""Gives an encoder a readout, fitted to the pairs and views of the scans that it trained on."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from octjax.data.partners import PartnerIndex
from octjax.errors import TrainingError, warn
from octjax.inference.encoder import Encoder
from octjax.inference.feature_cache import FeatureCache
from octjax.storage.store import Store
from octjax.training.config.specs import FEWEST_READOUT_SCANS, PretrainingSpec
from octjax.training.tasks.subsets import Rows
from octjax.training.tasks.whitening import Embedded, PairedStatistics, fit_whitening

logger = logging.getLogger(__name__)

SCANS_IN_MEMORY = 1_024


def with_fitted_readout(
    encoder: Encoder, spec: PretrainingSpec, store: Store, rows: Rows, start: Encoder | None = None
) -> Encoder:
    """Fits the readout to `spec.readout.scans` of these training rows.

    If that is most of the store, all scans are embedded, and their features are cached for `evaluate`. So are
    those of the `start`, whose frozen layers are computed anyway.
    """
    most = 2 * min(len(rows), spec.readout.scans) >= len(store) and jax.process_count() == 1
    cache, whole = FeatureCache(store, spec.cache), list[np.ndarray]()

    def embed(encoder: Encoder, share: float) -> Embedded:
        if most:
            exact, others = encoder.in_float32(), _comparable(start, encoder, spec, store)
            statistics, *features = exact.embed_with(others, store.images, quiet=False, statistics=True)
            whole.append(statistics)
            for other, found in zip(others, features, strict=True):
                cache.keep(other, found)
        paired = paired_statistics(encoder, spec, store, rows, share, *whole)
        return paired.moments(), paired.scatter

    encoder = fit_readout(encoder, spec, store.images.shape[1:3], len(rows), embed)
    if whole and (readout := encoder.readout):
        cache.keep(encoder.in_float32(), (whole[0] - readout["mean"]) @ readout["matrix"])
    return encoder


def _comparable(
    start: Encoder | None, encoder: Encoder, spec: PretrainingSpec, store: Store
) -> list[Encoder]:
    """Returns the start as `evaluate` will embed it, if it shares layers with the encoder."""
    if start is None:
        return []
    start = start.beside(encoder, limited=bool(spec.readout.largest_size)).in_float32()
    return [start] if encoder.in_float32().shares_layers(start, store.images.shape[1:3]) else []


def fit_readout(
    encoder: Encoder,
    spec: PretrainingSpec,
    size: tuple[int, ...],
    scans: int,
    embed: Callable[[Encoder, float], Embedded],
) -> Encoder:
    """`embed` takes a share of the training `scans`, which are stored at this `size`."""
    if scans < (fewest := FEWEST_READOUT_SCANS):
        warn(
            f"A readout needs {fewest} training scans, and there are {scans}. The encoder keeps its pooling.",
            "no-readout",
        )
        return encoder
    count = min(spec.readout.scans, scans)
    logger.info(f"Fitting the readout to {count:,} of {scans:,} scans, their partners and their views.")
    moments, scatter = embed(encoder := at_stored_size(encoder, spec, size), count / scans)
    if not moments.any():
        warn(
            "No site has enough patients to send the sums for a readout. The encoder keeps its pooling.",
            "few-patients",
        )
        return encoder
    if not (np.isfinite(moments).all() and moments[-1].any()):
        raise TrainingError(
            "No readout can be fitted, as the features are not finite, or are the same for every scan. "
            "Look at the scans with `octjax inspect`, or start again with a lower learning rate.",
            "not-finite",
        )
    return encoder.with_readout(fit_whitening(moments, scatter, spec.readout, spec.seed))


def at_stored_size(encoder: Encoder, spec: PretrainingSpec, size: tuple[int, ...]) -> Encoder:
    """The maximum and the spread depend on the number of cells, so every later scan gets this size."""
    height, width = encoder.preprocessing_for(size).size
    if (largest := spec.readout.largest_size) and (patch := encoder.shape_multiple):
        height, width = (
            min(x, max(most // patch, 1) * patch) for x, most in zip((height, width), largest, strict=True)
        )
    return encoder.at_size((height, width))


def paired_statistics(
    encoder: Encoder,
    spec: PretrainingSpec,
    store: Store,
    rows: Rows,
    share: float,
    whole: np.ndarray | None = None,
    device: jax.Device | None = None,
) -> PairedStatistics:
    """`whole` has the statistics of all the store's scans, if they are known. A site names its `device`."""
    rng, count = np.random.default_rng(spec.seed), max(round(share * len(rows)), 1)
    anchors = np.sort(rng.choice(len(rows), count, replace=False))
    partners = PartnerIndex(store.scans.iloc[rows].reset_index(drop=True), spec.pairs).draw(anchors, rng)
    needed, places = np.unique(np.stack([anchors, partners]), return_inverse=True)
    embed = partial(encoder.embed_rows, device=device, quiet=bool(device), statistics=True)
    plain = embed(store.images, rows[needed]) if whole is None else whole[rows[needed]]
    scans, of_partners = plain[places.reshape(2, count)]
    # Fewer views count for as much in the scatter as one of each scan would.
    chosen = np.sort(rng.choice(count, math.ceil(spec.readout.viewed * count), replace=False))
    views = replace(encoder.fit_views(spec.views), bin_to=None)
    if (
        device
    ):  # A view depends on its scan's place in the array, and a site's must not on other sites' scans.
        parts = np.array_split(rows[anchors[chosen]], math.ceil(len(chosen) / SCANS_IN_MEMORY))
        viewed = np.concatenate(
            [embed(store.images[x], views=views, seed=spec.seed + n) for n, x in enumerate(parts)]
        )
    else:
        viewed = embed(store.images, rows[anchors[chosen]], views=views, seed=spec.seed)
    of_views = (viewed - scans[chosen]) * math.sqrt(count / len(chosen))
    differences = np.concatenate([of_views, (of_partners - scans)[partners != anchors]])
    return PairedStatistics(scans, differences, store.scans["patient_id"].iloc[rows[anchors]].nunique())
