"""Reads from a compiled step what its devices send each other."""

import math
import re
from collections import defaultdict
from typing import Any

import jax

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\("
)


def collectives(compiled: jax.stages.Compiled, params: Any) -> dict[str, dict[str, int]]:
    """The arrays and numbers sent, by operation and by what their shapes show them to be.

    Pixels and a convolution's activations have three axes or more. So whatever has as many, and is not the
    sum of a parameter's gradient, counts as "images".
    """
    parameters = {_axes(leaf.shape) for leaf in jax.tree.leaves(params) if len(_axes(leaf.shape)) > 1}
    found: dict[str, dict[str, int]] = defaultdict(lambda: {"arrays": 0, "numbers": 0})
    for results, operation in _COLLECTIVE.findall(compiled.as_text() or ""):
        for kind, listed in re.findall(r"(\w+)\[([\d,]*)\]", results):
            axes = _axes([int(length) for length in listed.split(",") if length])
            if operation == "all-reduce" and axes in parameters:
                what = "gradients"
            else:
                what = "images" if len(axes) > 2 or kind == "u8" else "vectors and matrices"
            found[f"{operation} of {what}"]["arrays"] += 1
            found[f"{operation} of {what}"]["numbers"] += math.prod(axes)
    return dict(sorted(found.items()))


def _axes(shape: Any) -> tuple[int, ...]:
    """The compiler may transpose an array, and add or drop axes of length 1."""
    return tuple(sorted(length for length in shape if length > 1))
