"""Opacus's side of `benchmarks/private_step.py`: timm's DINOv2-S, of which the last block and a head train.

It is given all that octjax does for itself. The frozen blocks' outputs are kept on the device, a step is
taken in pieces, and the block may be rewritten to compute only the class token, which is all the head reads.
"""

import itertools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from throughput.peers.systems import open_device

MODES = ("hooks", "functorch", "ghost")  # ExpandedWeights has no rule for LayerScale
PRECISIONS = ("float32", "bfloat16")
PIECES = {"cpu": (4, 16), "gpu": (256, 1_024)}


class Setting(NamedTuple):
    class_token_only: bool
    mode: str
    precision: str
    piece: int


class LastBlock(nn.Module):
    def __init__(self, class_token_only: bool) -> None:
        super().__init__()
        vit = timm.create_model("vit_small_patch14_dinov2", img_size=224, depth=1, num_classes=0)
        self.block, self.norm, self.head = vit.blocks[-1], vit.norm, nn.Linear(vit.embed_dim, 1)
        self.class_token_only = class_token_only
        if class_token_only:
            self.query, self.key_value = (nn.Linear(vit.embed_dim, n * vit.embed_dim) for n in (1, 2))
            del self.block.attn.qkv

    def forward(self, tokens: Tensor) -> Tensor:
        block = self.block
        if not self.class_token_only:
            return self.head(self.norm(block(tokens)[:, 0]))
        normed = block.norm1(tokens)
        parts = self.query(normed[:, :1]), *self.key_value(normed).chunk(2, dim=-1)
        heads = (x.unflatten(-1, (block.attn.num_heads, -1)).transpose(1, 2) for x in parts)
        x = tokens[:, 0] + block.ls1(block.attn.proj(F.scaled_dot_product_attention(*heads).flatten(1)))
        return self.head(self.norm(x + block.ls2(block.mlp(block.norm2(x)))))


def settings(platform: str) -> list[Setting]:
    return [Setting(*one) for one in itertools.product((False, True), MODES, PRECISIONS, PIECES[platform])]


def tokens_of(patients: int, platform: str) -> Tensor:
    return torch.randn(patients, 257, 384, device=open_device(platform, "bfloat16"))  # which allows TF32


def step(setting: Setting, tokens: Tensor) -> Callable[[], object]:
    """Returns one step on all these patients. Its noise is PyTorch's own, which is not secure."""
    warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook is firing")
    device, half = tokens.device, setting.precision == "bfloat16"
    labels = (torch.arange(len(tokens), device=device) % 2).float()[:, None]
    network = LastBlock(setting.class_token_only).to(device)
    criterion: Callable[..., Tensor] = nn.BCEWithLogitsLoss()
    network, optimizer, *rest, _ = PrivacyEngine().make_private(
        module=network,
        optimizer=torch.optim.AdamW(network.parameters(), 1e-4, fused=True),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(labels), len(labels)),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode=setting.mode,
    )
    criterion = rest[0] if rest else criterion
    pieces = list(zip(tokens.split(setting.piece), labels.split(setting.piece), strict=True))

    def turn() -> float:
        for number, (x, y) in enumerate(pieces, 1):
            optimizer.signal_skip_step(number < len(pieces))  # as Opacus's BatchMemoryManager does
            with torch.autocast(device.type, torch.bfloat16, enabled=half):
                outputs = network(x)
            criterion(outputs.float(), y).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        return next(network.parameters()).sum().item()  # on a GPU, this copy queues behind the update

    return turn
