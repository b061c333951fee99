"""Ways to steer the code that XLA generates."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike
from jaxtyping import Array

Linear = Callable[[Array], Array]
_BARRIER_STOPS_FUSION = jax.__version_info__ >= (0, 12)
_FEWEST_FOR_TWO_LOOPS = 2**15  # pixels; with fewer, a second loop is not worth compiling


@jax.custom_jvp
def computed_once(x: Array) -> Array:
    """Returns `x`, written to memory. XLA would otherwise repeat the steps before it for each later read."""
    if _BARRIER_STOPS_FUSION:
        return jax.lax.optimization_barrier(x)
    # A loop of no turns, whose length is hidden so that it stays.
    return jax.lax.fori_loop(0, jax.lax.optimization_barrier(0), lambda _, x: -x, x)


computed_once.defjvps(lambda tangent, *_: tangent)


def once_on_cpu(x: Array) -> Array:
    """`computed_once` on a CPU alone, where a step fused with a gather or a pad loses its vector loop."""
    return jax.lax.platform_dependent(x, cpu=computed_once, default=lambda x: x)


def each_example(function: Callable[..., Array | tuple[Array, ...]], *arrays: Array, axes: int = 1) -> Any:
    """Equals `vmap` over the first `axes` axes. A CPU takes them in turn, so each stays in its cache."""
    shape = arrays[0].shape[:axes]

    def of_one(example: tuple[Array, ...]) -> Any:
        return function(*example)

    def in_turn(*arrays: Array) -> Any:
        """Two loops run side by side, as a device that trains has two cores."""
        loops = 1 if sum(array.size for array in arrays) < _FEWEST_FOR_TWO_LOOPS else min(len(arrays[0]), 2)
        shares = zip(*(jnp.array_split(array, loops) for array in arrays), strict=True)
        made = [jax.lax.map(of_one, share) for share in shares]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *made)

    if (mesh := jax.sharding.get_abstract_mesh()).size > 1:  # each device loops over its own share
        split = jax.P(mesh.axis_names)
        in_turn = jax.shard_map(in_turn, in_specs=split, out_specs=split, check_vma=False)
    rows = (jax.lax.collapse(array, 0, axes) for array in arrays)
    made = jax.lax.platform_dependent(*rows, cpu=in_turn, default=jax.vmap(function))
    return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), made)


def full_precision(dtype: DTypeLike = "float32") -> AbstractContextManager[Any]:
    """Within it, float32 products keep all their bits. GPUs would otherwise keep 11, and TPUs 8.

    It does nothing for work in bfloat16, or where the user has set JAX's `jax_default_matmul_precision`.
    """
    if jnp.dtype(dtype).itemsize < 4 or jax.config.values["jax_default_matmul_precision"]:
        return nullcontext()
    return jax.default_matmul_precision("highest")


def linear(function: Linear, transpose: Linear, x: Array) -> Array:
    """Returns `function(x)`, a linear map whose backward pass is `transpose` instead of JAX's own.

    Unlike a `custom_vjp`, it leaves forward mode and higher derivatives working.
    """
    return _linear.bind(x, function=function, transpose=transpose)


def _apply(x: Array, *, function: Linear, transpose: Linear) -> Array:
    return function(x)


def _shape(x: Any, *, function: Linear, transpose: Linear) -> Any:
    return jax.core.ShapedArray(jax.eval_shape(function, x).shape, x.dtype)


def _batched(xs: Any, axes: Any, *, function: Linear, transpose: Linear) -> tuple[Array, int]:
    return linear(jax.vmap(function, axes[0], 0), jax.vmap(transpose, 0, axes[0]), xs[0]), 0


_linear = Primitive("octjax_linear")
_linear.def_impl(_apply)
_linear.def_abstract_eval(_shape)
mlir.register_lowering(_linear, mlir.lower_fun(_apply, multiple_results=False))
ad.deflinear2(_linear, lambda y, _, function, transpose: [linear(transpose, function, y)])
batching.primitive_batchers[_linear] = _batched
