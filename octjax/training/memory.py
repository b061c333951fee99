"""What a compiled step needs of a device's memory, and what to change when that is too much."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from octjax.errors import TrainingError


def step_bytes(compiled: jax.stages.Compiled) -> int | None:
    """On each device: the state, one batch and the working space. None if the compiler does not say."""
    if (sizes := compiled.memory_analysis()) is None:
        return None
    donated = sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + sizes.output_size_in_bytes - donated + sizes.temp_size_in_bytes


def describe_memory(compiled: jax.stages.Compiled) -> str:
    if (needed := step_bytes(compiled)) is None:
        return "The compiler does not say how much memory the step needs."
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return f"The step needs {_size(needed)} on each device" + (f", of {_size(limit)}." if limit else ".")


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise TrainingError(
            f"The device is out of memory ({str(error).splitlines()[0]}).\nThese give the same gradients: "
            "--config.microbatch_size=N for a ViT, which encodes N of the batch at a time; "
            "--config.remat=True; and on several devices, --config.sharding=weights.\n"
            "These change the result: --config.ghost_batch_size=N for a network with BatchNorm; a lower "
            "--config.batch_size; and smaller views, by --config.views.size, or for a label "
            "--config.input_size.",
            "out-of-memory",
        ) from error


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
