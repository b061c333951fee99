"""`octjax embed`: the features of every scan in a store, as an `.npz` file."""

import os
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from octjax.common.files import local_path, whole_file
from octjax.common.hosts import by_leader
from octjax.errors import InputError
from octjax.inference.encoder import Encoder
from octjax.inference.load import load_encoder
from octjax.runtime.compilations import keep_compilations
from octjax.storage.outputs import check_output
from octjax.storage.store import Store, open_store


def embed(
    encoder: Encoder | str | os.PathLike[str],
    store: Store | str | os.PathLike[str],
    out: Path,
    *,
    precision: str = "float32",
    variants: Sequence[str] | None = None,
) -> np.ndarray:
    """Writes the features of a store's scans.

    The NumPy archive has `features` and `path`, row for row with the store.

    Args:
        encoder (--encoder ENCODER): A run, a weights file, `hf:REPO` or `random:ARCHITECTURE`.
        out (--out FILE.npz): The file to write. Only earlier features are overwritten.
        variants (--variants [NAME...]): Other ways to compute the same features. Naming none is the plain
            way. By default, they are those that were timed to be faster.

    Returns:
        The features.
    """
    out = local_path(out)
    if out.suffix != ".npz":
        raise InputError(
            f"The features go in a NumPy archive, so --out must end in .npz, unlike {out}.", "out-suffix"
        )
    store = open_store(store)
    keep_compilations()
    encoder = load_encoder(encoder, precision=precision, variants=variants)
    by_leader(lambda: _check_out(out))
    features = encoder.embed(store.images)

    def write() -> None:
        with whole_file(out) as file:
            np.savez(file, features=features, path=store.scans["path"].to_numpy(dtype=str))

    by_leader(write)
    return features


def run_embed(out: Path, **arguments: Any) -> None:
    scans, features = embed(out=out, **arguments).shape
    print(f"{out}: {scans:,} scans × {features:,} features")


def _check_out(out: Path) -> None:
    """Before the work, which may take hours."""
    check_output(out, [], overwrite=True)
    if out.exists() and not _holds_features(out):
        raise InputError(
            f"{out} exists and was not written by `octjax embed`. Choose another --out.", "out-taken"
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out.parent).close()


def _holds_features(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return sorted(archive.namelist()) == ["features.npy", "path.npy"]
