"""Finds and downloads weights on the Hugging Face Hub, or finds them in its cache when offline."""

from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from octjax.errors import InputError
from octjax.networks.pretrained.checkpoint import (
    CONFIG,
    PREPROCESSOR_CONFIG,
    USUAL_FILES,
    read_json,
    shards,
    weights_among,
)


def download(address: str) -> Path:
    """`OWNER/NAME` or `OWNER/NAME/FILE`, as a file in the Hub's cache, with shards and configs beside it."""
    parts = address.split("/", 2)
    repository = "/".join(parts[:2])
    try:
        name = parts[2] if len(parts) == 3 else _only_weights_file(repository)
        path = Path(huggingface_hub.hf_hub_download(repository, name))
        folder = name.removesuffix(path.name)
        for shard in shards(path):
            if shard != path:
                huggingface_hub.hf_hub_download(repository, folder + shard.name)
        if path.name in USUAL_FILES:
            with suppress(errors.EntryNotFoundError):  # loading then says what it has to assume
                if "model_type" in read_json(
                    Path(huggingface_hub.hf_hub_download(repository, folder + CONFIG))
                ):
                    huggingface_hub.hf_hub_download(repository, folder + PREPROCESSOR_CONFIG)
        return path
    except errors.GatedRepoError as error:
        raise InputError(
            f"hf:{repository} is gated. Sign in at {huggingface_hub.constants.ENDPOINT}/{repository}, accept "
            "its terms and ask for access. Once that is granted, run `hf auth login` or set HF_TOKEN.",
            "gated",
        ) from error
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"hf:{address} could not be downloaded. Check the name (hf:OWNER/NAME or hf:OWNER/NAME/FILE) and "
            f"the connection, or give a local copy. The Hub's client says: {error}",
            "download",
        ) from error


def _only_weights_file(repository: str) -> str:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, USUAL_FILES[0])).name
    except errors.LocalEntryNotFoundError:  # the Hub cannot be reached
        if not weights_among(files := _cached_files(repository)):
            raise
    except errors.EntryNotFoundError:
        files = huggingface_hub.list_repo_files(repository)
    if len(names := weights_among(files)) != 1:
        raise InputError(
            f"hf:{repository} has {len(names)} weights files among {', '.join(files[:20])}. "
            f"Name one as hf:{repository}/FILE.",
            "which-weights",
        )
    return names[0]


def _cached_files(repository: str) -> list[str]:
    with suppress(errors.CacheNotFound):
        for cached in huggingface_hub.scan_cache_dir().repos:
            if cached.cache_id == f"model/{repository}" and (main := cached.refs.get("main")):
                return [file.file_path.relative_to(main.snapshot_path).as_posix() for file in main.files]
    return []
