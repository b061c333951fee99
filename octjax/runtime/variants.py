"""Variants are other ways to compute the same result. The defaults depend on the processor."""

import os
import platform
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from octjax.errors import InputError
from octjax.runtime import accelerators

VARIANTS = {
    "matmul_convolution": "On CPUs, convolves by matrix products, and 3×3 kernels by Winograd's method.",
    "flat_products": "On CPUs, computes a ViT's layers as plain matrix products.",
    "onednn_matmul": "On x86 CPUs without AVX-512, gives float32 products to oneDNN.",
    "onednn_convolution": "On x86 Linux from JAX 0.12, a ResNet embeds through oneDNN, with folded norms.",
    "fused_resnet": "On GPUs, makes fewer passes over a ResNet's largest activations.",
    "fused_attention": "On GPUs in bfloat16, a ViT's attention is one cuDNN kernel.",
    "merged_layers": "On GPUs, a ViT's norms, scales and GELU join its products. It is no default.",
    "joined_views": "On CPUs, BYOL takes both views in one pass, each with its own BatchNorm statistics.",
    "prefetch": "Everywhere, `embed` reads and starts the next batch while it waits for this one.",
}
Variants = frozenset[str]

_X86 = platform.machine() in ("x86_64", "AMD64")
XLA_HAS_ONEDNN_CONVOLUTION = _X86 and platform.system() == "Linux" and jax.__version_info__ >= (0, 12)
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
        if backend == "gpu":  # cuDNN has no attention in float32
            return frozenset(["prefetch", "fused_resnet", *["fused_attention"] * half])
        if backend != "cpu":
            return frozenset(["prefetch"])
        chosen, instructions = {for_cpu, "joined_views", "prefetch"}, accelerators.cpu_instructions()
        if not 0 < width < NARROWEST_FOR_ONEDNN:
            # With AVX-512, YNNPACK is as fast as oneDNN, and it fuses the steps around a product.
            if not (half or "avx512f" in instructions):
                chosen.add("onednn_matmul")
            native = not half or "avx512_bf16" in instructions
            if for_cpu == "matmul_convolution" and native and XLA_HAS_ONEDNN_CONVOLUTION:
                chosen.add("onednn_convolution")
        return frozenset(chosen)
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in VARIANTS]:
        raise InputError(f"Unknown variant {unknown[0]!r}. Use any of {', '.join(VARIANTS)}.", "unknown-name")
    return frozenset(names)


def compiler_options(variants: Variants, embedding: bool = False) -> dict[str, Any]:
    """For `jax.jit`. On x86, XLA hands oneDNN the products and convolutions that it does not give to YNNPACK.

    Convolutions go there only in an `embedding`, as that option slows the bfloat16 products of training.
    """
    if jax.default_backend() == "gpu":
        # Triton's products take a minute to tune, and are no faster than cuBLAS's. Joined ones cost copies.
        apart = {"xla_gpu_dot_merger_threshold_mb": 0} if "merged_layers" in variants else {}
        return unless_in_flags({"xla_gpu_enable_triton_gemm": False, **apart})
    products, convolutions = "onednn_matmul" in variants, embedding and "onednn_convolution" in variants
    if not (_X86 and (products or convolutions)):
        return {}
    kinds = "LIBRARY_FUSION_TYPE_REDUCE" + ",LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT" * (not products)
    calls = {"xla_cpu_experimental_onednn_custom_call": True} if convolutions else {}
    return {"xla_cpu_experimental_ynn_fusion_type": kinds, **calls}


def unless_in_flags(options: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the options that the user has set in XLA_FLAGS."""
    return {name: x for name, x in options.items() if name not in os.environ.get("XLA_FLAGS", "")}
