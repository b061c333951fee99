"""Weights that others trained, in PyTorch: those of Transformers, timm, torchvision and papers' authors.

Names and shapes tell the architecture. They seldom tell how pixels were scaled, so that comes from a layout
that the user names, or from the config files beside the weights, or else is assumed with a warning.
"""

import hashlib
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from octjax.augment import Preprocessing
from octjax.errors import InputError, warn
from octjax.inference.encoder import Encoder
from octjax.networks.pretrained.checkpoint import CONFIG, WEIGHTS, Checkpoint, open_checkpoint, shards
from octjax.networks.pretrained.family import Family, Recognised, Scaling, families
from octjax.networks.pretrained.shapes import expected_variables
from octjax.networks.pretrained.tensor_files import TensorFile

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LAYOUTS: dict[str, Scaling] = {
    "imagenet": _IMAGENET,
    "inception": (0.5, 0.5),
    "simclr": (0.0, 1.0),
    "radimagenet": (0.5, 0.5),
    "retfound": _IMAGENET,
}
_CHOICES = (
    "imagenet: (ImageNet's mean and deviation), inception: or radimagenet: (pixels in [-1, 1]), "
    "simclr: (pixels in [0, 1]) or retfound:"
)


def import_encoder(file: TensorFile, layout: str | None, dtype: DTypeLike) -> Encoder:
    checkpoint = open_checkpoint(file, [family.landmark for family in families() if family.landmark])
    family, found = _recognise(checkpoint, layout)
    source = {"family": family.key, "prefix": checkpoint.prefix, **found.details}
    network = found.network.clone(dtype=dtype)
    complaint = f"{file.path} does not fit {network.architecture}, the nearest architecture that octjax has"
    grey = np.shape(found.tensors.get(family.first_layer, ()))[1:2] == (1,)
    source |= {"grey": True} if grey else {}
    expected = expected_variables(network, (*found.size, 1 if grey else 3))["encoder"]
    variables = family(network, source).load(found.tensors, expected, complaint)

    if found.recorded and not layout:
        (mean, std), name = found.recorded, f"{family.library} layout"
    elif chosen := layout or found.scaling:
        (mean, std), name = LAYOUTS[chosen], f"{chosen} layout"
        if not layout and found.assumed:
            name += " (assumed)"
            warn(
                f"{file.path} does not say how its pixels were scaled. Its names suggest the layout "
                f"{chosen}, which is assumed. To settle it, put one of these before the file: {_CHOICES}.",
                "pixel-scaling",
            )
    else:
        raise InputError(
            f"{file.path} does not say how its pixels were scaled, and ViTs differ in that. Put one of these "
            f"before it: {_CHOICES}. Or keep timm's {CONFIG} beside its {WEIGHTS}.",
            "pixel-scaling",
        )
    if grey:  # A single level also turns colour scans grey.
        mean, std = ((float(np.mean(levels)),) for levels in (mean, std))
    return Encoder(
        network,
        Preprocessing(found.size, mean=mean, std=std),
        1 if grey else 3,
        {"encoder": variables},
        origin=", ".join(filter(None, [name, checkpoint.choice, f"SHA-256 {_digest(file.path)}"])),
        shape_multiple=found.shape_multiple,
        source=source,
    )


def _recognise(checkpoint: Checkpoint, layout: str | None) -> tuple[type[Family], Recognised]:
    for family in families():
        try:
            if found := family.recognise(checkpoint, layout):
                return family, found
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise InputError(
                f"{checkpoint.path} or a config beside it is damaged ({error!r}). Download them again.",
                "damaged-weights",
            ) from error
    raise InputError(
        f"{checkpoint.path} holds neither a ResNet nor a ViT under the names of Transformers, timm, "
        f"torchvision or DINO's authors. Its names begin: {', '.join(list(checkpoint.tensors)[:3])}.",
        "unsupported-weights",
    )


def _digest(path: Path) -> str:
    """Returns the SHA-256 of a file, or of its shards joined in the order of their names."""
    digest = hashlib.sha256()
    for shard in shards(path):
        with shard.open("rb") as opened:
            hashlib.file_digest(opened, lambda: digest)
    return digest.hexdigest()
