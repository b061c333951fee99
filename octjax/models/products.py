"""A matrix product whose backward pass is two more products of the kind that a CPU is fast at.

XLA's CPU kernels want the left factor's rows in one stretch of memory. For a weight's gradient, JAX gives the
output's gradient transposed on the left, and transposes the result back. XLA fuses both transposes with the
steps beside them, which then lose their vector loops.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.compiler import computed_once


def product(
    left: Float[Array, "*batch rows inner"], right: Array, dtype: DTypeLike, *, transposed: bool = False
) -> Float[Array, "*batch rows columns"]:
    """Returns left @ right, or left @ right.mT. The factors are rounded to `dtype`, and the result is not."""
    return _product.bind(left, right, dtype=jnp.dtype(dtype), transposed=transposed)


def _multiply(left: Array, right: Array, *, dtype: jnp.dtype, transposed: bool) -> Array:
    left, right = left.astype(dtype), right.astype(dtype)
    batch = tuple(range(left.ndim - 2))
    axes = ((left.ndim - 1,), (left.ndim - 2 + transposed,)), (batch, batch)
    exact = jnp.promote_types(dtype, jnp.float32)
    return jax.lax.dot_general(left, right, axes, preferred_element_type=exact)


def _shape(left: Any, right: Any, *, dtype: jnp.dtype, transposed: bool) -> Any:
    shape = (*left.shape[:-1], right.shape[-1 - transposed])
    return jax.core.ShapedArray(shape, jnp.promote_types(dtype, jnp.float32))


def swapped(x: Array, first: int = -1, second: int = -2) -> Array:
    """Returns `x` with two axes swapped in memory. Without the added axis, XLA would only relabel them."""
    return computed_once(x.swapaxes(first, second)[None])[0]


def _transposed(x: Array) -> Array:
    return swapped(computed_once(x))


def _of_left(gradient: Array, left: Any, right: Array, *, dtype: jnp.dtype, transposed: bool) -> Array:
    return product(gradient, right, dtype, transposed=not transposed).astype(left.aval.dtype)


def _of_right(gradient: Array, left: Array, right: Any, *, dtype: jnp.dtype, transposed: bool) -> Array:
    first, second = (x.astype(dtype) for x in ((gradient, left) if transposed else (left, gradient)))
    if dtype.itemsize > 2:
        result = computed_once(jnp.einsum("...ir,...ic->...rc", computed_once(first), computed_once(second)))
    elif first.shape[-1] <= second.shape[-1]:  # XLA would widen both, so the narrower is transposed for it
        result = product(_transposed(first), second, dtype)
    else:
        result = _transposed(product(_transposed(second), first, dtype))
    return result.astype(right.aval.dtype)


def _batched(factors: Any, axes: Any, **options: Any) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(factors, axes, strict=True) if axis is not None)
    left, right = (batching.bdim_at_front(x, axis, size) for x, axis in zip(factors, axes, strict=True))
    return product(left, right, **options), 0


_product = Primitive("octjax_product")
_product.def_impl(_multiply)
_product.def_abstract_eval(_shape)
mlir.register_lowering(_product, mlir.lower_fun(_multiply, multiple_results=False))
ad.defbilinear(_product, _of_left, _of_right)
batching.primitive_batchers[_product] = _batched
