"""ViT, DINOv2 and DINOv3 under timm's names. MAE, DINO and the first RETFound use them too."""

import re
from typing import Any, ClassVar

import numpy as np

from octjax.augment import Preprocessing
from octjax.networks.pretrained import configs
from octjax.networks.pretrained.checkpoint import Checkpoint, Tensors
from octjax.networks.pretrained.family import Recognised
from octjax.networks.pretrained.vit import ViTFamily, has, pair, usual_size
from octjax.networks.vit import ViT
from octjax.networks.vit_layouts import LAYOUTS

NAMES = {
    r"^block": "blocks.",
    r"\.(qkv|proj|[qv]_bias)\b": r".attn.\1",
    r"^patches": "patch_embed.proj",
    r"^positions": "pos_embed",
    r"^class_token": "cls_token",
}
LAYER_SCALE = {r"\.scale(\d)": r".ls\1.gamma"}
_SETTINGS = {"depth": "blocks", "embed_dim": "width", "num_heads": "heads", "reg_tokens": "registers"}
_MEASURED = ("patch_size", "mlp_ratio", "init_values", "qkv_bias", "no_embed_class")
_ARGUMENTS = (*_SETTINGS, *_MEASURED, "img_size", "global_pool")
_FIXED_SIZE = ("vit_small", "vit_base", "vit_large", "vit_tiny")


def naming(tensors: Tensors) -> str | None:
    """Tells apart the four namings whose blocks are `blocks.N`."""
    if not has(tensors, f"^{TimmViTs.landmark}"):
        return None
    if has(tensors, r"^storage_tokens|^rope_embed|bias_mask$"):
        return "dinov3"
    if has(tensors, r"gamma_\d$") and "pos_embed" not in tensors and not has(tensors, "relative_position"):
        return "timm_dinov3"
    authors = r"^mask_token|^register_tokens|\.w12\.|^blocks\.\d+\.\d"
    return "dinov2" if has(tensors, r"\.ls\d\.") and has(tensors, authors) else "timm"


class TimmViTs(ViTFamily):
    first_layer = "patch_embed.proj.weight"
    landmark = r"blocks\.\d+\.(\d+\.)?(attn|norm1)\."
    renames = NAMES | LAYER_SCALE | {r"^registers": "reg_token"}

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, layout: str | None) -> Recognised | None:
        if naming(tensors := checkpoint.tensors) != "timm":
            return None
        config, scaled = configs.read_timm_config(checkpoint, _ARGUMENTS), has(tensors, r"\.ls\d\.")
        likely = "retfound" if "mask_token" in tensors and not config else None
        tensors = {name: x for name, x in tensors.items() if name != "mask_token"}  # that of MAE's decoder
        tensors = _with_fresh_norm(tensors) if (layout or likely) == "retfound" and not scaled else tensors
        dinov2 = scaled and cls.first_layer in tensors and tensors[cls.first_layer].shape[-1:] == (14,)
        dinov2 = "dinov2" in config.architecture if config else dinov2
        known = {"layer_scale": scaled, "biases": "qkv" if has(tensors, r"qkv\.bias") else ""}
        known |= {"resampling": "antialiased", **_described(config)}
        network = cls.measure(checkpoint._replace(tensors=tensors), "dinov2" if dinov2 else "vit", **known)
        count = tensors["pos_embed"].shape[-2] if "pos_embed" in tensors else 0
        if config:
            grid = [
                side // network.layout.patch for side in pair(config.arguments.get("img_size", config.size))
            ]
            network = network.with_changes(grid=tuple(grid)) if count - np.prod(grid) in (0, 1) else network
        details = configs.timm_details(config)
        details |= {"no_embed_class": True} if count == np.prod(network.layout.grid) else {}
        size, multiple = usual_size(network), network.layout.patch
        stock = network.with_changes(grid=None)
        if stock == ViT(stock.architecture) and stock.architecture in _FIXED_SIZE:
            network, multiple = stock, None  # as in every release, so that their features stay
        network = network.clone(mean_pool="fc_norm.weight" in tensors)
        configs.check_timm_pooling(checkpoint, config, "avg" if network.mean_pool else "token")
        recorded, scaling = config and config.scaling, "imagenet" if dinov2 else likely
        return Recognised(network, size, tensors, multiple, recorded, scaling, True, details)

    def name(self, path: tuple[str, ...]) -> str:
        return "fc_" * (self.network.mean_pool and path[1] == "norm") + super().name(path)

    def pytorch_model(self, size: tuple[int, int]) -> str | None:
        network, layout = self.network, self.network.layout
        if layout.rotary or layout.resampling != "antialiased":
            return None
        size = (layout.grid[0] * layout.patch, layout.grid[1] * layout.patch) if layout.grid else size
        more = {
            "mlp_ratio": layout.mlp_ratio != 4 and layout.mlp_ratio * (1 + layout.gated),
            "mlp_layer": layout.gated and "timm.layers.SwiGLUPacked, act_layer=torch.nn.SiLU",
            "qkv_bias": not layout.biases and "False",
            "init_values": layout.layer_scale and 1.0,
            "reg_tokens": layout.registers,
            "no_embed_class": self.source.get("no_embed_class"),
            "dynamic_img_size": bool(layout.grid),
        }
        return (
            f"timm.models.VisionTransformer(img_size={tuple(size)}, patch_size={layout.patch}, "
            f"embed_dim={layout.width}, depth={layout.blocks}, num_heads={layout.heads}, "
            + "".join(f"{name}={value}, " for name, value in more.items() if value)
            + f"global_pool={'avg' if network.mean_pool else 'token'!r}, num_classes=0)"
        )

    def configs(self, preprocessing: Preprocessing) -> dict[str, Any]:
        layout, pool = self.network.layout, "avg" if self.network.mean_pool else "token"
        size = [patches * layout.patch for patches in layout.grid] if layout.grid else preprocessing.size
        arguments = {"img_size": size, "dynamic_img_size": True, "global_pool": pool}
        return configs.timm_configs(self.source, preprocessing, **arguments)


class TimmDinov3(ViTFamily):
    key = "timm_dinov3"
    first_layer = "patch_embed.proj.weight"
    gated_mlp = ("mlp.fc1_{g,x}", "mlp.fc2")
    renames: ClassVar[dict[str, str]] = NAMES | {r"\.scale(\d)": r".gamma_\1", r"^registers": "reg_token"}

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, layout: str | None) -> Recognised | None:
        if naming(tensors := checkpoint.tensors) != cls.key:
            return None
        config, biases = configs.read_timm_config(checkpoint, _ARGUMENTS), "qv" * has(tensors, "[qv]_bias")
        network = cls.measure(checkpoint, "dinov3", biases=biases, **_described(config))
        # timm takes the mean of the normalised patch tokens unless told otherwise.
        if not (config and config.arguments.get("global_pool") == "token"):
            configs.check_timm_pooling(checkpoint, config, "avg")
            network = network.clone(mean_pool=True, norm_before_pool=True)
        size, recorded, details = usual_size(network), config and config.scaling, configs.timm_details(config)
        return Recognised(network, size, tensors, network.layout.patch, recorded, "imagenet", True, details)

    def pytorch_model(self, size: tuple[int, int]) -> str:
        return "timm's DINOv3"

    def configs(self, preprocessing: Preprocessing) -> dict[str, Any]:
        pool = "avg" if self.network.mean_pool else "token"
        return configs.timm_configs(self.source, preprocessing, global_pool=pool)


def _described(config: configs.TimmConfig | None) -> dict[str, Any]:
    """Returns the fields of the layout that timm's name for the model, and its arguments, settle."""
    if config is None:
        return {}
    size = re.findall(r"_(\w+)_patch", config.architecture)[0]
    kind = "".join(re.findall(r"dinov\d", config.architecture)) or "vit"
    stock = LAYOUTS["vit_small"]._replace(width=192, heads=3) if size == "tiny" else LAYOUTS[f"{kind}_{size}"]
    named = {"blocks": stock.blocks, "width": stock.width, "heads": stock.heads}
    named |= {"registers": 4} if "reg4" in config.architecture else {}
    return named | {
        field: config.arguments[key] for key, field in _SETTINGS.items() if key in config.arguments
    }


def _with_fresh_norm(tensors: Tensors) -> Tensors:
    """RETFound pools the patch tokens into a new LayerNorm. Only its fine-tuned files hold that one."""
    if "fc_norm.weight" in tensors or "norm.weight" not in tensors:
        return tensors
    kept = {name: array for name, array in tensors.items() if name not in ("norm.weight", "norm.bias")}
    ones = np.ones_like(tensors["norm.weight"])
    return {**kept, "fc_norm.weight": ones, "fc_norm.bias": np.zeros_like(ones)}
