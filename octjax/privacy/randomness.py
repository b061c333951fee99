"""Random numbers from the operating system's secure source. A run's seed is known to its coordinator."""

import secrets

import numpy as np
from jaxtyping import Float, UInt32
from scipy.special import ndtri

from octjax.common.threads import in_order

_PIECE = 2**16


def uniform(count: int) -> Float[np.ndarray, " count"]:
    """Returns numbers between 0 and 1, which are never either."""
    return ((np.frombuffer(secrets.token_bytes(8 * count), np.uint64) >> np.uint64(12)) + 0.5) / 2**52


def normal(count: int) -> Float[np.ndarray, " count"]:
    """All cores share a large draw, for which an accelerator would otherwise wait."""
    pieces = [min(count - start, _PIECE) for start in range(0, count, _PIECE)] or [0]
    return np.concatenate(list(in_order(lambda size: ndtri(uniform(size)), pieces)))


def key() -> UInt32[np.ndarray, "2"]:
    """Returns a key for JAX, for draws that ε does not count on, such as those of views."""
    return np.frombuffer(secrets.token_bytes(8), np.uint32)
