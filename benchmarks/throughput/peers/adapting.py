"""`adapt` in PyTorch, on Transformers' DINOv2: SimCLR on the last blocks, and then the readout.

Frozen blocks run without gradients, and once for both encoders. Attention is PyTorch's fused kernel.
"""

import copy
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Dinov2Config, Dinov2Model

from throughput.peers import products
from throughput.peers.networks import mlp
from throughput.peers.views import BatchedViews

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
UNTRAINED = {"random:dinov2_small": (384, 12, 6, 14), "random:vit_tiny": (16, 2, 2, 8)}


class Adapted(nn.Module):
    """The download, with a second copy of its last blocks, which trains."""

    def __init__(self, job: dict[str, Any], device: torch.device) -> None:
        super().__init__()
        if shape := UNTRAINED.get(job["start_from"]):
            keys = "hidden_size", "num_hidden_layers", "num_attention_heads", "patch_size"
            start = Dinov2Model(Dinov2Config(**dict(zip(keys, shape, strict=True))))
        else:
            start = Dinov2Model.from_pretrained(job["start_from"].removeprefix("hf:"))
        self.start, self.frozen = start.eval(), len(start.encoder.layer) - job["trainable"]["blocks"]
        self.blocks, self.norm = copy.deepcopy((start.encoder.layer[self.frozen :], start.layernorm))
        start.requires_grad_(False)
        self.mean, self.std = (nn.Buffer(torch.tensor(levels)[:, None, None]) for levels in (MEAN, STD))
        self.to(device)
        if device.type == "cpu" and products.onednn_is_faster(start.config.hidden_size):
            products.with_onednn(self)
        for block in [*start.encoder.layer, *self.blocks] if job["compile"] else ():
            block.compile(dynamic=False)

    def trunk(self, images: Tensor) -> list[Tensor]:
        """Returns the tokens before and after each frozen block, from grey images between 0 and 1."""
        with torch.no_grad():
            tokens = [self.start.embeddings((images - self.mean) / self.std)]
            return _through(self.start.encoder.layer[: self.frozen], tokens)

    def pooled(self, trunk: list[Tensor], adapted: bool) -> Tensor:
        blocks = self.blocks if adapted else self.start.encoder.layer[self.frozen :]
        return (self.norm if adapted else self.start.layernorm)(_through(blocks, trunk)[-1][:, 0])

    def statistics(self, trunk: list[Tensor]) -> Tensor:
        tokens, pooled = _through(self.blocks, trunk), []
        for depth in sorted({math.ceil((len(tokens) - 1) * sixths / 6) for sixths in range(2, 7)}):
            cells = self.norm(tokens[depth][:, 1:]).float()
            mean = cells.mean(1)
            pooled += [mean, cells.amax(1), ((cells - mean[:, None]).square().mean(1) + 1e-6).sqrt()]
        return torch.cat(pooled, 1)


def _through(blocks: nn.ModuleList, tokens: list[Tensor]) -> list[Tensor]:
    tokens = list(tokens)
    for block in blocks:
        tokens.append(block(tokens[-1]))
    return tokens


def partners(patients: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns, for each scan, another of its patient if there is one."""
    order = np.lexsort((rng.random(len(patients)), patients))
    sorted_patients, following = patients[order], np.arange(1, len(order) + 1)
    is_last = following == np.searchsorted(sorted_patients, sorted_patients, side="right")
    following = np.where(is_last, np.searchsorted(sorted_patients, sorted_patients), following)
    return order[following][np.argsort(order)]


def train(
    model: Adapted, scans: Tensor, patients: np.ndarray, job: dict[str, Any], autocast: torch.autocast
) -> None:
    settings, steps, rng = job["optimizer"], job["steps"], np.random.default_rng(job["seed"])
    views = BatchedViews(job["views"], scans.shape[1:]).to(scans.device)
    projector = mlp(model.start.config.hidden_size, *job["objective"]["projector"]).to(scans.device)
    layers = [nn.ModuleList([projector, model.norm]), *reversed(model.blocks)]
    groups = [
        {"params": [x for x in layer.parameters() if (x.ndim > 1) == kernels], "depth": depth}
        | {"weight_decay": settings["weight_decay"] * kernels}
        for depth, layer in enumerate(layers)
        for kernels in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(settings["b1"], settings["b2"]), fused=True)
    warmup = round(settings["warmup"] * steps)
    for step in range(steps):
        anchors = rng.choice(len(scans), job["batch_size"], replace=False)
        rows = np.concatenate([anchors, partners(patients, rng)[anchors]])
        with torch.no_grad():
            images = views(scans[rows])
        with autocast:
            z = projector(model.pooled(model.trunk(images), adapted=True))
        loss = nt_xent(
            z.float(), torch.tensor(patients[rows], device=z.device), job["objective"]["temperature"]
        )
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        nn.utils.clip_grad_norm_([x for group in groups for x in group["params"]], settings["clip_norm"])
        cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        rate = settings["learning_rate"] * ((step + 1) / warmup if step < warmup else cosine)
        for group in optimizer.param_groups:
            group["lr"] = rate * settings["layer_decay"] ** group["depth"]
        optimizer.step()


def nt_xent(z: Tensor, patients: Tensor, temperature: float) -> Tensor:
    same = patients[:, None] == patients
    positive, e = same & ~torch.eye(len(z), dtype=torch.bool, device=z.device), F.normalize(z)
    e = torch.exp(e @ e.T / temperature)
    losses = -torch.log(e / (e + (e * ~same).sum(1, keepdim=True)))
    return (losses * positive).sum() / positive.sum()


def whiten(statistics: Tensor, fitted: Tensor, differences: Tensor, settings: dict[str, Any]) -> Tensor:
    """Returns the features of all `statistics`, by the readout that is learnt from the other two."""
    variance, mean = torch.var_mean(fitted, 0, correction=0)
    scale = (variance + 1e-4 * variance.mean()).rsqrt()
    standard, kept = (fitted - mean) * scale, min(2 * settings["features"], len(mean), len(fitted) - 1)
    basis = torch.svd_lowrank(standard, kept, niter=3)[2]
    projected = ((differences * scale) @ basis).double()
    within, directions = torch.linalg.eigh(projected.T @ projected)
    white = basis @ (directions * (within + settings["shrinkage"] * within.mean()).rsqrt()).float()
    total, directions = torch.linalg.eigh(torch.cov((standard @ white).T.double()))
    weighted = (directions * total.clamp(min=0).sqrt())[:, -settings["features"] :].float()
    rotation = torch.linalg.qr(torch.randn(weighted.shape[1], weighted.shape[1]))[0].to(weighted.device)
    return (statistics - mean) * scale @ (white @ weighted @ rotation)
