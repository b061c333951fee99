"""Gives an encoder a readout, fitted to the pairs and views of the scans that it trained on."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from octjax.config.specs import PretrainingSpec
from octjax.data.partners import PartnerIndex
from octjax.data.store import Store
from octjax.encoders.encoder import Encoder
from octjax.errors import TrainingError, warn
from octjax.tasks.subsets import Rows
from octjax.tasks.whitening import PairedStatistics, fit_whitening

logger = logging.getLogger(__name__)


def with_fitted_readout(
    encoder: Encoder, spec: PretrainingSpec, store: Store, sites: Sequence[Rows]
) -> Encoder:
    """`sites` has each site's training rows. Each gives its share of `spec.readout.scans`."""

    def embed(encoder: Encoder, counts: Sequence[int]) -> list[PairedStatistics]:
        return [paired_statistics(encoder, spec, store, *site) for site in zip(sites, counts, strict=True)]

    return fit_readout(encoder, spec, store, list(map(len, sites)), embed)


def fit_readout(
    encoder: Encoder,
    spec: PretrainingSpec,
    store: Store,
    sizes: Sequence[int],
    embed: Callable[[Encoder, Sequence[int]], Sequence[PairedStatistics]],
) -> Encoder:
    """`embed` returns each site's statistics, given how many of its `sizes` scans it is to take."""
    total, fewest = sum(sizes), spec.readout.FEWEST_SCANS
    if total < fewest:
        warn(
            f"A readout needs {fewest} training scans, and there are {total}. The encoder keeps its pooling."
        )
        return encoder
    share = min(spec.readout.scans / total, 1)
    counts = [max(round(share * size), 1) for size in sizes]
    logger.info(
        f"Fitting the readout to {sum(counts):,} of {total:,} scans, their partners and a view of each."
    )
    paired = embed(encoder := at_stored_size(encoder, store), counts)
    if not (all(site.finite for site in paired) and any(site.varies for site in paired)):
        raise TrainingError(
            "No readout can be fitted, as the features are not finite, or are the same for every scan. "
            "Look at the scans with `octjax inspect`, or start again with a lower learning rate."
        )
    return encoder.with_readout(fit_whitening(paired, spec.readout, spec.seed))


def at_stored_size(encoder: Encoder, store: Store) -> Encoder:
    """The maximum and the spread depend on the number of cells, so every later scan gets this size."""
    return replace(
        encoder, preprocessing=encoder.preprocessing_for(store.images.shape[1:3]), shape_multiple=None
    )


def paired_statistics(
    encoder: Encoder, spec: PretrainingSpec, store: Store, rows: Rows, count: int
) -> PairedStatistics:
    rng = np.random.default_rng(spec.seed)
    anchors = np.sort(rng.choice(len(rows), count, replace=False))
    partners = PartnerIndex(store.scans.iloc[rows].reset_index(drop=True), spec.pairs).draw(anchors, rng)
    needed, places = np.unique(np.stack([anchors, partners]), return_inverse=True)
    plain = encoder.embed_rows(store.images, rows[needed], quiet=False, statistics=True)
    scans, of_partners = plain[places.reshape(2, count)]
    views = replace(encoder.fit_views(spec.views), bin_to=None)
    viewed = encoder.embed_rows(
        store.images, rows[anchors], views=views, seed=spec.seed, quiet=False, statistics=True
    )
    return PairedStatistics(
        scans, np.concatenate([viewed - scans, (of_partners - scans)[partners != anchors]])
    )
