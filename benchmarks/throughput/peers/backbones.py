"""Tuned PyTorch's side of `benchmarks/backbones.py`: timm's networks, channels-last and compiled.

Attention is PyTorch's fused kernel. For embedding, the compiler also freezes the weights: it folds BatchNorm
into the convolutions, and packs their kernels ahead for oneDNN. On a CPU, linear layers go to MKL or oneDNN,
whichever is the faster there.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import timm
import torch
from torch import Tensor, nn
from torch._inductor import config as inductor

from throughput.peers import products
from throughput.peers.systems import open_device, tune

if TYPE_CHECKING:
    from throughput.backbones import Work

NAMES = {f"vit_{size}": f"vit_{size}_patch16_224" for size in ("small", "base", "large")}
NAMES |= {"dinov2_small": "vit_small_patch14_dinov2"}
OPTIONS = {"dinov2_small": {"img_size": 224}}  # so it never resamples its positions, as octjax has to
EMBEDDED_TOGETHER = {"cpu": 8, "gpu": 256}


def train(work: "Work") -> Callable[[], object]:
    return _fastest(_training, work)


def embed(work: "Work") -> Callable[[], object]:
    return _fastest(_embedding, work)


def _fastest(job: Callable[..., Callable[[], object]], work: "Work") -> Callable[[], object]:
    network, device = _network(work)
    networks = products.candidates(network, device, work.precision)
    turns = {name: job(work, network, device) for name, network in networks.items()}
    return turns[products.fastest(turns)]


def _training(work: "Work", network: nn.Module, device: torch.device) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, weight_decay=1e-4, fused=True)
    images = _channels_last(torch.from_numpy(work.scans).to(device))

    @torch.compile(dynamic=False)
    def loss(images: Tensor) -> Tensor:
        with _autocast(work, device):
            return network(images).float().square().mean()

    def turn() -> float:
        for _ in range(work.steps):
            optimizer.zero_grad(set_to_none=True)
            (last := loss(images)).backward()
            optimizer.step()
        return last.item()  # on a GPU, this copy queues behind the update

    return turn


def _embedding(work: "Work", network: nn.Module, device: torch.device) -> Callable[[], object]:
    network, scans = network.eval(), torch.from_numpy(work.scans)
    scans = scans.pin_memory() if device.type == "cuda" else scans

    @torch.compile(dynamic=False)
    def features(scans: Tensor) -> Tensor:
        with _autocast(work, device):
            return network((_channels_last(scans) - 0.5) / 0.25).float()

    def turn() -> Tensor:
        with torch.no_grad(), inductor.patch(freezing=True):
            batches = scans.split(EMBEDDED_TOGETHER[work.platform])
            return torch.cat([features(batch.to(device, non_blocking=True)) for batch in batches]).cpu()

    return turn


def _network(work: "Work") -> tuple[nn.Module, torch.device]:
    torch.compiler.reset()  # an earlier model's compilations would count towards the limit for each function
    device = open_device(work.platform, work.precision)
    name, options = NAMES.get(work.model, work.model), OPTIONS.get(work.model, {})
    network = timm.create_model(name, num_classes=0, **options).to(device)
    tune(network)
    return network, device


def _channels_last(scans: Tensor) -> Tensor:
    return scans.permute(0, 3, 1, 2) / 255


def _autocast(work: "Work", device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=work.precision == "bfloat16")
