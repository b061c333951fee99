"""What every library's vision transformers share: measuring one from its tensors, and its tokens' shapes."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from octjax.errors import InputError, warn
from octjax.networks.pretrained.checkpoint import Checkpoint, Tensors
from octjax.networks.pretrained.family import Family, parts
from octjax.networks.vit import ViT
from octjax.networks.vit_layouts import LAYOUTS

HEAD_FEATURES = 64  # in nearly every published ViT
_DINO_SIDE = 224  # of the views that DINOv2 and DINOv3 mostly learnt from


class ViTFamily(Family):
    """A subclass gives the names. Its `renames` leave `class_position`, which joins the other positions."""

    backbone = ViT
    mlp: ClassVar[tuple[str, str]] = ("mlp.fc1", "mlp.fc2")
    gated_mlp: ClassVar[tuple[str, str]] = ("mlp.fc1", "mlp.fc2")
    mask_token: ClassVar[str] = "mask_token"
    """Only masked pretraining reads it, so it waits in the encoder's `source` for an export."""

    @classmethod
    def measure(cls, checkpoint: Checkpoint, kind: str, **known: Any) -> ViT:
        """Returns the network that most tensors fit. `kind` starts its name, and `known` is settled."""
        tensors, plain = checkpoint.tensors, cls(ViT("vit_tiny"))
        block = re.escape(plain._name("block0", "norm1", "bias").split("0")[0]) + r"(\d+)\."
        blocks = len({match[1] for name in tensors if (match := re.match(block, name))})
        width = known.get("width") or _commonest((x.size for name, x in tensors.items() if "norm" in name), 1)
        gated, hidden = _commonest(cls._mlps(tensors, blocks), (False, 4 * width))

        def distance(name: str) -> tuple[bool, int, int, bool]:
            stock = LAYOUTS[name]
            near = abs(stock.blocks - blocks), abs(stock.width - width)
            return stock.width != width, *near, stock.gated != gated

        architecture = min((name for name in LAYOUTS if name.startswith(kind)), key=distance)
        stock = LAYOUTS[architecture]
        patches, registers = tensors.get(cls.first_layer), tensors.get(plain._name("registers"))
        found = {
            # A few blocks short of a published model, it has lost them, and the error will name them.
            "blocks": stock.blocks if stock.width == width and blocks > stock.blocks / 2 else max(blocks, 1),
            "width": width,
            "patch": stock.patch if patches is None else patches.shape[-1],
            "mlp_ratio": hidden / width,
            "gated": gated,
            "registers": stock.registers if registers is None else registers.size // width,
        }
        if "heads" not in known:
            found["heads"] = stock.heads if stock.width == width else _usual_heads(checkpoint, width)
        if not stock.rotary:
            count = tensors[name].size // width if (name := plain._name("positions")) in tensors else 1
            found["grid"] = (max(math.isqrt(count), 1),) * 2
        return ViT.changed(architecture, **found | known)

    @classmethod
    def _mlps(cls, tensors: Tensors, blocks: int) -> Iterable[tuple[bool, int]]:
        """Yields, for each block with a whole MLP, whether it is gated, and its hidden features."""
        for block in range(blocks):
            for gated in (True, False):  # a gated MLP may have all the names of a plain one
                family = cls(ViT.changed("vit_tiny", gated=gated))
                up, down = (family._name(f"block{block}", layer, "kernel") for layer in ("fc1", "fc2"))
                rows = sum(len(tensors.get(name, ())) for name in parts(up))
                if down in tensors and rows == tensors[down].shape[-1] * (1 + gated):
                    yield gated, tensors[down].shape[-1]
                    break

    @classmethod
    def details(cls, tensors: Tensors) -> dict[str, Any]:
        """Returns what an export needs of the tensors that the network leaves out."""
        token = tensors.get(cls.mask_token)
        return {} if token is None else {"mask_token": token.astype(np.float32).tolist()}

    def name(self, path: tuple[str, ...]) -> str:
        first, second = self.gated_mlp if self.network.layout.gated else self.mlp
        return super().name(tuple({"fc1": first, "fc2": second}.get(part, part) for part in path))

    def _name(self, *path: str) -> str:
        return self.name(("params", *path))

    def to_pytorch(self, variables: dict[str, Any]) -> Tensors:
        tensors = super().to_pytorch(variables)
        token, positions, registers = map(self._name, ("class_token", "positions", "registers"))
        width = tensors[token].size
        if positions in tensors:
            own, grid = tensors.pop("class_position", np.zeros(width, np.float32)), tensors[positions]
            if self.source.get("no_embed_class"):  # timm's word for a class token without a position
                tensors[token] = tensors[token] + own
            else:
                tensors[positions] = np.concatenate([own, grid.ravel()])
        if "mask_token" in self.source:
            tensors[self.mask_token] = np.array(self.source["mask_token"], np.float32)
        tokens = [name for name in (token, positions, registers) if name in tensors]
        return tensors | {name: tensors[name].reshape(1, -1, width) for name in tokens}

    def from_pytorch(self, tensors: Tensors, expected: dict[str, Any]) -> dict[str, Any]:
        token, positions = map(self._name, ("class_token", "positions"))
        if positions in tensors:
            own, grid = np.split(tensors[positions], [1], axis=1)
            if self.source.get("no_embed_class"):
                own, grid = np.zeros_like(own), tensors[positions]
            apart = {"class_position": own} if self.network.layout.grid else {token: tensors[token] + own}
            tensors = tensors | {positions: grid} | apart
        return super().from_pytorch(tensors, expected)


def usual_size(network: ViT) -> tuple[int, int]:
    """Returns the size of the images that it learnt from, at which it is fine-tuned by default."""
    layout = network.layout
    dino = (max(round(_DINO_SIDE / layout.patch), 1),) * 2
    rows, columns = layout.grid if network.architecture.startswith("vit") else dino
    return rows * layout.patch, columns * layout.patch


def has(tensors: Tensors, pattern: str) -> bool:
    return any(re.search(pattern, name) for name in tensors)


def pair(size: int | Iterable[int]) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def _commonest(values: Iterable[Any], default: Any) -> Any:
    return next((value for value, _ in Counter(values).most_common(1)), default)


def _usual_heads(checkpoint: Checkpoint, width: int) -> int:
    problem = f"{checkpoint.path} holds a ViT of width {width}, and does not say how many heads it has"
    remedy = "keep its config.json beside it, and name it model.safetensors or pytorch_model.bin"
    if width % HEAD_FEATURES:
        raise InputError(f"{problem}. To load it, {remedy}.", "unsupported-weights")
    warn(
        f"{problem}. Heads of {HEAD_FEATURES} features are assumed. To settle it, {remedy}.", "assumed-heads"
    )
    return width // HEAD_FEATURES
