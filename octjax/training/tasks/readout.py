"""Gives an encoder a readout, fitted to the pairs and views of the scans that it trained on."""

import logging
import math
from collections.abc import Callable, Sequence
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
from octjax.training.tasks.whitening import PairedStatistics, fit_whitening

logger = logging.getLogger(__name__)


def with_fitted_readout(
    encoder: Encoder, spec: PretrainingSpec, store: Store, sites: Sequence[Rows], start: Encoder | None = None
) -> Encoder:
    """`sites` has each site's training rows. Each gives its share of `spec.readout.scans`.

    If that is most of the store, all scans are embedded, and their features are cached for `evaluate`. So are
    those of the `start`, whose frozen layers are computed anyway.
    """
    sizes, whole = list(map(len, sites)), list[np.ndarray]()
    most = 2 * min(sum(sizes), spec.readout.scans) >= len(store) and jax.process_count() == 1
    cache = FeatureCache(store, spec.cache)

    def embed(encoder: Encoder, counts: Sequence[int]) -> list[PairedStatistics]:
        if most:
            exact, others = encoder.in_float32(), _comparable(start, encoder, spec, store)
            statistics, *features = exact.embed_with(others, store.images, quiet=False, statistics=True)
            whole.append(statistics)
            for other, found in zip(others, features, strict=True):
                cache.keep(other, found)
        return [
            paired_statistics(encoder, spec, store, rows, count, *whole)
            for rows, count in zip(sites, counts, strict=True)
        ]

    encoder = fit_readout(encoder, spec, store, sizes, embed)
    if whole and (readout := encoder.readout):
        cache.keep(encoder.in_float32(), (whole[0] - readout["mean"]) @ readout["matrix"])
    return encoder


def _comparable(
    start: Encoder | None, encoder: Encoder, spec: PretrainingSpec, store: Store
) -> list[Encoder]:
    """Returns the start as `evaluate` will embed it, if it shares layers with the encoder."""
    if start is None:
        return []
    if spec.readout.largest_size and start.shape_multiple:
        start = start.at_size(encoder.preprocessing.size)
    start = start.in_float32()
    return [start] if encoder.in_float32().shares_layers(start, store.images.shape[1:3]) else []


def fit_readout(
    encoder: Encoder,
    spec: PretrainingSpec,
    store: Store,
    sizes: Sequence[int],
    embed: Callable[[Encoder, Sequence[int]], Sequence[PairedStatistics]],
) -> Encoder:
    """`embed` returns each site's statistics, given how many of its `sizes` scans it is to take."""
    total, fewest = sum(sizes), FEWEST_READOUT_SCANS
    if total < fewest:
        warn(
            f"A readout needs {fewest} training scans, and there are {total}. The encoder keeps its pooling."
        )
        return encoder
    share = min(spec.readout.scans / total, 1)
    counts = [max(round(share * size), 1) for size in sizes]
    logger.info(f"Fitting the readout to {sum(counts):,} of {total:,} scans, their partners and their views.")
    paired = embed(encoder := at_stored_size(encoder, spec, store), counts)
    if not (all(site.finite for site in paired) and any(site.varies for site in paired)):
        raise TrainingError(
            "No readout can be fitted, as the features are not finite, or are the same for every scan. "
            "Look at the scans with `octjax inspect`, or start again with a lower learning rate."
        )
    return encoder.with_readout(fit_whitening(paired, spec.readout, spec.seed))


def at_stored_size(encoder: Encoder, spec: PretrainingSpec, store: Store) -> Encoder:
    """The maximum and the spread depend on the number of cells, so every later scan gets this size."""
    height, width = encoder.preprocessing_for(store.images.shape[1:3]).size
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
    count: int,
    whole: np.ndarray | None = None,
) -> PairedStatistics:
    """`whole` has the statistics of all the store's scans, if they are known."""
    rng = np.random.default_rng(spec.seed)
    anchors = np.sort(rng.choice(len(rows), count, replace=False))
    partners = PartnerIndex(store.scans.iloc[rows].reset_index(drop=True), spec.pairs).draw(anchors, rng)
    needed, places = np.unique(np.stack([anchors, partners]), return_inverse=True)
    embed = partial(encoder.embed_rows, store.images, quiet=False, statistics=True)
    plain = embed(rows[needed]) if whole is None else whole[rows[needed]]
    scans, of_partners = plain[places.reshape(2, count)]
    # Fewer views count for as much in the scatter as one of each scan would.
    chosen = np.sort(rng.choice(count, math.ceil(spec.readout.viewed * count), replace=False))
    views = replace(encoder.fit_views(spec.views), bin_to=None)
    viewed = embed(rows[anchors[chosen]], views=views, seed=spec.seed)
    of_views = (viewed - scans[chosen]) * math.sqrt(count / len(chosen))
    return PairedStatistics(scans, np.concatenate([of_views, (of_partners - scans)[partners != anchors]]))
