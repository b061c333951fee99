"""Which weights travel to the server, and which stay at their site. The others' places hold None."""

from typing import Any

import jax
from flax.traverse_util import flatten_dict

from octjax.objectives.base import Objective, Weights


def divide(weights: Weights, objective: Objective, local_norms: bool) -> tuple[Weights, Weights]:
    """The shared weights and the kept ones. With `local_norms` (FedBN), every norm layer is kept whole."""
    norms = {path[:-1] for path in flatten_dict(weights.params | weights.frozen) if path[-1] == "scale"}
    norms |= {path[:-1] for path in flatten_dict(weights.batch_stats)}

    def is_kept(path: tuple[Any, ...]) -> bool:
        layer = tuple(step.key for step in path[1:-1])
        return not objective.shares(layer[0]) or (local_norms and layer in norms)

    shared = jax.tree.map_with_path(lambda path, leaf: None if is_kept(path) else leaf, weights)
    return shared, without(weights, shared)


def only(weights: Weights, part: Weights) -> Weights:
    """The weights in the places that `part` fills."""
    return jax.tree.map(lambda leaf, there: None if there is None else leaf, weights, part)


def without(weights: Weights, part: Weights) -> Weights:
    return jax.tree.map(lambda leaf, there: leaf if there is None else None, weights, part)


def unite(shared: Weights, kept: Weights) -> Weights:
    return jax.tree.map(lambda a, b: b if a is None else a, shared, kept, is_leaf=lambda leaf: leaf is None)
