"""The sizes and parts of the named vision transformers."""

from typing import Literal, NamedTuple

from octjax.networks.positions import Resampling


class Layout(NamedTuple):
    blocks: int
    width: int
    heads: int
    patch: int = 16
    mlp_ratio: float = 4.0  # the MLP's hidden features, over the width
    gated: bool = False  # SwiGLU in place of GELU
    biases: Literal["qkv", "qv", ""] = "qkv"  # which of query, key and value have one
    layer_scale: bool = False
    registers: int = 0
    epsilon: float = 1e-6  # LayerNorm's
    grid: tuple[int, int] | None = None  # of learnt positions; None for the size that it is trained at
    resampling: Resampling = "antialiased"
    rotary: bool = False  # in place of learnt positions
    periods: tuple[float, ...] | None = None  # of the rotation; None for DINOv3's formula


_SMALL, _BASE, _LARGE = Layout(12, 384, 6), Layout(12, 768, 12), Layout(24, 1024, 16)
_DINOV2 = {
    "small": _SMALL,
    "base": _BASE,
    "large": _LARGE,
    "giant": Layout(40, 1536, 24, mlp_ratio=8 / 3, gated=True),
}
_DINOV3 = {
    "small": _SMALL,
    "small_plus": _SMALL._replace(gated=True),
    "base": _BASE,
    "large": _LARGE,
    "huge_plus": Layout(32, 1280, 20, gated=True),
    "7b": Layout(40, 4096, 32, mlp_ratio=2.0, gated=True),
}
LAYOUTS = {
    "vit_small": _SMALL,
    "vit_base": _BASE,
    "vit_large": _LARGE,
    "vit_huge": Layout(32, 1280, 16, patch=14),
    "vit_tiny": Layout(2, 16, 2, patch=8),  # ours, and far smaller than timm's of that name
    **{
        f"dinov2_{size}": layout._replace(patch=14, layer_scale=True, grid=(37, 37), resampling="bicubic")
        for size, layout in _DINOV2.items()
    },
    **{
        f"dinov3_{size}": layout._replace(
            biases="" if size == "7b" else "qv", layer_scale=True, registers=4, epsilon=1e-5, rotary=True
        )
        for size, layout in _DINOV3.items()
    },
}
