"""Vision transformers: the plain one (Dosovitskiy et al.), DINOv2 (Oquab et al.), DINOv3 (Siméoni et al.)."""

import math
from collections.abc import Container
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from octjax.errors import BadConfig, InputError
from octjax.networks import vit_parts
from octjax.networks.backbone import Adjustable, FeatureMap, Images, Pooled
from octjax.networks.kernels import flat, merged
from octjax.networks.kernels.attention import attend, evenly_long
from octjax.networks.layers import parameter_dtype, recomputed
from octjax.networks.positions import Angles, resample, rotary_angles, rotary_periods, rotate
from octjax.networks.vit_layouts import LAYOUTS, Layout
from octjax.runtime.variants import Variants

Tokens = Float[Array, "batch tokens width"]
_NORMAL = nn.initializers.normal(0.02)
_EMBEDDING = ("patches", "positions", "class_token", "class_position", "registers")


class Midway(struct.PyTreeNode):
    """Images that have passed a ViT's first blocks. It takes this in their place, and runs the rest."""

    tokens: dict[int, Tokens]  # by the number of blocks passed
    grid: tuple[int, int] = struct.field(pytree_node=False)


class _Product(nn.Module):
    """It is a layer, so that `activations_stay` brings sharded weights to it."""

    dtype: DTypeLike

    def __call__(self, x: Array, y: Array, axes: str) -> Array:
        exact = parameter_dtype(self.dtype)
        return jnp.einsum(axes, x.astype(self.dtype), y.astype(self.dtype), preferred_element_type=exact)


class Block(nn.Module):
    """Attention and then an MLP, each after a LayerNorm and added to its input."""

    layout: Layout
    dtype: DTypeLike
    variants: Variants
    tokens: int  # any after these are padding
    class_token_only: bool = False  # where nothing reads the other tokens' outputs

    @nn.compact
    def __call__(self, x: Tokens, angles: Angles | None) -> Float[Array, "batch outputs width"]:
        if self.merges:  # The padding stays from block to block, which saves copies for cuDNN.
            x, angles = merged.stored(evenly_long(x)), None if angles is None else evenly_long(angles, 0)
        attended = self._attention(x if self.merges else x[:, : self.tokens], angles)
        x = x[:, : attended.shape[1]] + self._projected("proj", "scale1", attended, x.shape[-1])
        return x + self._projected("fc2", "scale2", self._hidden(x), x.shape[-1])

    @property
    def merges(self) -> bool:
        return "merged_layers" in self.variants and not self.class_token_only

    @nn.nowrap
    def _attention(self, x: Tokens, angles: Angles | None) -> Array:
        width, fused = x.shape[-1], "fused_attention" in self.variants and not self.class_token_only
        qkv = _dense(self, "qkv", 3 * width, use_bias=self.layout.biases == "qkv")
        normalised, asking = self._normalised("norm1", x), 1 if self.class_token_only else None
        if self.class_token_only and angles is None and self.layout.biases == "qkv":
            return self._attended_by_class_token(qkv, normalised)
        if isinstance(qkv, merged.MergedDense):
            query, key, value = qkv.in_parts(normalised, 3)
        elif isinstance(qkv, flat.FlatDense):
            query, key, value = qkv.in_parts(normalised[:, :asking], normalised, normalised)
        else:
            query, key, value = jnp.split(qkv(normalised), 3, axis=-1)
        if self.layout.biases == "qv":
            q, v = (_parameter(self, f"{part}_bias", (width,), nn.initializers.zeros) for part in "qv")
            query, value = (y + bias.astype(y.dtype)[None, None] for y, bias in ((query, q), (value, v)))
        query, key, value = (
            y.reshape(*y.shape[:2], self.layout.heads, -1) for y in (query[:, :asking], key, value)
        )
        if angles is not None:
            query, key = rotate(query, angles), rotate(key, angles)
        if "flat_products" in self.variants:
            return jax.lax.collapse(flat.attend(query, key, value, self.dtype), 2)
        return jax.lax.collapse(attend(query, key, value, fused=fused, tokens=self.tokens), 2)

    @nn.nowrap
    def _attended_by_class_token(self, qkv: nn.Module, x: Tokens) -> Float[Array, "batch 1 width"]:
        """With one query, no token needs a key or a value: q·(Kx) = (Kᵀq)·x, and Σ a·(Vx) = V(Σ a·x)."""
        query, features = jnp.split(qkv(x[:, :1]), 3, axis=-1)[0], x.shape[-1] // self.layout.heads
        # A mask picks each head's features, as a kernel that is sharded cannot be cut into heads in place.
        own = jnp.eye(self.layout.heads, dtype=x.dtype).repeat(features, axis=1)[None]
        _, keys, values = jnp.split(qkv.variables["params"]["kernel"], 3, axis=1)
        bias = jnp.split(qkv.variables["params"]["bias"], 3)[2]  # That of the keys cancels in the softmax.
        product = _Product(self.dtype)
        asked = product(own * query * features**-0.5, keys, "bhd,wd->bhw")
        mixed = product(jax.nn.softmax(product(asked, x, "bhw,btw->bht")), x, "bht,btw->bhw")
        return (own * product(mixed, values, "bhw,wd->bhd")).sum(axis=1, keepdims=True) + bias[None, None]

    @nn.nowrap
    def _hidden(self, x: Tokens) -> Tokens:
        features, normalised = round(self.layout.mlp_ratio * x.shape[-1]), self._normalised("norm2", x)
        if self.layout.gated:
            gate, hidden = jnp.split(_dense(self, "fc1", 2 * features)(normalised), 2, axis=-1)
            return nn.silu(gate) * hidden
        hidden = _dense(self, "fc1", features)(normalised)
        return merged.gelu(hidden) if self.merges and hidden.dtype == jnp.bfloat16 else _gelu(hidden)

    @nn.nowrap
    def _normalised(self, name: str, x: Tokens) -> Any:
        if self.merges:
            return merged.MergedNorm(self.layout.epsilon, self.dtype, name=name)(x)
        return _layer_norm(self, name)(x)

    @nn.nowrap
    def _projected(self, name: str, scale: str, x: Tokens, width: int) -> Tokens:
        """A dense layer, and any LayerScale (Touvron et al.)."""
        layer = _dense(self, name, width)
        if not self.layout.layer_scale:
            return layer(x)
        gain = _parameter(self, scale, (width,), nn.initializers.ones)
        return layer(x, gain) if isinstance(layer, merged.MergedDense) else layer(x) * gain[None, None]


class ViT(Adjustable):
    """Its pooled features are the normalised class token or, with `mean_pool`, the mean patch token.

    That mean is taken before the last LayerNorm, as MAE does, or with `norm_before_pool` after it.
    """

    mean_pool: bool = False
    norm_before_pool: bool | None = None

    layouts = LAYOUTS
    fine_tuning_layer_decay = 0.75
    cpu_variant = "flat_products"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width and self.width % self.layout.heads:
            raise BadConfig(
                f"{self.architecture} has {self.layout.heads} attention heads, so its width must be a "
                f"multiple of that, unlike {self.width}."
            )

    def forward_features(self, images: Images, groups: int = 1) -> FeatureMap:
        return self._encode(images, (self.layout.blocks,))[1][0]

    def forward_pooled(self, images: Images, groups: int = 1) -> Pooled:
        return self._encode(images, ())[0]

    def forward_intermediates(self, images: Images, groups: int = 1) -> tuple[Pooled, list[FeatureMap]]:
        """Returns the pooled features, and the maps at each sixth of the depth but the first."""
        return self._encode(images, self._intermediate_depths)

    @nn.compact
    def midway(self, images: Images, blocks: int) -> Midway:
        """Runs the first `blocks`, and keeps what the rest of the network and any readout need of them."""
        grid, read = self._grid(images), self._intermediate_depths if self.readout else ()
        tokens, angles = [self._tokens(images, *grid)], self._angles(*grid)
        for number in range(blocks):
            tokens.append(self._block(number, grid)(tokens[-1], angles))
        return Midway({depth: x for depth, x in enumerate(tokens) if depth == blocks or depth in read}, grid)

    @property
    def _intermediate_depths(self) -> set[int]:
        return {math.ceil(self.layout.blocks * sixths / 6) for sixths in range(2, 7)}

    @nn.compact
    def _encode(self, images: Images | Midway, depths: Container[int]) -> tuple[Pooled, list[FeatureMap]]:
        """Returns the pooled features, and the patches after so many blocks, through the last LayerNorm."""
        layout = self.layout
        if not isinstance(images, Midway):
            images = Midway({0: self._tokens(images, *(grid := self._grid(images)))}, grid)
        (rows, columns), passed = images.grid, max(images.tokens)
        x, angles = images.tokens[passed], self._angles(rows, columns)
        norm, leading = _layer_norm(self, "norm"), 1 + layout.registers
        patches = slice(leading, leading + rows * columns)

        def as_map(x: Tokens) -> FeatureMap:
            return norm(x[:, patches]).reshape(len(x), rows, columns, -1)

        maps = [as_map(images.tokens[depth]) for depth in range(1, passed + 1) if depth in depths]
        for depth in range(passed + 1, layout.blocks + 1):
            only_class = depth == layout.blocks and depth not in depths and not self.mean_pool
            x = self._block(depth - 1, images.grid, only_class)(x, angles)
            if depth in depths:
                maps.append(as_map(x))
        if not self.mean_pool:
            return norm(x[:, 0]), maps
        x = x[:, patches]
        return norm(x).mean(axis=1) if self.norm_before_pool else norm(x.mean(axis=1)), maps

    @nn.nowrap
    def _block(self, number: int, grid: tuple[int, int], class_token_only: bool = False) -> Block:
        block, tokens = recomputed(Block, self.remat), 1 + self.layout.registers + math.prod(grid)
        return block(self.layout, self.dtype, self.variants, tokens, class_token_only, name=f"block{number}")

    @nn.compact
    def pooled_parts(self, images: Images) -> tuple[FeatureMap, Pooled]:
        layout, params, (rows, columns) = self.layout, self.variables["params"], self._grid(images)
        tokens, angles = [self._tokens(images, rows, columns)], self._angles(rows, columns)
        for number in range(layout.blocks):
            tokens.append(self._block(number, (rows, columns))(tokens[-1], angles)[:, : tokens[0].shape[1]])
        if self.mean_pool:
            parts = vit_parts.of_mean(tokens[-1], params, layout, bool(self.norm_before_pool))
        else:
            parts = vit_parts.of_class_token(tokens[:-1], angles, params, layout)
        leading = 1 + layout.registers
        return parts[:, leading:].reshape(len(images), rows, columns, -1), parts[:, :leading].sum(axis=1)

    @nn.nowrap
    def _grid(self, images: Images) -> tuple[int, int]:
        rows, columns = (max(round(side / self.layout.patch), 1) for side in images.shape[1:3])
        return rows, columns

    @nn.nowrap
    def _tokens(self, images: Images, rows: int, columns: int) -> Tokens:
        """Returns the class token, any registers, and the patches of images resized to whole patches."""
        layout, batch, width = self.layout, len(images), self.layout.width
        # The tokens between blocks are sums of many terms, so they stay at least float32.
        exact, patch = parameter_dtype(self.dtype), layout.patch
        images = jax.image.resize(images, (batch, rows * patch, columns * patch, images.shape[3]), "linear")
        how: dict[str, Any] = {"dtype": self.dtype, "param_dtype": exact}
        how["conv_general_dilated"] = merged.by_patches if "merged_layers" in self.variants else None
        embed = nn.Conv(width, (patch, patch), patch, name="patches", **how)
        x = embed(images).astype(exact)
        if not layout.rotary:
            learnt = (*(layout.grid or (rows, columns)), width)
            learnt = learnt if self.is_initializing() else self.get_variable("params", "positions").shape
            x += resample(_parameter(self, "positions", learnt), (rows, columns), layout.resampling)[None]
        leading = _parameter(self, "class_token", (width,))[None]
        if layout.grid:  # kept apart, so that an export can give back the tensors that came in
            leading = leading + _parameter(self, "class_position", (width,))[None]
        if layout.registers:
            leading = jnp.concatenate([leading, _parameter(self, "registers", (layout.registers, width))])
        leading = jnp.broadcast_to(leading, (batch, *leading.shape))
        return jnp.concatenate([leading, x.reshape(batch, rows * columns, width)], axis=1)

    @nn.nowrap
    def _angles(self, rows: int, columns: int) -> Angles | None:
        layout = self.layout
        if not layout.rotary:
            return None
        periods = layout.periods or rotary_periods(layout.width // layout.heads)
        return rotary_angles((rows, columns), periods, 1 + layout.registers)

    @nn.nowrap
    def depth(self, name: str) -> int:
        layers = {f"block{block}": block + 1 for block in range(self.layout.blocks)}
        return 0 if name in _EMBEDDING else layers.get(name, len(layers) + 1)

    @property
    def gains_by_cpu_bfloat16(self) -> bool:
        return self.layout.width >= 384  # narrower ones are untimed

    @property
    def size_multiple(self) -> int:
        return self.layout.patch

    @nn.nowrap
    def check_size(self, size: tuple[int, int]) -> None:
        if size[0] % (patch := self.layout.patch) or size[1] % patch:
            raise InputError(
                f"{self.architecture} cuts images into patches of {patch} pixels, so their height and width "
                f"must be multiples of {patch}, unlike {size[0]}×{size[1]}. Set config.views.size.",
                "input-size",
            )

    @nn.nowrap
    def resize_variables(self, variables: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
        """Interpolates the positions, as timm does. A layout's own grid is kept, and resampled when used."""
        params, layout = variables["params"], self.layout
        if layout.grid or layout.rotary:
            return variables
        grid = (size[0] // layout.patch, size[1] // layout.patch)
        positions = jax.device_get(resample(params["positions"], grid, layout.resampling))
        return variables | {"params": params | {"positions": positions}}


def _gelu(x: Array) -> Array:
    """The exact GELU, by erf as in PyTorch. JAX's takes erfc, which costs a CPU a tenth of the MLP's time."""
    exact = x.astype(parameter_dtype(x.dtype))
    return (0.5 * exact * (1 + jax.lax.erf(exact * math.sqrt(0.5)))).astype(x.dtype)


def _parameter(parent: Any, name: str, shape: tuple[int, ...], initializer: Any = _NORMAL) -> Array:
    return parent.param(name, initializer, shape, parameter_dtype(parent.dtype))


def _dense(parent: Block, name: str, features: int, use_bias: bool = True) -> nn.Module:
    if parent.merges:
        return merged.MergedDense(features, use_bias, parent.dtype, _NORMAL, name=name)
    if "flat_products" in parent.variants:
        return flat.FlatDense(features, use_bias, parent.dtype, _NORMAL, name=name)
    exact = parameter_dtype(parent.dtype)
    return nn.Dense(features, use_bias, parent.dtype, exact, kernel_init=_NORMAL, name=name)


def _layer_norm(parent: Any, name: str) -> nn.LayerNorm:
    # The fast variance cancels badly on the few very large activations that trained ViTs have.
    exact = parameter_dtype(parent.dtype)
    return nn.LayerNorm(parent.layout.epsilon, param_dtype=exact, use_fast_variance=False, name=name)
