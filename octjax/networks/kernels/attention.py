"""Attention: written out, or as one kernel that never stores the tokens × tokens scores."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from octjax.networks.layers import parameter_dtype
from octjax.runtime import accelerators

Heads = Float[Array, "batch tokens heads features"]


def attend(query: Heads, key: Heads, value: Heads, *, fused: bool, tokens: int | None = None) -> Heads:
    """Returns softmax(q·k / √features)·v. Keys after the first `tokens` are padding.

    cuDNN fuses it only in bfloat16, for 8, 16, … 128 features, and from compute capability 8.0. Anywhere else
    it is written out, as JAX's own fallback asks for bfloat16 products that an older card lacks.
    """

    def written_out(query: Heads, key: Heads, value: Heads) -> Heads:
        return _written_out(query, key[:, :tokens], value[:, :tokens])

    features = query.shape[-1]
    suits_cudnn = query.dtype == jnp.bfloat16 and features % 8 == 0 and features <= 128
    if not (fused and suits_cudnn and accelerators.gpu_has_cudnn_attention()):
        return written_out(query, key, value)
    by_cudnn, mesh = partial(_by_cudnn, tokens or key.shape[1]), jax.sharding.get_abstract_mesh()
    if mesh.size > 1 and not mesh.manual_axes and len(query) % mesh.size == 0:
        # JAX would split the call itself, by a callback whose address gives each process a new cache key.
        split = jax.P(mesh.axis_names)
        by_cudnn = jax.shard_map(by_cudnn, in_specs=split, out_specs=split, check_vma=False)
    return jax.lax.platform_dependent(query, key, value, cuda=by_cudnn, default=written_out)


def evenly_long(x: Array, axis: int = 1) -> Array:
    """Adds a token of zeros if need be, as JAX lets cuDNN train only on even lengths."""
    return jnp.pad(x, [(0, length % 2 * (number == axis)) for number, length in enumerate(x.shape)])


def _by_cudnn(tokens: int, *heads: Heads) -> Heads:
    query, key, value = map(evenly_long, heads)
    asking, asked = (jnp.full(len(query), length, jnp.int32) for length in (query.shape[1], tokens))
    return jax.nn.dot_product_attention(
        query, key, value, query_seq_lengths=asking, key_value_seq_lengths=asked, implementation="cudnn"
    )[:, : heads[0].shape[1]]


def _written_out(query: Heads, key: Heads, value: Heads) -> Heads:
    """The softmax's division comes last, where there are fewer numbers to divide."""
    exact = parameter_dtype(query.dtype)
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=exact) * query.shape[-1] ** -0.5
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    sums = jnp.einsum("bhqk,bkhd->bhqd", weights.astype(value.dtype), value, preferred_element_type=exact)
    return (sums / weights.sum(axis=-1, keepdims=True)).astype(value.dtype).swapaxes(1, 2)
