"""DINOv2 and DINOv3 under their authors' names. RETFound's DINOv2 weights have the former."""

import re
from typing import Any

import numpy as np

from octjax.errors import InputError
from octjax.networks.positions import rotary_periods
from octjax.networks.pretrained.checkpoint import Checkpoint, Tensors
from octjax.networks.pretrained.family import Recognised
from octjax.networks.pretrained.vit import ViTFamily, has, usual_size
from octjax.networks.pretrained.vit_timm import LAYER_SCALE, NAMES, naming

_PERIODS = "rope_embed.periods"
_CHUNK = re.compile(r"^blocks\.\d+\.(?=\d)")  # DINOv2's training names its blocks blocks.CHUNK.BLOCK


class Dinov2(ViTFamily):
    key, library = "dinov2", "DINOv2's authors"
    first_layer = "patch_embed.proj.weight"
    gated_mlp = ("mlp.w12", "mlp.w3")
    renames = NAMES | LAYER_SCALE | {r"^registers": "register_tokens"}

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, layout: str | None) -> Recognised | None:
        if naming(checkpoint.tensors) != cls.key:
            return None
        tensors = checkpoint.tensors
        unchunked = {_CHUNK.sub("blocks.", name): array for name, array in tensors.items()}
        retfound = layout == "retfound" or (not layout and "retfound" in checkpoint.path.name.lower())
        authors = "antialiased" if "register_tokens" in tensors else "offset"
        resampling, scaling = ("bicubic", "retfound") if retfound else (authors, "imagenet")
        network = cls.measure(checkpoint._replace(tensors=unchunked), "dinov2", resampling=resampling)
        size, details = usual_size(network), cls.details(tensors)
        if chunks := {match[0] for name in tensors if (match := _CHUNK.match(name))}:
            details["blocks_per_chunk"] = max(network.layout.blocks // len(chunks), 1)
        return Recognised(network, size, tensors, network.layout.patch, None, scaling, False, details)

    def name(self, path: tuple[str, ...]) -> str:
        name, per_chunk = super().name(path), self.source.get("blocks_per_chunk")
        if not (per_chunk and path[1].startswith("block")):
            return name
        return name.replace("blocks.", f"blocks.{int(path[1].removeprefix('block')) // per_chunk}.")

    def pytorch_model(self, size: tuple[int, int]) -> str:
        return "the DinoVisionTransformer of DINOv2's authors"


class Dinov3(ViTFamily):
    """Its query, key and value share one bias, and a mask that holds the key's at zero."""

    key, library = "dinov3", "DINOv3's authors"
    first_layer = "patch_embed.proj.weight"
    gated_mlp = ("mlp.w{1,2}", "mlp.w3")
    renames = NAMES | LAYER_SCALE | {r"^registers": "storage_tokens"}

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, layout: str | None) -> Recognised | None:
        if naming(checkpoint.tensors) != cls.key:
            return None
        tensors, details = checkpoint.tensors, cls.details(checkpoint.tensors)
        known: dict[str, Any] = {"biases": "qv" * has(tensors, r"qkv\.bias")}
        if _PERIODS in tensors and "norm.weight" in tensors:
            # The published periods were rounded to bfloat16, so the formula would not give them.
            known["periods"] = tuple(tensors[_PERIODS].astype(np.float32).tolist())
            known["heads"] = tensors["norm.weight"].size // (4 * len(known["periods"]))
        network = cls.measure(checkpoint, "dinov3", **known)
        details |= {"local_cls_norm": True} if has(tensors, r"^local_cls_norm\.") else {}
        size = usual_size(network)
        return Recognised(network, size, tensors, network.layout.patch, None, "imagenet", False, details)

    def pytorch_model(self, size: tuple[int, int]) -> str:
        return "the DinoVisionTransformer of DINOv3's authors"

    def to_pytorch(self, variables: dict[str, Any]) -> Tensors:
        tensors, layout = super().to_pytorch(variables), self.network.layout
        width = tensors["cls_token"].size
        for block in [name.removesuffix("q_bias") for name in tensors if name.endswith("q_bias")]:
            query, value = tensors.pop(block + "q_bias"), tensors.pop(block + "v_bias")
            tensors[block + "qkv.bias"] = np.concatenate([query, np.zeros_like(query), value])
            tensors[block + "qkv.bias_mask"] = np.repeat(np.array([1, 0, 1], np.float32), width)
        if self.source.get("local_cls_norm"):  # only pretraining reads it, so it goes back as the other norm
            tensors |= {f"local_cls_norm.{part}": tensors[f"norm.{part}"] for part in ("weight", "bias")}
        periods = layout.periods or rotary_periods(width // layout.heads)
        return tensors | {_PERIODS: np.array(periods, np.float32)}

    def from_pytorch(self, tensors: Tensors, expected: dict[str, Any]) -> dict[str, Any]:
        biases: Tensors = {}
        for block in [name.removesuffix("qkv.bias") for name in tensors if name.endswith("qkv.bias")]:
            query, key, value = np.split(tensors[block + "qkv.bias"] * tensors[block + "qkv.bias_mask"], 3)
            if key.any():
                raise InputError(
                    f"{block}qkv.bias_mask does not hold the key's bias at zero, as DINOv3's does.",
                    "unsupported-weights",
                )
            biases |= {block + "q_bias": query, block + "v_bias": value}
        return super().from_pytorch(tensors | biases, expected)
