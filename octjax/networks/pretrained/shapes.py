"""Strict loading: the weights that a network needs, and an error that names each one that differs."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from octjax.errors import InputError
from octjax.networks.backbone import Network
from octjax.networks.heads import Forecaster

FAULTS_SHOWN = 10


@lru_cache(maxsize=32)
def expected_variables(
    network: Network, image_shape: tuple[int, ...], forecaster: Forecaster | None = None
) -> dict[str, Any]:
    """The shapes of `Encoder.variables`. Nothing is computed."""

    def init(key: jax.Array) -> dict[str, Any]:
        features, variables = network.init_with_output(key, jnp.zeros((1, *image_shape)))
        more = {"forecaster": forecaster.init(key, features, jnp.zeros(1))} if forecaster else {}
        return {"encoder": variables, **more}

    return jax.eval_shape(init, jax.random.key(0))


def check_shapes(expected: Mapping[str, Any], found: Mapping[str, Any], complaint: str) -> None:
    faults_by_kind = {
        "missing": [name for name in expected if name not in found],
        "extra": [name for name in found if name not in expected],
        "misshapen": [
            f"{name} is {found[name].shape}, not {expected[name].shape}"
            for name in expected
            if name in found and found[name].shape != expected[name].shape
        ],
    }
    lines = []
    for kind, faults in faults_by_kind.items():
        lines += [f"{kind}: {fault}" for fault in sorted(faults)[:FAULTS_SHOWN]]
        if len(faults) > FAULTS_SHOWN:
            lines.append(f"{kind}: {len(faults) - FAULTS_SHOWN:,} more")
    if lines:
        raise InputError("\n  ".join([f"{complaint}:", *lines]), "unsupported-weights")
