"""Splits a vision transformer's features into a part for each patch, exactly.

A block is linear in its input once its attention weights, LayerNorm deviations and MLP gates are held at
their values for the scan (Ali et al., 2022). So what the class token reads from each patch, in every block,
can be followed through the later blocks apart from all the rest. A patch's token has read from other patches
in its turn. That is credited to the token, as a ResNet's receptive field is to its cell.

Parts lie along the axis of the tokens and add up over it. The class token's place holds every bias, and
the mean of the patches' values, which belongs to no one patch.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from octjax.networks.positions import Angles, rotate
from octjax.networks.vit_layouts import Layout

Tokens = Float[Array, "batch tokens width"]
Parts = Float[Array, "batch tokens features"]
Params = Mapping[str, Any]


def of_class_token(inputs: Sequence[Tokens], angles: Angles | None, params: Params, layout: Layout) -> Parts:
    """Returns the parts of the normalised class token, given each block's input."""
    parts = inputs[0].at[:, 1:].set(0)
    for number, tokens in enumerate(inputs):
        parts = _block(parts, tokens, angles, params[f"block{number}"], layout)
    return _normalise(parts, params["norm"], layout.epsilon)


def of_mean(tokens: Tokens, params: Params, layout: Layout, norm_before_pool: bool) -> Parts:
    """Returns the parts of the mean patch token, given the last block's output."""
    leading, norm = 1 + layout.registers, params["norm"]
    patches = tokens.at[:, :leading].set(0)
    if not norm_before_pool:
        return _normalise(patches / (tokens.shape[1] - leading), norm, layout.epsilon)
    parts = _scaled(patches, tokens, norm, layout.epsilon) / (tokens.shape[1] - leading)
    return parts.at[:, 0].add(norm["bias"][None])


def _block(parts: Parts, tokens: Tokens, angles: Angles | None, params: Params, layout: Layout) -> Parts:
    """Returns the parts of the class token after a block, given those before it and the block's input."""
    parts += params.get("scale1", jnp.ones(1))[None, None] * _attention(parts, tokens, angles, params, layout)
    hidden = _dense(_normalise(parts, params["norm2"], layout.epsilon), params["fc1"])
    if layout.gated:
        gate, hidden = jnp.split(hidden, 2, axis=-1)
        hidden *= jax.nn.silu(_whole(gate))
    else:
        hidden *= jax.scipy.special.ndtr(_whole(hidden))  # GELU(x) = x Φ(x)
    return parts + params.get("scale2", jnp.ones(1))[None, None] * _dense(hidden, params["fc2"])


def _normalise(parts: Parts, params: Params, epsilon: float) -> Parts:
    """Returns the parts of the LayerNorm of the parts' sum."""
    return _scaled(parts, _whole(parts), params, epsilon).at[:, 0].add(params["bias"][None])


def _attention(parts: Parts, tokens: Tokens, angles: Angles | None, params: Params, layout: Layout) -> Parts:
    heads, norm, qkv = (*tokens.shape[:2], layout.heads, -1), params["norm1"], params["qkv"]
    zeros = jnp.zeros_like(norm["bias"])
    bias = qkv.get("bias", jnp.concatenate([params.get("q_bias", zeros), zeros, params.get("v_bias", zeros)]))
    kernels, biases = jnp.split(qkv["kernel"], 3, axis=1), jnp.split(norm["bias"] @ qkv["kernel"] + bias, 3)

    scaled = _scaled(tokens, tokens, norm, layout.epsilon)
    query, key = ((scaled @ kernels[n] + biases[n][None, None]).reshape(heads) for n in (0, 1))
    if angles is not None:
        query, key = rotate(query, angles), rotate(key, angles)
    scores = jnp.einsum("bhd,bthd->bth", query[:, 0], key) * key.shape[-1] ** -0.5
    weights = jax.nn.softmax(scores, axis=1)[..., None]

    # What all patches' values share is large, and credited by attention it would hide how they differ.
    values = (scaled @ kernels[2]).reshape(heads)
    shared = values[:, 1 + layout.registers :].mean(axis=1, keepdims=True)
    from_others = (weights * (values - shared)).at[:, :1].set((1 - weights[:, :1]) * shared)
    own_values = _scaled(parts, tokens[:, :1], norm, layout.epsilon) @ kernels[2]
    read = (from_others + weights[:, :1] * own_values.reshape(heads)).reshape(parts.shape)
    # The weights add up to 1, so the values' bias is the same wherever the class token looks.
    return _dense(read.at[:, 0].add(biases[2][None]), params["proj"])


def _scaled(x: Array, whole: Array, params: Params, epsilon: float) -> Array:
    """A LayerNorm without its bias, and with the deviation of `whole`."""
    deviation = jnp.sqrt(whole.var(axis=-1, keepdims=True) + epsilon)
    return (x - x.mean(axis=-1, keepdims=True)) / deviation * params["scale"][None, None]


def _dense(parts: Parts, params: Params) -> Parts:
    return (parts @ params["kernel"]).at[:, 0].add(params["bias"][None])


def _whole(parts: Parts) -> Float[Array, "batch 1 features"]:
    return parts.sum(axis=1, keepdims=True)
