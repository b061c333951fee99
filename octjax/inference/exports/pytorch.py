"""An encoder for PyTorch: in the layout that its weights came in, or else in torchvision's or timm's."""

import base64
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from octjax.augment import LUMA
from octjax.errors import InputError, warn
from octjax.inference.encoder import Encoder
from octjax.inference.files import (
    ENCODER_KEY,
    READOUT_KEY,
    READOUT_MARK,
    check_replaceable,
    describe_encoder,
    is_export,
)
from octjax.ingest.staging import staged_folder
from octjax.networks.pretrained.checkpoint import CONFIG, PREPROCESSOR_CONFIG, WEIGHTS
from octjax.networks.pretrained.family import family_of
from octjax.networks.pretrained.resnet import TORCHVISION_RESNETS
from octjax.networks.pretrained.tensor_files import (
    PICKLE_SUFFIXES,
    write_pickle,
    write_tensors,
)
from octjax.storage.outputs import check_output, check_output_folder

logger = logging.getLogger(__name__)
PICKLE_SUFFIX = ".pth"


def export_encoder(
    encoder: Encoder, out: Path, reads: Sequence[object], overwrite: bool, bare: bool = False
) -> None:
    """Writes the file or the folder that `out` names, unless that would replace what the command `reads`.

    An adapted encoder is written so that PyTorch takes it for a stock network only if it is asked for `bare`.
    """
    if encoder.readout and not bare and out.suffix != ".safetensors":
        raise InputError(
            "This encoder's features come from a readout, which PyTorch would silently leave out. Export a "
            "whole model with --model --out FILE.onnx, or this encoder as FILE.safetensors. For the bare "
            "network, whose own features are others, pass --backbone.",
            "readout-lost",
        )
    if out.suffix in (".safetensors", PICKLE_SUFFIX):
        if out.suffix == ".safetensors":
            check_replaceable(out, overwrite)
        elif out.exists():
            raise InputError(
                f"{out} exists, and a pickle does not say who wrote it. Choose another --out.", "out-taken"
            )
        check_output(out, reads, overwrite)
        out.parent.mkdir(parents=True, exist_ok=True)
        _write_file(encoder, out, bare)
    elif out.suffix in PICKLE_SUFFIXES:
        raise InputError(
            f"A checkpoint's name ends in {PICKLE_SUFFIX} here, unlike {out}. Choose another --out.",
            "out-suffix",
        )
    elif configs := family_of(encoder.network, encoder.source).configs(encoder.preprocessing.for_channels(3)):
        check_output_folder(out, reads)
        with staged_folder(out, "pretrained model", _holds_only_an_export, overwrite) as folder:
            _write_folder(encoder, configs, folder)
    else:
        raise InputError(
            f"This encoder goes in one file, so --out must end in .safetensors or {PICKLE_SUFFIX}, unlike "
            f"{out}. A folder is for one that came from Transformers, or from timm with its {CONFIG}.",
            "out-suffix",
        )


def _write_file(encoder: Encoder, path: Path, bare: bool = True) -> None:
    """Writes the network alone. It takes three channels, like the stock models, even if trained on grey.

    A safetensors file loads back into octjax as it was. A pickle has the prefix that the weights came under,
    and their channels.
    """
    backbone = encoder.with_readout(None)
    network, source = backbone.network, encoder.source
    channels = 1 if path.suffix == PICKLE_SUFFIX and source and source.get("grey") else 3
    family, preprocessing = family_of(network, source), encoder.preprocessing.for_channels(channels)
    tensors = family.to_pytorch(jax.device_get(backbone.variables["encoder"]))
    if encoder.channels < channels:
        # The first layer takes over the conversion to grey, so grey and colour both give our features.
        tensors[family.first_layer] = tensors[family.first_layer] * np.array(LUMA, np.float32)[:, None, None]
    exported = replace(backbone, preprocessing=preprocessing, channels=channels, forecaster=None)

    model = family.pytorch_model(preprocessing.size)
    metadata = {
        "format": "pt",
        "preprocessing": json.dumps(asdict(preprocessing)),
        **({"model": model} if model else {}),
        **({"shape_multiple": str(encoder.shape_multiple)} if encoder.shape_multiple else {}),
        ENCODER_KEY: json.dumps(describe_encoder(exported) | {"names": "pytorch"}),
    }
    if readout := jax.tree.map(np.ascontiguousarray, encoder.readout):
        metadata[READOUT_KEY] = base64.b64encode(safetensors.numpy.save(readout)).decode()
        tensors |= {} if bare else {READOUT_MARK: np.zeros(1, np.float32)}
    if path.suffix == PICKLE_SUFFIX:
        prefix = source["prefix"] if source else ""
        write_pickle(path, {prefix + name: array for name, array in family.as_state_dict(tensors).items()})
        logger.info(f"{path.name} cannot record its preprocessing, which is {metadata['preprocessing']}.")
    else:
        write_tensors(path, tensors, metadata)
    if encoder.readout and not bare:
        logger.info("octjax opens this file with its readout. For PyTorch, export it with --backbone.")
    elif model:
        logger.info(f"The weights fit {model}{', with one input channel' * (channels == 1)}.")
    else:
        width = f" of width {network.width}" if network.width else ""
        warn(
            f"{network.architecture}{width} has no twin in torchvision or timm, so no stock model can load "
            f"{path}; octjax can. For one, start from pretrained weights, or pretrain a plain ViT or one of "
            f"{', '.join(TORCHVISION_RESNETS)} and leave config.encoder.width unset.",
            "no-pytorch-twin",
        )
    if encoder.shape_multiple:
        logger.info(
            f"octjax does not resize scans to {'×'.join(map(str, preprocessing.size))} for this encoder. For "
            f"the same features, keep each scan's shape, rounded to a multiple of {encoder.shape_multiple}."
        )
    if encoder.readout and path.suffix == PICKLE_SUFFIX:
        warn(
            f"{path.name} holds the backbone alone, so it gives its own pooled features, and not this "
            "encoder's. To keep the readout, export to a file that ends in .safetensors.",
            "readout-lost",
        )
    elif encoder.readout and bare:
        warn(
            "PyTorch loads the backbone alone, whose pooled features are not this encoder's. The readout is "
            "in the file's metadata: octjax applies it. For PyTorch, see docs/how-to/pytorch.md.",
            "readout-lost",
        )
    if encoder.forecaster:
        logger.info("The forecaster is left out. To use `advance`, share the run's encoder.safetensors.")


def _write_folder(encoder: Encoder, configs: dict[str, Any], folder: Path) -> None:
    """Fills a folder that Transformers' `from_pretrained`, or timm's `local-dir:`, opens."""
    _write_file(encoder, folder / WEIGHTS)
    for name, config in configs.items():
        (folder / name).write_text(json.dumps(config, indent=2) + "\n")
    if (crop := encoder.preprocessing.crop) != (1, 1):
        warn(
            f"octjax embeds the central {crop} of a scan's height and width, which the "
            "folder's config cannot say. For the same features, crop scans so before you resize them.",
            "central-crop",
        )


def _holds_only_an_export(folder: Path) -> bool:
    names = {file.name for file in folder.iterdir()}
    return names <= {WEIGHTS, CONFIG, PREPROCESSOR_CONFIG} and is_export(folder / WEIGHTS)
