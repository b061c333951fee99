"""The three methods. Each maps views (2 × batch × 1 × height × width) and columns (2 × batch) to a loss.

No step reads a value back from the device: masks multiply, and never index.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from throughput.peers.networks import ResNet, mlp, widen

Columns = Mapping[str, Tensor]


class Method(nn.Module):
    PARTS: ClassVar[tuple[str, ...]]
    """Compiled one by one, so that an encoder that runs on each view is compiled once and not twice."""

    def __init__(self, config: dict[str, Any], layout: dict[str, Any]) -> None:
        super().__init__()
        self.settings, self.pairs = config["objective"], config["pairs"]
        self.half_precision = config["precision"] == "bfloat16"
        self.encoder = ResNet(**layout)

    def autocast(self, views: Tensor) -> torch.autocast:
        """For the networks. Losses stay outside it, in float32."""
        return torch.autocast(views.device.type, torch.bfloat16, enabled=self.half_precision)

    def masks(self, columns: Columns) -> tuple[Tensor, Tensor]:
        """Holland et al., eq. 1. Two rows of one scan are positive too."""
        scan, patient, eye, day = (columns[name].flatten() for name in ("scan", "patient", "eye", "day"))
        gap = (day[:, None] - day).abs()
        in_window = (gap > self.pairs["min_gap_days"]) & (gap <= self.pairs["max_gap_days"])
        same_patient = patient[:, None] == patient
        positive = (same_patient & (eye[:, None] == eye) & in_window) | (scan[:, None] == scan)
        row = torch.arange(len(scan), device=scan.device)
        return positive & (row[:, None] != row), ~same_patient

    def after_update(self, progress: float) -> None:
        """Runs after each step of the optimiser."""


class BYOL(Method):
    PARTS = ("online", "target", "loss")

    def __init__(self, config: dict[str, Any], layout: dict[str, Any]) -> None:
        super().__init__(config, layout)
        *_, projection = sizes = self.settings["projector"]
        self.projector = mlp(self.encoder.features, *sizes)
        self.predictor = mlp(projection, *self.settings["predictor"], projection)
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.target_projector = copy.deepcopy(self.projector).requires_grad_(False)
        self._leading = [*self.encoder.parameters(), *self.projector.parameters()]
        self._following = [*self.target_encoder.parameters(), *self.target_projector.parameters()]

    def forward(self, views: Tensor, columns: Columns) -> Tensor:
        with self.autocast(views):
            with torch.no_grad():  # first, so that its memory is free again for the online passes
                targets = torch.cat([self.target(view) for view in views])
            predictions = torch.cat([self.online(view) for view in views])
        return self.loss(predictions, targets, columns)

    def online(self, view: Tensor) -> Tensor:
        return self.predictor(self.projector(self.encoder(view)))

    def target(self, view: Tensor) -> Tensor:
        return self.target_projector(self.target_encoder(view))

    def loss(self, predictions: Tensor, targets: Tensor, columns: Columns) -> Tensor:
        positive, _ = self.masks(columns)
        cosines = F.normalize(widen(predictions)) @ F.normalize(widen(targets)).T
        return 2 * _masked_mean(2 - 2 * cosines, positive)

    @torch.no_grad()
    def after_update(self, progress: float) -> None:
        tau = 1 - (1 - self.settings["tau"]) * (math.cos(math.pi * progress) + 1) / 2
        torch._foreach_lerp_(self._following, self._leading, 1 - tau)  # type: ignore[arg-type]


class SimCLR(Method):
    PARTS = ("project", "loss")

    def __init__(self, config: dict[str, Any], layout: dict[str, Any]) -> None:
        super().__init__(config, layout)
        self.projector = mlp(self.encoder.features, *self.settings["projector"])

    def forward(self, views: Tensor, columns: Columns) -> Tensor:
        with self.autocast(views):
            z = self.project(views.flatten(0, 1))
        return self.loss(z, columns)

    def project(self, views: Tensor) -> Tensor:
        return self.projector(self.encoder(views))

    def loss(self, z: Tensor, columns: Columns) -> Tensor:
        """The formula as printed, which is cheaper than log space and does not overflow at T = 0.1."""
        temperature, q, prior = (self.settings[name] for name in ("temperature", "q", "prior"))
        positive, negative = self.masks(columns)
        z = F.normalize(widen(z))
        e = torch.exp(z @ z.T / temperature)
        negatives = negative.sum(1, keepdim=True)
        mean = (e * negative).sum(1, keepdim=True) / negatives.clamp(min=1)
        g = ((mean - prior * e) / (1 - prior)).clamp(min=math.exp(-1 / temperature))
        return _masked_mean(-torch.log(e / (e + q * g)), positive & (negatives > 0))


class TC(Method):
    PARTS = ("encode", "project", "displace", "loss")

    def __init__(self, config: dict[str, Any], layout: dict[str, Any]) -> None:
        super().__init__(config, layout)
        features, std = self.encoder.features, self.settings["init_std"]
        self.projector = mlp(features, *self.settings["projector"], output_bias=False, init_std=std)
        sizes = features + 1, *self.settings["forecaster"], features
        self.rho = mlp(*sizes, hidden_bias=False, output_bias=False, init_std=std)

    def forward(self, views: Tensor, columns: Columns) -> Tensor:
        with self.autocast(views):
            if self.settings["one_pass"]:
                r1, r2 = self.encode(views.flatten(0, 1)).chunk(2)
            else:
                r1, r2 = (self.encode(view) for view in views)
            z1, z2 = self.project(r1), self.project(r2)
            u = self.displace(r1, columns["day"])
        if self.settings["same_view"]:  # the peers' views are all drawn apart, which is no more work
            r1, r2, u = r1[::2], r2[::2], u[::2]
        return self.loss(r1, r2, z1, z2, u)

    def encode(self, view: Tensor) -> Tensor:
        return self.encoder(view)

    def project(self, r: Tensor) -> Tensor:
        return self.projector(r)

    def displace(self, r: Tensor, day: Tensor) -> Tensor:
        shortest, longest = self.pairs["min_gap_days"], self.pairs["max_gap_days"]
        dt = (day[1] - day[0] - shortest) / (longest - shortest)
        return self.rho(torch.cat([r, dt[:, None]], dim=1))

    def loss(self, r1: Tensor, r2: Tensor, z1: Tensor, z2: Tensor, u: Tensor) -> Tensor:
        weight, z1, z2, u = self.settings, widen(z1), widen(z2), widen(u)
        vic = (
            weight["invariance"] * F.mse_loss(z1, z2)
            + weight["variance"] * (_variance(z1) + _variance(z2)) / 2
            + weight["covariance"] * (_covariance(z1) + _covariance(z2))
        )
        penalty = F.softplus(-torch.linalg.vector_norm(u, dim=1)).mean()
        return vic + weight["beta"] * (F.mse_loss(r1 + u, r2) + weight["upsilon"] * penalty)


METHODS: dict[str, type[Method]] = {"byol": BYOL, "simclr": SimCLR, "tc": TC}


def _masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def _variance(z: Tensor) -> Tensor:
    return F.relu(1 - torch.sqrt(z.var(0) + 1e-4)).mean()


def _covariance(z: Tensor) -> Tensor:
    """Through the batch × batch Gram matrix, as in octjax: it has the covariance's sum of squares."""
    centred = z - z.mean(0)
    gram = centred @ centred.T / (len(z) - 1)
    return (gram.square().sum() - z.var(0).square().sum()) / z.shape[1]
