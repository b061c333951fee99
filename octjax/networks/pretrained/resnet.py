"""ResNets under torchvision's names, which timm, SimCLR and RadImageNet use too, and under Transformers'."""

import re
from typing import Any, ClassVar

from octjax.augment import Preprocessing
from octjax.errors import InputError
from octjax.networks.pretrained import configs
from octjax.networks.pretrained.checkpoint import Checkpoint, Tensors
from octjax.networks.pretrained.family import Family, Recognised
from octjax.networks.resnet import LAYOUTS, ResNet

TORCHVISION_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_SEQUENCE = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
_SIZE = (224, 224)


class ResNets(Family):
    backbone = ResNet
    first_layer = "conv1.weight"
    landmark = r"(layer\d|backbone\.[4-7])\.\d+\.(conv|bn)\d"
    renames: ClassVar[dict[str, str]] = {
        r"^layer(\d)_": r"layer\1.",
        r"downsample_conv": "downsample.0",
        r"downsample_bn": "downsample.1",
    }

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, layout: str | None) -> Recognised | None:
        tensors = {_unsequenced(name): array for name, array in checkpoint.tensors.items()}
        if not (nearest := _nearest(tensors, r"layer\d\.\d+", "conv3.weight", layout)):
            return None
        likely = "simclr" if checkpoint.prefix == "state_dict/" else "imagenet"
        likely = likely if tensors.keys() == checkpoint.tensors.keys() else "radimagenet"
        config = configs.read_timm_config(checkpoint, ["global_pool"])
        configs.check_timm_pooling(checkpoint, config, "avg")
        size, recorded = (config.size, config.scaling) if config else (_SIZE, None)
        details = configs.timm_details(config)
        return Recognised(ResNet(nearest), size, tensors, None, recorded, likely, True, details)

    def pytorch_model(self, size: tuple[int, int]) -> str | None:
        name = self.network.architecture
        stock = name in TORCHVISION_RESNETS and self.network.layout.width == LAYOUTS[name].width
        return f"timm.create_model({name!r}, num_classes=0)" if stock else None

    def configs(self, preprocessing: Preprocessing) -> dict[str, Any]:
        return configs.timm_configs(self.source, preprocessing)


class TransformersResNets(Family):
    backbone = ResNet
    key, library = "transformers_resnet", "Transformers"
    first_layer = "embedder.embedder.convolution.weight"
    landmark = r"embedder\.embedder\.|encoder\.stages\.\d+\.layers\.\d+\.layer\."
    renames: ClassVar[dict[str, Any]] = {
        r"^conv1": "embedder.embedder.convolution",
        r"^bn1": "embedder.embedder.normalization",
        r"^layer(\d)_": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers.",
        r"\.conv(\d)": lambda match: f".layer.{int(match[1]) - 1}.convolution",
        r"\.bn(\d)": lambda match: f".layer.{int(match[1]) - 1}.normalization",
        r"downsample_conv": "shortcut.convolution",
        r"downsample_bn": "shortcut.normalization",
    }
    required: ClassVar[dict[str, tuple[Any, ...]]] = {
        "model_type": ("resnet",),
        "hidden_act": ("relu",),
        "downsample_in_first_stage": (False,),
        "downsample_in_bottleneck": (False,),
    }

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, layout: str | None) -> Recognised | None:
        block, third = r"encoder\.stages\.\d+\.layers\.\d+", "layer.2.convolution.weight"
        if not (nearest := _nearest(checkpoint.tensors, block, third, layout)):
            return None
        network = ResNet(nearest)
        if config := configs.read_transformers_config(checkpoint, cls.required):
            bottleneck, width = config["layer_type"] == "bottleneck", config["embedding_size"]
            widths = tuple(size // (4 if bottleneck else 1) for size in config["hidden_sizes"])
            network = ResNet.changed(
                nearest,
                blocks=tuple(config["depths"]),
                bottleneck=bottleneck,
                width=width,
                patch_stem=False,
                widths=None if widths == tuple(width * 2**stage for stage in range(len(widths))) else widths,
            )
        recorded = configs.read_transformers_scaling(checkpoint)
        return Recognised(network, _SIZE, checkpoint.tensors, 1, recorded, "imagenet", True)

    def pytorch_model(self, size: tuple[int, int]) -> str:
        return "transformers.ResNetModel"

    def configs(self, preprocessing: Preprocessing) -> dict[str, Any]:
        layout, width = self.network.layout, self.network.layout.width
        widths = layout.widths or [width * 2**stage for stage in range(len(layout.blocks))]
        config = {key: values[0] for key, values in self.required.items()} | {
            "architectures": ["ResNetModel"],
            "embedding_size": width,
            "hidden_sizes": [features * (4 if layout.bottleneck else 1) for features in widths],
            "depths": layout.blocks,
            "layer_type": "bottleneck" if layout.bottleneck else "basic",
        }
        return configs.transformers_configs(config, preprocessing)


def _nearest(tensors: Tensors, block: str, third_convolution: str, layout: str | None) -> str | None:
    """Returns the architecture whose blocks are nearest in kind and number, or None if there is no block."""
    if not (blocks := {match[0] for name in tensors if (match := re.match(block, name))}):
        return None
    if layout == "retfound":
        raise InputError(
            "RETFound is a ViT, but this file holds a ResNet. Put another layout before it.",
            "unsupported-weights",
        )
    bottleneck = sum(name.endswith(third_convolution) for name in tensors) > len(blocks) / 2

    def distance(name: str) -> tuple[bool, int]:
        return LAYOUTS[name].bottleneck != bottleneck, abs(sum(LAYOUTS[name].blocks) - len(blocks))

    return min(LAYOUTS, key=distance)


def _unsequenced(name: str) -> str:
    """RadImageNet numbers the parts of torchvision's ResNet."""
    match = re.match(r"backbone\.([014-7])(\..+)", name)
    return _SEQUENCE[match[1]] + match[2] if match else name
