"""Runs the encoder on a batch in pieces, so that a step keeps the activations of only one piece."""

import math
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array

from octjax.errors import InputError
from octjax.networks.backbone import Network
from octjax.runtime.sharding import device_count, split_along

FORWARD_METHODS = ("__call__", "forward_features", "forward_intermediates", "forward_pooled")


@dataclass(frozen=True)
class Pieces:
    """Gradient caching (Gao et al., 2021), as a loop over pieces that the backward pass computes again.

    The heads and the loss see the whole batch's features. Each piece then takes its rows of their gradient.
    """

    size: int
    """In examples over all devices, as `batch_size` is."""
    own_statistics: bool = False
    """Whether BatchNorm may normalise each piece by itself: ghost BatchNorm (Hoffer et al., 2017)."""

    def count(self, batch_size: int, devices: int) -> int:
        """Returns the fewest equal pieces within `size`, each of which has an example on every device."""
        if self.own_statistics and self.size % devices:
            raise InputError(
                f"ghost_batch_size is {self.size}, which {devices} devices cannot share equally. "
                "Pass a multiple of their number, or use fewer devices.",
                "batch-size",
            )
        share = batch_size // devices
        return next((n for n in range(1, share) if share % n == 0 and batch_size <= n * self.size), share)

    def applied_to(self, encoders: Collection[str], batch_size: int) -> AbstractContextManager[None]:
        """Within it, the networks of these names take their images in pieces, whoever calls them."""
        count, paths = self.count(batch_size, device_count()), [(name,) for name in encoders]

        def intercept(call: Callable[..., Any], args: Any, kwargs: dict[str, Any], context: Any) -> Any:
            network, method = context.module, context.method_name
            forward = isinstance(network, Network) and method in FORWARD_METHODS
            if count == 1 or not (forward and network.scope and network.path in paths):
                return call(*args, **kwargs)
            images, *rest = args or [kwargs.pop("images")]
            examples = math.gcd(len(images), batch_size)  # an objective may join views, or leave some out
            unbound, variables = network.unbind()
            self._check_statistics(network)

            def encode(piece: Array) -> Any:
                return unbound.apply(variables, piece, *rest, method=method, mutable="batch_stats", **kwargs)

            pieces = _deal(images, examples, math.gcd(count, examples))
            outputs, changed = jax.lax.map(jax.checkpoint(encode, prevent_cse=False), pieces)
            # The running statistics move once, as in a plain step, towards the mean of the pieces' own.
            for name, layer in changed.get("batch_stats", {}).items():
                network.put_variable("batch_stats", name, jax.tree.map(lambda x: x.mean(axis=0), layer))
            return jax.tree.map(lambda x: _collect(x, examples), outputs)

        return nn.intercept_methods(intercept)

    def _check_statistics(self, network: Network) -> None:
        if jax.tree.leaves(network.variables.get("batch_stats")) and not self.own_statistics:
            raise InputError(
                f"{network.architecture} has BatchNorm layers that train. They normalise by the whole batch, "
                "so microbatch_size cannot give the same step. Leave it out, and pass --config.remat=True "
                f"for the same step in less memory, or --config.ghost_batch_size={self.size} to normalise "
                "each piece by itself, which changes the result.",
                "batch-norm",
            )


def _deal(rows: Array, examples: int, count: int) -> Array:
    """Gives example n to piece n % count. Pieces of neighbours would move images between devices."""
    dealt = rows.reshape(examples // count, count, -1, *rows.shape[1:]).swapaxes(0, 1)
    return split_along(dealt.reshape(count, -1, *rows.shape[1:]), axis=1)


def _collect(pieces: Array, examples: int) -> Array:
    """Undoes `_deal`."""
    count, _, *shape = pieces.shape
    dealt = split_along(pieces, axis=1).reshape(count, examples // count, -1, *shape)
    return dealt.swapaxes(0, 1).reshape(-1, *shape)
