"""Features from a file made elsewhere, and the targets that go with the features of views."""

import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from octjax.augment import Views
from octjax.errors import InputError, some
from octjax.storage.store import Store
from octjax.targets.base import Target
from octjax.training.tasks.predictor import Features


def targets_in_views(target: Target, annotations: np.ndarray, views: Views, seed: int) -> np.ndarray:
    """Returns each scan's targets in the view that `Encoder.embed_views` makes of it with this seed."""

    def move(row: jax.Array, annotation: jax.Array) -> jax.Array:
        draw = views.draw(jax.random.fold_in(jax.random.key(seed), row), views.size)
        return target.in_view(draw, annotation, views.size[0])

    return np.asarray(jax.jit(jax.vmap(move))(np.arange(len(annotations)), annotations))


def read_features(path: Path, store: Store) -> Features:
    """Reads an archive with `features` and each row's `path`, in any order, as `octjax embed` writes."""
    try:
        with np.load(path) as archive:
            features, paths = archive["features"].astype(np.float32), pd.Index(archive["path"].astype(str))
        if features.ndim != 2 or len(features) != len(paths) or not features.size:
            raise ValueError(f"it has {len(paths):,} paths and features shaped {features.shape}")
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"Cannot read features from {path} ({error}). Write it with "
            "numpy.savez(FILE, features=scans × features, path=an array of text)."
        ) from error
    wanted = pd.Index(store.scans["path"])
    if paths.equals(wanted):
        return features
    if paths.has_duplicates or wanted.has_duplicates:
        raise InputError(f"Some scans share a path, so {path} must list exactly the store's scans, in order.")
    if missing := list(wanted.difference(paths)):
        raise InputError(
            f"{path} has no features for {some(missing)}. Give a row for every scan of {store.path}."
        )
    return features[paths.get_indexer(wanted)]
