"""A model of surfaces or masks as one safetensors file, in a run or exported. It names no patient or path.

`unet/…` are the U-Net's weights, and `backbone/…` those of any encoder that it decodes.
"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from octjax import __version__
from octjax.common.files import Location, local_path
from octjax.common.hosts import leader_only
from octjax.errors import InputError
from octjax.inference.outliner import Outliner, UNetOutliner, VesselOutliner
from octjax.inference.segmenter import load_segmenter
from octjax.inference.weights_file import (
    METADATA_KEY,
    MODEL_METADATA_KEY,
    OUTLINER_KEY,
    encoder_metadata,
    restore_encoder,
    warn_if_unfinished,
)
from octjax.networks.architectures import describe_network
from octjax.networks.outline_unet import OutlineUNet
from octjax.networks.precision import activation_dtype
from octjax.networks.pretrained.tensor_files import TensorFile, read_metadata, read_tensors, write_tensors
from octjax.storage.run import Run
from octjax.targets.segmentation import KINDS

FORMAT_VERSION = 1


@leader_only
def save_outliner(outliner: UNetOutliner, path: Path, step: int, steps: int, score: float | None) -> None:
    """Writes a run's model as it is after `step` of its `steps`, with its signed score on validation."""
    tensors, description = _pack(outliner)
    description |= {"step": step, "steps": steps, "validation": score}
    write_tensors(path, tensors, {METADATA_KEY: json.dumps(description)})


def export_outliner(outliner: UNetOutliner, path: Path) -> None:
    tensors, description = _pack(outliner)
    write_tensors(path, tensors, {MODEL_METADATA_KEY: json.dumps(description)})


def describe_outliner(path: Path) -> dict[str, Any]:
    """Returns what is written beside the weights. It is empty for any other file, or none."""
    metadata = read_metadata(path)
    try:
        description = json.loads(metadata.get(METADATA_KEY) or metadata[MODEL_METADATA_KEY])
        return description if OUTLINER_KEY in description else {}
    except (KeyError, TypeError, ValueError):
        return {}


def draws_outlines(model: Location) -> bool:
    """Whether a run or a model file gives surfaces, masks or vessel maps, and not a result for each scan."""
    path = local_path(model)
    return Run(path).info.kind == "segmentation" if path.is_dir() else bool(describe_outliner(path))


def is_vessel_run(model: Location) -> bool:
    return (path := local_path(model)).is_dir() and Run(path).info.method not in KINDS


def load_outliner(model: Location, precision: str = "float32") -> Outliner:
    """Opens a run or a model file of which `draws_outlines` is true."""
    path, dtype = local_path(model), activation_dtype(precision)
    if is_vessel_run(path):
        return VesselOutliner.of(load_segmenter(path / Run.ENCODER, dtype))
    if path.is_dir() and not (path := path / Run.ENCODER).exists():
        raise InputError(f"{path.parent} has no trained model yet. Run its command again to go on.")
    file, description = read_tensors(path), describe_outliner(path)
    try:
        if (version := description["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has model format {version}, but this octjax reads formats up to {FORMAT_VERSION}. "
                "Upgrade octjax to open it."
            )
        outliner = _unpack(file, description, dtype)
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: it cannot be read ({error}). Restore it.") from error
    warn_if_unfinished(path, description)
    return outliner


def _pack(outliner: UNetOutliner) -> tuple[dict[str, Any], dict[str, Any]]:
    backbone, outlines = outliner.backbone, outliner.outlines
    variables = {"unet": outliner.variables, "backbone": backbone.variables if backbone else {}}
    return flatten_dict(jax.device_get(variables), sep="/"), {
        "format_version": FORMAT_VERSION,
        "octjax_version": __version__,
        OUTLINER_KEY: describe_network(outliner.network),
        "backbone": backbone and encoder_metadata(replace(backbone, source=None)),
        "method": outlines.method,
        "outlines": asdict(outlines),
        **{name: getattr(outliner, name) for name in ("preparation", "mean", "std", "facts")},
    }


def _unpack(file: TensorFile, description: dict[str, Any], dtype: Any) -> UNetOutliner:
    weights, backbone = unflatten_dict(file.tensors, sep="/"), None
    if description["backbone"]:
        tensors = flatten_dict(weights["backbone"], sep="/")
        backbone = restore_encoder(TensorFile(file.path, tensors, description["backbone"]), dtype)
        backbone = replace(backbone, network=backbone.network.with_variants(None))
    fields = description["outlines"]
    outlines = KINDS[description["method"]](**fields | {x: tuple(fields[x]) for x in ("names", "learnt")})
    network = OutlineUNet(**description[OUTLINER_KEY] | {"prior": outlines.prior}, dtype=dtype)
    mean, std = tuple(description["mean"]), tuple(description["std"])
    parts = network.with_variants(None), weights["unet"], mean, std, backbone
    return UNetOutliner(outlines, description["preparation"], *parts, facts=description["facts"])
