"""Names the files of the feature cache by their store, so that a withdrawal can find and delete them."""

import hashlib
import json
import re
from pathlib import Path

from octjax.common.files import cache_folder
from octjax.errors import InputError, warn
from octjax.storage.store import Store, read_record

_UNINDEXED = re.compile(r"\.?[0-9a-f]{32}\.npy(\..*partial)?")


def default_folder() -> Path:
    return cache_folder("features")


def cache_key(store: Store) -> str:
    """Returns how the names of a store's files start. It comes from the pixels, so a store may be moved."""
    return hashlib.sha256(json.dumps(store.scans["pixel_hash"].tolist()).encode()).hexdigest()[:12]


def cache_keys(store: Store) -> tuple[str, ...]:
    """Returns the key of a store, after those that it had before it changed."""
    return tuple(dict.fromkeys([*store.recorded.cached_as, cache_key(store)]))


def withdrawn_since(store: Store) -> bool:
    """Whether a patient has withdrawn from a store since it was opened."""
    try:
        return read_record(store.path).withdrawn != store.recorded.withdrawn
    except (OSError, InputError):
        return False


def purge(keys: tuple[str, ...]) -> int:
    """Deletes the default folder's files of these keys, even half-written ones, and returns their number."""
    deleted = 0
    for file in _files():
        if file.name.removeprefix(".").partition("-")[0] in keys:
            try:
                file.unlink(missing_ok=True)
                deleted += 1
            except OSError as error:
                warn(
                    f"{file} holds withdrawn patients' features, but cannot be deleted: {error.strerror}.",
                    "withdrawal-traces",
                )
    return deleted


def advice(keys: tuple[str, ...]) -> str:
    """Says which cached features `purge` cannot find."""
    custom = (
        "If you pretrained or evaluated with --config.cache or as another user, empty that cache, or delete "
        f"its files whose names start with {' or '.join(keys)}."
    )
    if not (count := sum(bool(_UNINDEXED.fullmatch(file.name)) for file in _files())):
        return custom
    return (
        f"An earlier octjax left {count:,} files in {default_folder()} that do not name their store. "
        f"Delete those with no hyphen in their name, or the whole folder: it is only a cache. {custom}"
    )


def _files() -> list[Path]:
    try:
        return list(default_folder().iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        warn(
            f"{default_folder()} cannot be searched for cached features: {error.strerror}.",
            "withdrawal-traces",
        )
        return []
