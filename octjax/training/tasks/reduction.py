"""Fits a private model's input check, and a reduction of its features, to public scans. That costs no ε."""

import numpy as np
import pandas as pd

from octjax.errors import InputError
from octjax.inference.encoder import Encoder
from octjax.inference.feature_cache import FeatureCache
from octjax.storage.learnt_from import identities
from octjax.storage.store import Store, open_store
from octjax.training.tasks.input_fitting import as_sums, fit_input_check

MOST_SCANS = 5_000


def fit_to_public_scans(
    encoder: Encoder, place: str, components: int | None
) -> tuple[dict[str, np.ndarray], pd.DataFrame]:
    """Returns an input `check` as sums, with any reduction to so many `components`, and the scans used."""
    try:
        store = open_store(place)
    except InputError as error:
        raise InputError(f"config.privacy.public_data: {error}", error.code) from None
    rows = np.linspace(0, len(store) - 1, min(len(store), MOST_SCANS)).round().astype(int)
    fitted = _reduction(encoder, store, rows, components) if components else {}
    return fitted | {"check": as_sums(fit_input_check(store, rows, rows[:0], rank=0))}, identities(
        store, rows
    )


def _reduction(encoder: Encoder, store: Store, rows: np.ndarray, components: int) -> dict[str, np.ndarray]:
    """Returns a `mean` and a `matrix`, which give features a mean squared norm of 1.

    The principal components are whitened halfway: a few steps then reach the weak ones too, and the noise
    does not swamp the strong ones.
    """
    if len(rows) == len(store):
        features = FeatureCache(store, None).plain(encoder).astype(float)
    else:
        features = encoder.embed_rows(store.images, rows, quiet=False).astype(float)
    mean = features.mean(axis=0)
    _, spreads, directions = np.linalg.svd(np.nan_to_num(features - mean), full_matrices=False)
    if len(rows) <= min(components, len(mean)) or not spreads[0] > 0:
        raise InputError(
            f"The features of the {len(rows):,} scans in config.privacy.public_data do not span "
            f"{components} directions. Give more scans, or lower config.privacy.components.",
            "few-scans",
        )
    kept = min(components, int(np.count_nonzero(spreads > 1e-5 * spreads[0])))
    spreads, directions = spreads[:kept] / np.sqrt(len(rows)), directions[:kept].T
    # A direction's sign is arbitrary, and a run that resumes elsewhere must find the same.
    directions *= np.sign(directions[abs(directions).argmax(axis=0), np.arange(kept)])
    matrix = directions / np.sqrt(spreads * spreads.sum())
    return {"mean": mean.astype(np.float32), "matrix": matrix.astype(np.float32)}
