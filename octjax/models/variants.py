"""Variants are other ways to compute the same result. The defaults depend on the backend and precision."""

import platform
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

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

_DEFAULTS = {
    ("cpu", "float32"): ("matmul_convolution", "onednn_matmul", "joined_views"),
    ("gpu", "bfloat16"): ("fused_attention",),  # untimed, but it stores no scores; cuDNN has none in float32
}
NARROWEST_FOR_ONEDNN = 32  # channels; with fewer, YNNPACK's products are the faster


def choose_variants(names: Iterable[str] | None, dtype: DTypeLike = jnp.float32, width: int = 0) -> Variants:
    """Returns the variants named or, for None, the defaults of this backend, precision and width."""
    if names is None:
        defaults = frozenset(_DEFAULTS.get((jax.default_backend(), jnp.dtype(dtype).name), ()))
        return defaults - {"onednn_matmul"} if 0 < width < NARROWEST_FOR_ONEDNN else defaults
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in VARIANTS]:
        raise InputError(f"Unknown variant {unknown[0]!r}. Use any of {', '.join(VARIANTS)}.")
    return frozenset(names)


def compiler_options(variants: Variants) -> dict[str, str]:
    """For `jax.jit`. On x86, XLA hands oneDNN the matrix products that it does not give to YNNPACK."""
    if "onednn_matmul" in variants and platform.machine() in ("x86_64", "AMD64"):
        return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
    return {}
