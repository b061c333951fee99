"""ViT, DINOv2 and DINOv3 under the names that Transformers saves them with."""

import re
from typing import Any, ClassVar

import numpy as np

from octjax.augment import Preprocessing
from octjax.networks.positions import rotary_periods
from octjax.networks.pretrained import configs
from octjax.networks.pretrained.checkpoint import Checkpoint, Tensors
from octjax.networks.pretrained.family import Recognised
from octjax.networks.pretrained.vit import ViTFamily, has, pair, usual_size

_SETTINGS = {  # a layout's fields, by their keys in a config
    "num_hidden_layers": "blocks",
    "hidden_size": "width",
    "num_attention_heads": "heads",
    "layer_norm_eps": "epsilon",
    "num_register_tokens": "registers",
}
_TOKENS = {
    r"^class_token": "embeddings.cls_token",
    r"^positions": "embeddings.position_embeddings",
    r"^registers": "embeddings.register_tokens",
    r"\.scale(\d)": r".layer_scale\1.lambda1",
}
_OLDER_NAMES = _TOKENS | {
    r"^patches": "embeddings.patch_embeddings.projection",
    r"^block": "encoder.layer.",
    r"\.qkv\.": ".attention.attention.{query,key,value}.",
    r"\.proj\.": ".attention.output.dense.",
    r"^norm": "layernorm",
}
_ATTENTION_IN_MEMORY = {
    r"attention\.q_proj": "attention.attention.query",
    r"attention\.k_proj": "attention.attention.key",
    r"attention\.v_proj": "attention.attention.value",
    r"attention\.o_proj": "attention.output.dense",
}


class TransformersFamily(ViTFamily):
    library = "Transformers"
    landmark = r"embeddings\.(cls_token|patch_embeddings\.)"
    mask_token = "embeddings.mask_token"
    kind: ClassVar[str]
    models: ClassVar[dict[str, str]]
    """The library's classes, by `model_type`."""
    in_memory: ClassVar[dict[str, str]]
    """Turns the names of a `state_dict()` of Transformers 5 into those that `save_pretrained` writes."""

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, layout: str | None) -> Recognised | None:
        if not has(checkpoint.tensors, f"^{cls.landmark}") or cls.kind != _kind(checkpoint.tensors):
            return None
        gated = cls.kind == "dinov3" and has(checkpoint.tensors, "gate_proj")
        required = {"model_type": tuple(cls.models), "hidden_act": ("silu" if gated else "gelu",)}
        config = configs.read_transformers_config(checkpoint, required)
        renamed, details = cls.renamed(checkpoint.tensors), cls.details(checkpoint.tensors)
        tensors = dict(checkpoint.tensors)
        tensors |= {saved: np.concatenate(list(map(tensors.pop, names))) for saved, names in renamed.items()}
        details |= {"in_memory": renamed} if renamed else {}
        known = {field: config[key] for key, field in _SETTINGS.items() if key in config}
        if "image_size" in config and cls.kind != "dinov3":
            sizes = zip(pair(config["image_size"]), pair(config["patch_size"]), strict=True)
            known["grid"] = tuple(side // patch for side, patch in sizes)
        network = cls.measure(checkpoint._replace(tensors=tensors), cls.kind, **cls.settings(tensors) | known)
        details |= {key: config[key] for key in ("mlp_ratio", "rope_theta") if key in config}
        if details.get("rope_theta", 100) != 100:
            features = network.layout.width // network.layout.heads
            network = network.with_changes(periods=rotary_periods(features, details["rope_theta"]))
        details |= {"pooler": True} if has(tensors, r"^pooler\.") else {}
        recorded, plain = configs.read_transformers_scaling(checkpoint), cls.kind == "vit"
        size, scaling = usual_size(network), "inception" if plain else "imagenet"
        return Recognised(network, size, tensors, network.layout.patch, recorded, scaling, plain, details)

    @classmethod
    def renamed(cls, tensors: Tensors) -> dict[str, list[str]]:
        """Returns, by its saved name, the parts of each tensor that has another name in memory."""
        found: dict[str, list[str]] = {}
        for name in sorted(tensors):
            saved = name
            for pattern, replacement in cls.in_memory.items():
                saved = re.sub(pattern, replacement, saved)
            if saved != name:
                found.setdefault(saved, []).append(name)
        return found

    def as_state_dict(self, tensors: Tensors) -> Tensors:
        restored: Tensors = {}
        for saved, array in tensors.items():
            names = self.source.get("in_memory", {}).get(saved, [saved])
            restored |= dict(zip(names, np.split(array, len(names)), strict=True))
        return restored

    @classmethod
    def settings(cls, tensors: Tensors) -> dict[str, Any]:
        """Returns the fields of the layout that follow from the library and from the names."""
        return {"biases": "qkv" if has(tensors, r"(query|key|value)\.bias") else "", "resampling": "bicubic"}

    def config(self) -> dict[str, Any]:
        """Returns the keys of `config.json` that are this model's own."""
        raise NotImplementedError

    def configs(self, preprocessing: Preprocessing) -> dict[str, Any]:
        layout = self.network.layout
        config = {key: getattr(layout, field) for key, field in _SETTINGS.items()} | self.config()
        if layout.grid:
            height, width = (patches * layout.patch for patches in layout.grid)
            config |= {"image_size": height if height == width else (height, width)}
            config |= {"qkv_bias": layout.biases == "qkv"}
        config |= {"patch_size": layout.patch, "architectures": [self.models[config["model_type"]]]}
        return configs.transformers_configs(config, preprocessing)

    def pytorch_model(self, size: tuple[int, int]) -> str:
        return f"transformers.{self.models[self.config()['model_type']]}"

    def hidden_features(self) -> int:
        return round(self.network.layout.mlp_ratio * self.network.layout.width)


class TransformersViTs(TransformersFamily):
    key, kind, models = "transformers_vit", "vit", {"vit": "ViTModel"}
    first_layer = "embeddings.patch_embeddings.projection.weight"
    mlp = ("intermediate.dense", "output.dense")
    renames = _OLDER_NAMES | {r"\.norm1": ".layernorm_before", r"\.norm2": ".layernorm_after"}
    in_memory = _ATTENTION_IN_MEMORY | {r"^layers": "encoder.layer", "mlp.fc1": mlp[0], "mlp.fc2": mlp[1]}

    @classmethod
    def settings(cls, tensors: Tensors) -> dict[str, Any]:
        return super().settings(tensors) | {"epsilon": 1e-12}

    def config(self) -> dict[str, Any]:
        return {"model_type": "vit", "hidden_act": "gelu", "intermediate_size": self.hidden_features()}

    def to_pytorch(self, variables: dict[str, Any]) -> Tensors:
        """The pooler is a head on the class token. One that came in goes back as the identity."""
        tensors = super().to_pytorch(variables)
        if not self.source.get("pooler"):
            return tensors
        identity = np.eye(tensors["embeddings.cls_token"].size, dtype=np.float32)
        return tensors | {"pooler.dense.weight": identity, "pooler.dense.bias": 0 * identity[0]}


class TransformersDinov2(TransformersFamily):
    key, kind = "transformers_dinov2", "dinov2"
    models: ClassVar[dict[str, str]] = {
        "dinov2": "Dinov2Model",
        "dinov2_with_registers": "Dinov2WithRegistersModel",
    }
    first_layer = "embeddings.patch_embeddings.projection.weight"
    gated_mlp = ("mlp.weights_in", "mlp.weights_out")
    renames = _OLDER_NAMES
    in_memory = _ATTENTION_IN_MEMORY | {"mlp.(gate|up)_proj": gated_mlp[0], "mlp.down_proj": gated_mlp[1]}

    @classmethod
    def settings(cls, tensors: Tensors) -> dict[str, Any]:
        return super().settings(tensors) | ({"resampling": "antialiased"} if has(tensors, "register") else {})

    def config(self) -> dict[str, Any]:
        layout = self.network.layout
        return {
            "model_type": "dinov2_with_registers" if layout.resampling == "antialiased" else "dinov2",
            "hidden_act": "gelu",
            "mlp_ratio": self.source.get("mlp_ratio", 4 if layout.gated else round(layout.mlp_ratio)),
            "use_swiglu_ffn": layout.gated,
            "use_mask_token": "mask_token" in self.source,
        }


class TransformersDinov3(TransformersFamily):
    key, kind, models = "transformers_dinov3", "dinov3", {"dinov3_vit": "DINOv3ViTModel"}
    first_layer = "embeddings.patch_embeddings.weight"
    mlp, gated_mlp = ("mlp.up_proj", "mlp.down_proj"), ("mlp.{gate,up}_proj", "mlp.down_proj")
    renames = _TOKENS | {
        r"^patches": "embeddings.patch_embeddings",
        r"^block": "layer.",
        r"\.qkv\.": ".attention.{q,k,v}_proj.",
        r"\.([qv])_bias": r".attention.\1_proj.bias",
        r"\.proj\.": ".attention.o_proj.",
    }
    in_memory: ClassVar[dict[str, str]] = {r"^model\.layer": "layer"}

    @classmethod
    def settings(cls, tensors: Tensors) -> dict[str, Any]:
        some = "qv" if has(tensors, r"[qv]_proj\.bias") else ""
        return {"biases": "qkv" if has(tensors, r"k_proj\.bias") else some}

    def config(self) -> dict[str, Any]:
        layout = self.network.layout
        return {
            "model_type": "dinov3_vit",
            "hidden_act": "silu" if layout.gated else "gelu",
            "intermediate_size": self.hidden_features(),
            "use_gated_mlp": layout.gated,
            "rope_theta": self.source.get("rope_theta", 100.0),
            **{f"{part}_bias": part[0] in layout.biases for part in ("query", "key", "value")},
        }

    def to_pytorch(self, variables: dict[str, Any]) -> Tensors:
        none = np.zeros((1, 0, self.network.layout.width), np.float32)
        return {"embeddings.register_tokens": none} | super().to_pytorch(variables)


def _kind(tensors: Tensors) -> str:
    if has(tensors, r"^(model\.)?layer\.\d"):
        return "dinov3"
    return "dinov2" if has(tensors, "layer_scale") else "vit"
