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

from octjax.runtime.compiler import computed_once

_PIECES = 32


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
    factors = (gradient, left) if transposed else (left, gradient)
    return _over_rows(*factors, dtype).astype(right.aval.dtype)


def _over_rows(first: Array, second: Array, dtype: jnp.dtype) -> Array:
    """Returns first.mT @ second."""
    first, second = first.astype(dtype), second.astype(dtype)
    if dtype.itemsize > 2:
        return computed_once(jnp.einsum("...ir,...ic->...rc", computed_once(first), computed_once(second)))
    if first.shape[-1] > second.shape[-1]:  # XLA would widen both, so the narrower is transposed for it
        return _transposed(_over_rows(second, first, dtype))
    rows = first.shape[-2]
    if first.ndim == 2 and rows >= 256 * (first.shape[1] + second.shape[1]) and rows % _PIECES == 0:
        # A result so small gives the cores nothing to share, so they share the rows.
        first, second = (computed_once(x).reshape(_PIECES, -1, x.shape[1]) for x in (first, second))
        return computed_once(_over_rows(first, second, dtype)).sum(axis=0)
    return product(_transposed(first), second, dtype)


@jax.custom_vjp
def gram(x: Float[Array, "*batch rows features"]) -> Float[Array, "*batch features features"]:
    """Returns x.mT @ x. Its backward pass is one product, where JAX's own would be two."""
    return _over_rows(x, x, x.dtype)


gram.defvjp(lambda x: (gram(x), x), lambda x, of: (product(x, of + of.mT, x.dtype).astype(x.dtype),))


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
