"""Reads and writes the JSON that timm and Transformers keep beside their weights."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from octjax.augment import Preprocessing
from octjax.errors import InputError
from octjax.networks.pretrained.checkpoint import (
    CONFIG,
    PREPROCESSOR_CONFIG,
    USUAL_FILES,
    Checkpoint,
    read_json,
)
from octjax.networks.pretrained.family import Scaling

# Others, such as resnetaa50, have the same weights as one of these but compute something else.
_TIMM_ARCHITECTURES = re.compile(
    r"resnet(18|34|50|101|152)|(vit|deit3?)_(tiny|small|base|large|huge)_patch\d+_(224|384)"
    r"|vit_(small|base|large|giant)_patch14_(reg4_)?dinov2|vit_[a-z7_]+_patch16_dinov3(_qkvb)?"
)
_HARMLESS_ARGUMENTS = re.compile(r"num_classes|in_chans|dynamic_img_size|\w*drop\w*_rate")
_BILINEAR = 2  # in Pillow's numbering


class TimmConfig(NamedTuple):
    architecture: str
    arguments: dict[str, Any]
    size: tuple[int, int]
    scaling: Scaling


def read_timm_config(checkpoint: Checkpoint, arguments: Collection[str] = ()) -> TimmConfig | None:
    """`arguments` are the `model_args` that the caller can follow. The config's crop is left out."""
    config = checkpoint.config
    if checkpoint.path.name not in USUAL_FILES or "pretrained_cfg" not in config:
        return None
    architecture, trained = config["architecture"], config["pretrained_cfg"]
    given = dict(config.get("model_args") or {})
    unknown = [name for name in given if name not in arguments and not _HARMLESS_ARGUMENTS.fullmatch(name)]
    if unknown or not _TIMM_ARCHITECTURES.fullmatch(architecture):
        altered = f" with the model_args {', '.join(unknown)}" if unknown else ""
        raise InputError(
            f"{checkpoint.path.with_name(CONFIG)} describes {architecture}{altered}. "
            "Of timm's models, octjax has the plain ResNets and ViTs, DINOv2 and DINOv3.",
            "unsupported-weights",
        )
    _, height, width = trained["input_size"]
    return TimmConfig(architecture, given, (height, width), _checked(trained["mean"], trained["std"]))


def check_timm_pooling(checkpoint: Checkpoint, config: TimmConfig | None, found: str) -> None:
    if config and (asked := config.arguments.get("global_pool", found)) != found:
        raise InputError(
            f"The config beside {checkpoint.path} has global_pool = {asked!r}, but octjax can load these "
            f"weights only with {found!r}.",
            "unsupported-weights",
        )


def timm_details(config: TimmConfig | None) -> dict[str, Any]:
    """Returns what `timm_configs` needs in an encoder's `source`."""
    return {"architecture": config.architecture, "model_args": config.arguments} if config else {}


def timm_configs(source: Mapping[str, Any], inputs: Preprocessing, **arguments: Any) -> dict[str, Any]:
    if "architecture" not in source:
        return {}
    trained = {"input_size": (3, *inputs.size), "mean": inputs.mean, "std": inputs.std, "num_classes": 0}
    whole_scan = {"interpolation": "bilinear", "crop_pct": 1.0, "crop_mode": "squash"}
    config = {"architecture": source["architecture"], "num_classes": 0}
    arguments = {**source["model_args"], **arguments}
    arguments = {name: value for name, value in arguments.items() if name not in ("num_classes", "in_chans")}
    config |= {"model_args": arguments} if arguments else {}
    return {CONFIG: config | {"pretrained_cfg": trained | whole_scan}}


def read_transformers_config(
    checkpoint: Checkpoint, required: Mapping[str, Collection[Any]]
) -> dict[str, Any]:
    """Returns the config, or nothing. `required` gives the values that octjax can follow, by key."""
    config = checkpoint.config if "model_type" in checkpoint.config else {}
    for key, values in {"num_channels": (3, 1), **required}.items():
        if key in config and config[key] not in values:
            raise InputError(
                f"{checkpoint.path.with_name(CONFIG)} has {key} = {config[key]!r}, but octjax can load these "
                f"weights only with {' or '.join(map(repr, values))}.",
                "unsupported-weights",
            )
    return config


def read_transformers_scaling(checkpoint: Checkpoint) -> Scaling | None:
    config = read_json(checkpoint.path.with_name(PREPROCESSOR_CONFIG))
    if not config.get("do_normalize", True):
        config |= {"image_mean": 0.0, "image_std": 1.0}
    if config.get("image_mean") is None or config.get("image_std") is None:
        return None
    white = round(255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1), 9)
    return _checked(*(np.broadcast_to(config[key], 3) / white for key in ("image_mean", "image_std")))


def transformers_configs(config: dict[str, Any], inputs: Preprocessing) -> dict[str, Any]:
    """ViT's processor serves every model, since it resizes the whole scan and crops nothing."""
    preprocessor = {
        "image_processor_type": "ViTImageProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "size": {"height": inputs.size[0], "width": inputs.size[1]},
        "resample": _BILINEAR,
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": inputs.mean,
        "image_std": inputs.std,
    }
    return {CONFIG: config, PREPROCESSOR_CONFIG: preprocessor}


def _checked(mean: Any, std: Any) -> Scaling:
    mean, std = (tuple(np.asarray(levels).tolist()) for levels in (mean, std))
    if not (np.isfinite([mean, std]).all() and min(std) > 0):
        raise ValueError(f"the mean is {mean} and the deviation {std}")
    return mean, std
