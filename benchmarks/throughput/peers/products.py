"""Gives a peer's linear layers to MKL or to oneDNN, whichever is the faster on this CPU.

PyTorch gives float32 products to MKL, which is less than half as fast on an AMD CPU with AVX-512. It gives
those in bfloat16 to oneDNN by itself.
"""

import copy
import timeit
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class OneDNNLinear(nn.Linear):
    """oneDNN's linear operator has no backward pass, so training takes its 1×1 convolution, which has."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        if not torch.is_grad_enabled():
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        pixels = x.reshape(len(x), -1, 1, self.in_features).permute(0, 3, 1, 2)  # channels-last
        y = F.conv2d(pixels, self.weight[:, :, None, None], self.bias)
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], self.out_features)


def candidates(network: nn.Module, device: torch.device, precision: str) -> dict[str, nn.Module]:
    """Returns the network and, where there is a choice, a copy that goes to oneDNN."""
    has_linear = any(isinstance(layer, nn.Linear) for layer in network.modules())
    if not (has_linear and device.type == "cpu" and precision == "float32"):
        return {"default": network}
    return {"mkl": network, "onednn": with_onednn(copy.deepcopy(network))}


def with_onednn(network: nn.Module) -> nn.Module:
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            layer.__class__ = OneDNNLinear
    return network


def onednn_is_faster(width: int) -> bool:
    """For a job that cannot afford to try both on its whole network."""
    x, layers = torch.ones(2_048, width), {"mkl": nn.Linear, "onednn": OneDNNLinear}
    with torch.no_grad():
        return (
            fastest({name: partial(layer(width, 4 * width), x) for name, layer in layers.items()}) == "onednn"
        )


def fastest(turns: dict[str, Callable[[], object]]) -> str:
    """The turns alternate, as a machine drifts. The first round may compile."""
    if len(turns) == 1:
        return next(iter(turns))
    rounds = [{name: timeit.timeit(turn, number=1) for name, turn in turns.items()} for _ in range(4)]
    return min(turns, key=lambda name: min(seconds[name] for seconds in rounds))
