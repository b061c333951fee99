"""The number format of a network's activations."""

import jax
import jax.numpy as jnp

from octjax.errors import InputError, warn
from octjax.networks.backbone import Network
from octjax.runtime import accelerators


def activation_dtype(precision: str, trained: Network | None = None) -> jnp.dtype:
    """`auto` is bfloat16 on TPUs and on GPUs that have it.

    On a CPU it is float32, unless the CPU has AVX-512's bfloat16 and the network to be `trained` gains by it.
    """
    on_cpu = jax.default_backend() == "cpu"
    if precision == "auto":
        gains = trained is not None and trained.gains_by_cpu_bfloat16
        faster = gains and "avx512_bf16" in accelerators.cpu_instructions() if on_cpu else has_bfloat16()
        precision = "bfloat16" if faster else "float32"
    if precision not in ("bfloat16", "float32"):
        raise InputError(f"Unknown precision {precision!r}. Use auto, bfloat16 or float32.", "unknown-name")
    if precision == "bfloat16" and on_cpu and not has_bfloat16():
        warn(
            "This CPU has no bfloat16 instructions, so bfloat16 is imitated. float32 is faster, and exact.",
            "no-bfloat16",
        )
    return jnp.dtype(precision)


def has_bfloat16() -> bool:
    """Whether the devices multiply in bfloat16. A CPU that does not list its instructions is believed to."""
    if jax.default_backend() != "cpu":
        return jax.default_backend() != "gpu" or accelerators.gpu_has_bfloat16()
    listed = accelerators.cpu_instructions()
    return not listed or any("bf16" in name for name in listed)
