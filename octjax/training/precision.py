"""The number format of a network's activations."""

import jax
import jax.numpy as jnp

from octjax import accelerators
from octjax.errors import InputError, warn
from octjax.models.backbone import Network


def activation_dtype(precision: str, trained: Network | None = None) -> jnp.dtype:
    """`auto` is bfloat16 on TPUs and on GPUs that have it.

    On a CPU it is float32, unless the CPU has AVX-512's bfloat16 and the network to be `trained` gains by it.
    """
    backend, listed = jax.default_backend(), accelerators.cpu_instructions()
    if precision == "auto" and backend == "cpu":
        faster = "avx512_bf16" in listed and trained is not None and trained.gains_by_cpu_bfloat16
        precision = "bfloat16" if faster else "float32"
    elif precision == "auto":
        precision = "bfloat16" if backend != "gpu" or accelerators.gpu_has_bfloat16() else "float32"
    if precision not in ("bfloat16", "float32"):
        raise InputError(f"Unknown precision {precision!r}. Use auto, bfloat16 or float32.")
    if precision == "bfloat16" and backend == "cpu" and listed and not any("bf16" in name for name in listed):
        warn("This CPU has no bfloat16 instructions, so bfloat16 is imitated. float32 is faster, and exact.")
    return jnp.dtype(precision)
