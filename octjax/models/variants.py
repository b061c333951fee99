"""Variants are other ways to compute the same result. The defaults depend on the processor."""

import platform
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from octjax import accelerators
from octjax.errors import InputError

VARIANTS = (
    "matmul_convolution",
    "flat_products",
    "onednn_matmul",
    "fused_resnet",
    "fused_attention",
    "joined_views",
    "prefetch",
)
Variants = frozenset[str]

NARROWEST_FOR_ONEDNN = 32  # channels; with fewer, YNNPACK's products are the faster


def choose_variants(
    names: Iterable[str] | None,
    dtype: DTypeLike = jnp.float32,
    width: int = 0,
    for_cpu: str = "matmul_convolution",
) -> Variants:
    """Returns the variants named or, for None, the defaults of this processor, precision and network."""
    if names is None:
        backend, half = jax.default_backend(), jnp.dtype(dtype) == jnp.bfloat16
        if backend != "cpu":  # fused attention is untimed, but stores no scores; cuDNN has none in float32
            return frozenset(["prefetch", *["fused_attention"] * (backend == "gpu" and half)])
        # With AVX-512, YNNPACK is as fast as oneDNN, and it fuses the steps around a product.
        onednn = not (
            half or 0 < width < NARROWEST_FOR_ONEDNN or "avx512f" in accelerators.cpu_instructions()
        )
        return frozenset([for_cpu, "joined_views", "prefetch", *["onednn_matmul"] * onednn])
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in VARIANTS]:
        raise InputError(f"Unknown variant {unknown[0]!r}. Use any of {', '.join(VARIANTS)}.")
    return frozenset(names)


def compiler_options(variants: Variants) -> dict[str, str]:
    """For `jax.jit`. On x86, XLA hands oneDNN the matrix products that it does not give to YNNPACK."""
    if "onednn_matmul" in variants and platform.machine() in ("x86_64", "AMD64"):
        return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
    return {}
