"""The variant `onednn_convolution`: a ResNet whose BatchNorms are fixed, with each folded into its kernel.

XLA gives oneDNN a convolution together with the bias, the shortcut and the ReLU after it, as one kernel.
"""

from functools import reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from octjax.networks.batch_norm import BatchNorm
from octjax.networks.kernels import winograd
from octjax.networks.kernels.convolution import Image, convolve
from octjax.networks.layers import TRANSFORMED, Conv, parameter_dtype, transformed
from octjax.runtime.compiler import computed_once


def applies(module: nn.Module) -> bool:
    """Whether the network is embedding, which alone has `TRANSFORMED`. Nothing here has a gradient."""
    filling = module.is_mutable_collection(TRANSFORMED) and not module.is_mutable_collection("batch_stats")
    return "onednn_convolution" in module.variants and (filling or TRANSFORMED in module.variables)


def normalised(conv: Conv, norm: BatchNorm, x: Image) -> Image:
    """Returns norm(conv(x)), in at least float32. XLA would not join a bfloat16 ReLU to the kernel."""
    exact, kernel = parameter_dtype(conv.dtype), conv.kernel(x.shape[-1])
    mean, gain, bias = norm.coefficients(conv.features, lambda: norm.moments(conv(x)))
    kernel, bias = kernel * gain[None, None], (bias - mean * gain).astype(conv.dtype)
    # Winograd's method saves more than oneDNN does in float32, and about as much as it does in bfloat16.
    if conv.dtype == exact and winograd.suits(conv.window, kernel):
        y = winograd.convolve(x, transformed(conv, "folded", lambda: winograd.transform_kernel(kernel, x)))
    else:
        weights = transformed(conv, "folded", lambda: kernel.astype(conv.dtype))
        y = convolve(x, weights, conv.window, conv.dtype, frozenset())
    return y.astype(exact) + transformed(conv, "bias", lambda: bias[0]).astype(exact)[None, None, None]


def max_pool(x: Image) -> Image:
    """Max-pools 3×3 windows at stride 2, one axis at a time. No pixel may be negative, as it pads with 0."""
    for axis in 1, 2:
        x = jnp.pad(x, [(0, length % 2 * (each == axis)) for each, length in enumerate(x.shape)])
        pairs = x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
        centre, after = jnp.unstack(pairs, axis=axis + 1)
        shift = [(1, -1, 0) if each == axis else (0, 0, 0) for each in range(x.ndim)]
        before = jax.lax.pad(after, x.dtype.type(0), shift)
        x = computed_once(_largest(before, centre, after))
    return x


def _largest(*parts: Array) -> Array:
    """Floats that are not negative have the order of their bits, and a CPU compares integers faster.

    They are signed, so that −0 is the least.
    """
    bits = [jax.lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}") for x in parts]
    return jax.lax.bitcast_convert_type(reduce(jnp.maximum, bits), parts[0].dtype)
