"""Numbers as integers that add up exactly, in any order, and that a mask can hide completely.

A weight's change takes 32 bits, so an update is no larger than the weights. Any other number takes 128, as
its size is not known beforehand. Each site's part is bounded so that no total can wrap around.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from octjax.federation.core.messages import Refusal, Summand
from octjax.training.objectives.base import Weights

MOST_CHANGE, STEP = 31.0, 2.0**-26
"""Of a weight in one round. 32 bits hold ±32 in such steps, which leaves room for each site's rounding."""
MOST_TOTAL, WIDTH = 2.0**62, 2.0**48
NOISY_STEP = 2.0**-10
"""Of a sum to which a patient adds at most 1. 32 bits then hold two million patients."""
STATISTICS = "statistics"
"""The name of the weights that take 128 bits. BatchNorm's variances can be of any size."""


def encode(values: Mapping[str, Any], sites: int) -> Summand:
    """Returns each number in steps of 2⁻⁶³, as two 64-bit words: its fraction, and then its whole part."""
    summand = {}
    for name, value in values.items():
        if not (np.abs(value := np.asarray(value, float)) <= MOST_TOTAL / sites).all():
            raise Refusal(
                "its sums are not finite, or are too large to add up. Record the label in a larger unit",
                "not-finite",
            )
        fraction = np.rint((value - (whole := np.rint(value))) * 2.0**63).astype(np.int64)
        words = np.stack([fraction << 1, whole.astype(np.int64) - (fraction < 0)], axis=-1)
        summand[name] = words.view(np.uint64)
    return summand


def decode(total: Summand) -> dict[str, Any]:
    """Undoes `encode`. The changes of weights are left for `mean_weights`."""

    def numbers(words: np.ndarray) -> np.ndarray:
        fraction, whole = np.moveaxis(words.view(np.int64), -1, 0)
        return whole + (fraction < 0) + fraction * 2.0**-64

    return {name: numbers(x) if x.dtype == np.uint64 else x for name, x in total.items()}


def encode_noisy(total: np.ndarray) -> np.ndarray:
    """Rounding to steps far above a float's own also removes the traces of how the noise was drawn."""
    return np.rint(total / NOISY_STEP).astype(np.int64).astype(np.uint32)


def decode_noisy(total: np.ndarray) -> np.ndarray:
    return total.view(np.int32) * NOISY_STEP


def widened(values: np.ndarray) -> np.ndarray:
    """Splits each number into three that `encode` holds, as a measurement may be in any unit."""
    high = np.rint(values / WIDTH)
    middle = np.rint(rest := values - high * WIDTH)
    return np.stack([high, middle, (rest - middle) * WIDTH])


def narrowed(total: np.ndarray) -> np.ndarray:
    return total[0] * WIDTH + total[1] + total[2] / WIDTH


def add_to(total: np.ndarray, part: np.ndarray, subtract: bool = False) -> None:
    """Adds in place, modulo 2³² or 2¹²⁸."""
    combine = np.subtract if subtract else np.add
    if total.dtype == np.uint64:
        carry = total[..., :1] < part[..., :1] if subtract else total[..., :1] > ~part[..., :1]
        combine(total[..., 1:], carry, out=total[..., 1:])
    combine(total, part, out=total)


def add_up(summands: Iterable[Summand]) -> Summand:
    """Holds one total however many are added. Arrays that are on a device stay there."""
    total: Summand = {}
    for summand in summands:
        on_device, on_host = by_place(summand)
        total |= _add(by_place(total)[0], on_device) if total and on_device else on_device
        for name, part in on_host.items():
            if name in total:
                add_to(total[name], part)
            else:
                total[name] = part.copy()
    return total


def by_place(summand: Summand) -> tuple[Summand, Summand]:
    """Returns the arrays that are on a device, and the others."""
    on_host = {name: x for name, x in summand.items() if isinstance(x, np.ndarray)}
    return {name: x for name, x in summand.items() if name not in on_host}, on_host


def encode_weights(weights: Weights, start: Weights, share: float, sites: int) -> Summand:
    """Returns a site's `share` of the mean of the weights. Each must be `within_range` of the `start`.

    A lone site's weights are not rounded, so a federation of one is ordinary training.
    """
    short, long = _by_size(weights)
    changes = _encode_changes(short, _by_size(start)[0], np.float32(share / STEP), sites == 1)
    flat = np.concatenate([np.zeros(0), *map(np.ravel, jax.device_get(list(long.values())))])
    return changes | encode({STATISTICS: share * flat}, sites)


def mean_weights(total: Mapping[str, Any], start: Weights, share: float, sites: int) -> Weights:
    """Takes the decoded total of `encode_weights`, and the `share` that the sites in it have together."""
    short, long = _by_size(start)
    mean = _decode_changes({name: total[name] for name in short}, short, STEP / share, sites == 1)
    parts = np.split(total[STATISTICS] / share, np.cumsum([x.size for x in long.values()], dtype=int))
    mean |= {name: part.reshape(x.shape).astype(x.dtype) for (name, x), part in zip(long.items(), parts)}  # noqa: B905
    return jax.tree.map_with_path(lambda path, _: mean[jax.tree_util.keystr(path)], start)


def layout(summand: Summand) -> dict[str, tuple[Any, ...]]:
    return {name: (x.dtype.name, x.shape) for name, x in summand.items()}


def layout_of_weights(start: Weights) -> dict[str, tuple[Any, ...]]:
    """Returns the `layout` that `encode_weights` gives."""
    short, long = _by_size(start)
    statistics = {STATISTICS: ("uint64", (sum(x.size for x in long.values()), 2))}
    return {name: ("uint32", x.shape) for name, x in short.items()} | statistics


@jax.jit
def within_range(weights: Weights, start: Weights | None) -> jax.Array:
    """Whether all are finite, and none is too far from any start that it has to be encoded."""
    (short, long), before = _by_size(weights), _by_size(start)[0]
    fits = [jnp.abs(x - before[name]) <= MOST_CHANGE for name, x in short.items() if name in before]
    fits += [jnp.isfinite(x) for name, x in short.items() if name not in before]
    fits += [jnp.abs(x) < MOST_TOTAL / 2**12 for x in long.values()]
    return jnp.stack([x.all() for x in fits]).all()


def _by_size(weights: Weights | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns, by their paths, the arrays that take 32 bits, and those that take 128."""
    short, long = dict[str, Any](), dict[str, Any]()
    for path, leaf in jax.tree.leaves_with_path(weights):
        is_short = path[0].name != "batch_stats" and leaf.dtype == np.float32
        (short if is_short else long)[jax.tree_util.keystr(path)] = leaf
    return short, long


@partial(jax.jit, static_argnums=3)
def _encode_changes(weights: Any, start: Any, scale: Any, alone: bool) -> Any:
    def change(after: jax.Array, before: jax.Array) -> jax.Array:
        return (after if alone else jnp.rint((after - before) * scale).astype(jnp.int32)).view(jnp.uint32)

    return jax.tree.map(change, weights, start)


@partial(jax.jit, static_argnums=3)
def _decode_changes(total: Any, start: Any, scale: float, alone: bool) -> Any:
    def mean(change: jax.Array, before: jax.Array) -> jax.Array:
        return change.view(jnp.float32) if alone else before + change.view(jnp.int32).astype("f") * scale

    return jax.tree.map(mean, total, start)


@jax.jit
def _add(total: Any, part: Any) -> Any:
    return jax.tree.map(jnp.add, total, part)
