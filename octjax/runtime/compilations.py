"""Keeps compiled programs between commands."""

import os
import tempfile

import jax
from jax.experimental.compilation_cache import compilation_cache

from octjax.common.files import cache_folder
from octjax.errors import warn


def keep_compilations() -> None:
    """Turns on JAX's persistent cache, unless the user has already chosen a folder for it.

    It stays off for GPUs in several processes. Only process 0 writes the cache, so a host with a home folder
    of its own would compile what process 0 loads, and wait a day for process 0's share of XLA's autotuning.
    """
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    if jax.distributed.is_initialized() and jax.process_count() > 1 and jax.default_backend() == "gpu":
        return
    try:
        (folder := cache_folder("xla")).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warn(
            f"The cache {folder} cannot be written ({error.strerror}), so each command compiles anew. "
            "Set XDG_CACHE_HOME to a folder that can.",
            "no-cache",
        )
    else:
        compilation_cache.set_cache_dir(str(folder))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:  # JAX's is a second
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()  # anything compiled earlier has settled that there is no cache
