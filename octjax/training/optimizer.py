"""The optimiser's settings, and the schedule of the learning rate."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from octjax.common.ranges import BelowOne, Fraction, NonNegative, Positive, Share
from octjax.networks.backbone import Network


def schedule(step: Array, steps: int | Array, warmup: float, cosine: bool) -> Array:
    """Returns the rate's factor: a linear rise over the share `warmup`, then a cosine to 0, or else 1."""
    warmup_steps = jnp.round(warmup * steps)
    rising = (step + 1) / jnp.maximum(warmup_steps, 1)
    falling = (1 + jnp.cos(jnp.pi * (step - warmup_steps) / jnp.maximum(steps - warmup_steps, 1))) / 2
    return jnp.where(step < warmup_steps, rising, falling if cosine else 1.0)


@dataclass(frozen=True)
class Optimizer:
    """AdamW or plain SGD, as a config's `optimizer` describes it."""

    learning_rate: Positive
    """The rate at the end of the warm-up."""
    weight_decay: NonNegative
    """Each step shrinks the weights by this times the learning rate."""
    warmup: Fraction
    """The share of the run in which the rate rises."""
    b1: BelowOne
    """The decay of Adam's mean of the gradients."""
    b2: BelowOne
    """The decay of Adam's mean of their squares."""
    layer_decay: Share | None = None
    """Each layer's rate, over that of the layer above. If unset, it is 0.75 for a ViT in `start_from`."""
    name: Literal["adamw", "sgd"] = "adamw"
    """`adamw`, or plain `sgd`."""
    cosine: bool = True
    """Whether the rate falls to 0 along a cosine after the warm-up."""
    clip_norm: Positive | None = None
    """Gradients whose global norm is larger are scaled down to it. The log has the norm before that."""
    decay_kernels_only: bool = False
    """Whether weight decay spares biases, norm layers, and a ViT's positions and class token."""

    def direction(self) -> optax.GradientTransformation:
        """Gives the update at a learning rate of 1. The rate follows the run's step, skipped or not."""
        mask = _kernels if self.decay_kernels_only else None
        if self.name == "sgd":
            return optax.chain(optax.add_decayed_weights(self.weight_decay, mask), optax.sgd(1.0))
        return optax.adamw(1.0, self.b1, self.b2, weight_decay=self.weight_decay, mask=mask)

    def rate(self, step: Array, steps: int | Array) -> Array:
        return self.learning_rate * schedule(step, steps, self.warmup, self.cosine)

    def clip(self, gradients: dict[str, Any], norm: Array) -> dict[str, Any]:
        """Scales the gradients down to `clip_norm`, if their global `norm` is above it."""
        if self.clip_norm is None:
            return gradients
        return optax.tree.scale(jnp.minimum(1, self.clip_norm / norm), gradients)

    def by_layer(self, direction: dict[str, Any], encoder: Network) -> dict[str, Any]:
        """Heads learn at the full rate, and each layer below them at `layer_decay` times the one above."""
        if self.layer_decay is None:
            return direction
        layers = {
            name: optax.tree.scale(self.layer_decay ** (encoder.depth("head") - encoder.depth(name)), layer)
            for name, layer in direction["encoder"].items()
        }
        return direction | {"encoder": layers}


@dataclass(frozen=True)
class DecoderOptimizer(Optimizer):
    backbone_rate: Share = 1.0
    """A backbone learns at this share of the rate of its decoder, which starts from nothing."""

    def by_layer(self, direction: dict[str, Any], encoder: Network) -> dict[str, Any]:
        direction = super().by_layer(direction, encoder)
        rate = self.backbone_rate if "decoder" in direction else 1
        return direction | {"encoder": optax.tree.scale(rate, direction["encoder"])}


def _kernels(params: dict[str, Any]) -> dict[str, Any]:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)
