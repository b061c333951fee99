"""The features of a store's scans, embedded once and then kept on disk."""

import hashlib
import io
import os
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import jax
import numpy as np

from octjax.augment import Views
from octjax.common.files import whole_file
from octjax.errors import warn
from octjax.inference.encoder import Encoder
from octjax.inference.reference import Features
from octjax.storage.checked_rows import CheckedRows
from octjax.storage.feature_files import cache_key, default_folder, withdrawn_since
from octjax.storage.store import Store


class FeatureCache:
    """Files are named by a digest of the encoder, the backend and the pixels, and so never go stale.

    Each name starts with the store's key, by which a withdrawal finds the file.
    """

    def __init__(self, store: Store, folder: str | None) -> None:
        self.store, self.folder = store, Path(folder) if folder else default_folder()
        self._writable = True

    def plain(self, encoder: Encoder, later: Sequence[Encoder] = ()) -> Features:
        """Those of the encoders needed `later` that share its first layers are embedded in the same pass."""

        def embed() -> Features:
            shape, paths = self.store.images.shape[1:3], {self._path(one): one for one in later}
            paths.pop(self._path(encoder), None)
            missing = (one for path, one in paths.items() if self._writable and not os.access(path, os.R_OK))
            others = [one for one in missing if encoder.shares_layers(one, shape)]
            if not others:
                return encoder.embed(self.store.images)
            features, *theirs = encoder.embed_with(others, self.store.images, quiet=False)
            for other, found in zip(others, theirs, strict=True):
                self.keep(other, found)
            return features

        return self._fetch(encoder, "", embed)

    def augmented(self, encoder: Encoder, views: Views, seed: int) -> Features:
        return self._fetch(
            encoder, f"{views} {seed}", lambda: encoder.embed_views(self.store.images, views, seed)
        )

    @cached_property
    def _key(self) -> str:
        return cache_key(self.store)

    @cached_property
    def _pixels(self) -> str:
        """A store's own pixels are checked when they are read, so their checksums can stand for them."""
        images = self.store.images
        known = isinstance(images, CheckedRows) and images.digest
        return f"{images.shape} {known or hashlib.sha256(images.data).hexdigest()}"

    def _path(self, encoder: Encoder, recipe: str = "") -> Path:
        # The fingerprint holds the precision. How features are rounded depends on the rest too.
        arithmetic = jax.default_backend(), jax.config.values["jax_default_matmul_precision"]
        key = f"{encoder.fingerprint} {arithmetic} {sorted(encoder.network.variants)} {self._pixels} {recipe}"
        return self.folder / f"{self._key}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"

    def _fetch(self, encoder: Encoder, recipe: str, embed: Callable[[], Features]) -> Features:
        try:
            # A zip file has a CRC, so damaged features are embedded again.
            with zipfile.ZipFile(self._path(encoder, recipe)) as saved:
                return np.load(io.BytesIO(saved.read("features.npy")))
        except (OSError, ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error):
            features = embed()
        self.keep(encoder, features, recipe)
        return features

    def keep(self, encoder: Encoder, features: Features, recipe: str = "") -> None:
        """Stores the features of all scans, if the folder can be written."""
        if not self._writable:
            return
        path = self._path(encoder, recipe)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with whole_file(path) as file:
                np.savez(file, features=features)
        except OSError as error:
            self._writable = False
            warn(
                f"Features are not cached, as {self.folder} cannot be written ({error.strerror or error}). "
                "The results are the same. To save time on the next run, give a folder as --config.cache.",
                "no-cache",
            )
            return
        # Checked after writing, as a withdrawal clears the cache after it has changed the store.
        if withdrawn_since(self.store):
            self._writable = False
            with suppress(OSError):
                path.unlink()
