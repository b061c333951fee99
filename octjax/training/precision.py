"""The number format of a network's activations."""

import jax
import jax.numpy as jnp

from octjax.errors import InputError, warn
from octjax.training import cpu


def activation_dtype(precision: str) -> jnp.dtype:
    """`auto` is bfloat16 on GPUs and TPUs, and float32 on CPUs, which use bfloat16 only when asked."""
    if precision == "auto":
        precision = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    if precision not in ("bfloat16", "float32"):
        raise InputError(f"Unknown precision {precision!r}. Use auto, bfloat16 or float32.")
    if precision == "bfloat16" and jax.default_backend() == "cpu" and not cpu.has_bfloat16():
        warn("This CPU has no bfloat16 instructions, so bfloat16 is imitated. float32 is faster, and exact.")
    return jnp.dtype(precision)
