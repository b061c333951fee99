"""Which weights travel to the server, and which stay at their site. The others' places hold None."""

from typing import Any

import jax
from flax.traverse_util import flatten_dict

from octjax.errors import BadConfig
from octjax.networks import readout
from octjax.training.objectives.base import Objective, Weights


def shared_part(weights: Weights, objective: Objective, local_norms: bool) -> Weights:
    """Returns the weights that sites send. With `local_norms` (FedBN), every norm layer stays at its site."""
    norms = {path[:-1] for path in flatten_dict(weights.params | weights.frozen) if path[-1] == "scale"}
    norms |= {path[:-1] for path in flatten_dict(weights.batch_stats)}

    def is_kept(path: tuple[Any, ...]) -> bool:
        layer = tuple(step.key for step in path[1:-1])
        fixed = layer[1:] == (readout.NAME,)
        return fixed or not objective.shares(layer[0]) or (local_norms and layer in norms)

    shared = jax.tree.map_with_path(lambda path, leaf: None if is_kept(path) else leaf, weights)
    if not jax.tree.leaves(shared):
        raise BadConfig("The objective's `shares` is false for every network, so nothing can be sent.")
    return shared


def only(weights: Weights, part: Weights) -> Weights:
    """Returns the weights in the places that `part` fills."""
    return jax.tree.map(lambda leaf, there: None if there is None else leaf, weights, part)


def without(weights: Weights, part: Weights) -> Weights:
    return jax.tree.map(lambda leaf, there: leaf if there is None else None, weights, part)


def unite(shared: Weights, kept: Weights) -> Weights:
    return jax.tree.map(lambda a, b: b if a is None else a, shared, kept, is_leaf=lambda leaf: leaf is None)
