"""Converts a backbone's variables to and from a PyTorch `state_dict`."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from octjax.augment import Levels, Preprocessing
from octjax.common.registry import implementations
from octjax.errors import InputError
from octjax.networks.backbone import Backbone
from octjax.networks.pretrained.checkpoint import Checkpoint, Tensors
from octjax.networks.pretrained.shapes import check_shapes

Scaling = tuple[Levels, Levels]
"""The mean and deviation of pixels in [0, 1]."""

_RENAMES = {r"\.(kernel|scale)$": ".weight", r"(mean|var)$": r"running_\1"}
# A kernel is (height, width, in, out) or (in, out) here, and (out, in, height, width) or (out, in) there.
_TO_PYTORCH_AXES = {4: (3, 2, 0, 1), 2: (1, 0)}
_BATCH_COUNT = "num_batches_tracked"


class Recognised(NamedTuple):
    """What a family makes of a checkpoint."""

    network: Backbone
    size: tuple[int, int]
    tensors: Tensors
    """Under the family's names, and without any that the encoder has no use for."""
    shape_multiple: int | None = None
    """As in `Encoder`. None resizes every scan to `size`."""
    recorded: Scaling | None = None
    """From its config files."""
    scaling: str | None = None
    """The layout whose scaling serves if neither the user nor a config gives one."""
    assumed: bool = True
    """Whether that layout is a guess, since models of this kind differ."""
    details: Mapping[str, Any] = {}
    """What an export needs beyond the network, ready for JSON."""


class Family:
    """How one library or paper names one backbone's weights."""

    backbone: ClassVar[type[Backbone]]
    first_layer: ClassVar[str]
    """PyTorch's name for the kernel that reads the image."""
    key: ClassVar[str | None] = None
    """Names the family in an encoder's `source`. A backbone's default family has none."""
    library: ClassVar[str] = "timm"
    landmark: ClassVar[str | None] = None
    """A regular expression for the start of some of its names. What comes before it is a prefix."""
    renames: ClassVar[Mapping[str, Any]] = {}
    """Regular expressions that turn our dotted names into PyTorch's. `{a,b}` cuts a tensor in equal parts."""

    def __init__(self, network: Any, source: Mapping[str, Any] | None = None) -> None:
        self.network, self.source = network, source or {}

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, layout: str | None) -> Recognised | None:
        """Returns the nearest network, or None for another family's weights.

        No one tensor should decide, so that a missing one can be named.
        """
        return None

    def pytorch_model(self, size: tuple[int, int]) -> str | None:
        """Returns the call that builds a PyTorch model with these names and shapes, if there is one."""
        return None

    def configs(self, preprocessing: Preprocessing) -> dict[str, Any]:
        """Returns, by file name, the JSON with which the weights make a folder that their library opens."""
        return {}

    def name(self, path: tuple[str, ...]) -> str:
        name = ".".join(path[1:])
        for pattern, replacement in {**self.renames, **_RENAMES}.items():
            name = re.sub(pattern, replacement, name)
        return name

    def to_pytorch(self, variables: dict[str, Any]) -> Tensors:
        """Returns the `state_dict` of the same model in PyTorch, without a classifier."""
        tensors: Tensors = {}
        for path, array in flatten_dict(variables).items():
            names = parts(self.name(path))
            array = array.transpose(_TO_PYTORCH_AXES[array.ndim]) if path[-1] == "kernel" else array
            tensors |= dict(zip(names, np.split(array, len(names)), strict=True))
            if path[-1] == "mean":
                tensors[names[0].replace("running_mean", _BATCH_COUNT)] = np.zeros((), np.int64)
        return tensors

    def as_state_dict(self, tensors: Tensors) -> Tensors:
        """Returns the tensors for a pickle, where a library names them otherwise in memory than on disk."""
        return tensors

    def from_pytorch(self, tensors: Tensors, expected: dict[str, Any]) -> dict[str, Any]:
        variables = {}
        for path, leaf in flatten_dict(expected).items():
            array = np.concatenate([tensors[name] for name in parts(self.name(path))])
            if path[-1] == "kernel":
                array = array.transpose(np.argsort(_TO_PYTORCH_AXES[array.ndim]))
            variables[path] = np.ascontiguousarray(array.reshape(leaf.shape))
        return unflatten_dict(variables)

    def load(self, tensors: Tensors, expected: dict[str, Any], complaint: str) -> dict[str, Any]:
        """Returns variables shaped as `expected`, in float32. An error names weights as the file does."""
        blank = jax.tree.map(lambda leaf: np.broadcast_to(np.float32(0), leaf.shape), expected)
        check_shapes(_without_counts(self.to_pytorch(blank)), _without_counts(tensors), complaint)
        return self.from_pytorch({name: np.asarray(x, np.float32) for name, x in tensors.items()}, expected)


def parts(name: str) -> list[str]:
    """Expands `a.{b,c}.d` as a shell does."""
    match = re.fullmatch(r"(.*)\{(.*)\}(.*)", name)
    return [match[1] + part + match[3] for part in match[2].split(",")] if match else [name]


def families() -> list[type[Family]]:
    found = implementations("octjax.networks.pretrained", Family)
    return [family for family in found if hasattr(family, "first_layer")]


def family_of(network: Backbone, source: Mapping[str, Any] | None = None) -> Family:
    """Returns the family that `source` names or, without one, the network's default."""
    for family in families():
        if isinstance(network, family.backbone) and family.key == (source or {}).get("family"):
            return family(network, source)
    raise InputError(
        f"{network.architecture} has no PyTorch layout. Share the run's encoder.safetensors.",
        "no-pytorch-twin",
    )


def _without_counts(tensors: Mapping[str, np.ndarray]) -> Tensors:
    """BatchNorm's count of batches is no weight, and older files lack it."""
    return {name: array for name, array in tensors.items() if not name.endswith(_BATCH_COUNT)}
