"""octjax's recipe for views, twice: as torchvision transforms, and batched with choices for each image."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode, v2

Size = tuple[int, int]
CROP_TRIES = 10


def _sizes(recipe: SimpleNamespace, scan: Size) -> tuple[int, Size, Size]:
    """The side of a binned block, the size after binning, and the centre crop's."""
    block = max(1, min(scan[0] // recipe.bin_to[0], scan[1] // recipe.bin_to[1])) if recipe.bin_to else 1
    height, width = scan[0] // block, scan[1] // block
    return (
        block,
        (height, width),
        (round(height * recipe.centre_crop[0]), round(width * recipe.centre_crop[1])),
    )


def torchvision_views(settings: dict[str, Any], scan: Size) -> Callable[[Image.Image], Tensor]:
    """One grey PIL image to one view. It stays in 8 bits for as long as it can, which is quickest."""
    recipe = SimpleNamespace(**settings)
    block, binned, crop = _sizes(recipe, scan)
    jitter = v2.RandomApply([v2.ColorJitter(recipe.brightness, recipe.contrast)], recipe.jitter_probability)
    blur = v2.GaussianBlur(recipe.blur_kernel, recipe.blur_sigma)
    shift = (recipe.shift, recipe.shift)
    steps = [
        (block > 1, v2.Resize(binned, InterpolationMode.BOX)),
        (recipe.jitter_first, jitter),
        (True, v2.RandomAffine(recipe.rotation_degrees, shift, interpolation=InterpolationMode.BILINEAR)),
        (crop != binned, v2.CenterCrop(crop)),
        (True, v2.RandomResizedCrop(recipe.size, recipe.area, recipe.aspect)),
        (True, v2.RandomHorizontalFlip(recipe.flip_probability)),
        (not recipe.jitter_first, jitter),
        (True, v2.PILToTensor()),
        (True, v2.ToDtype(torch.float32, scale=True)),
        (recipe.blur_probability, v2.RandomApply([blur], recipe.blur_probability)),
        (
            recipe.solarise_probability,
            v2.RandomSolarize(recipe.solarise_threshold, recipe.solarise_probability),
        ),
        ((recipe.mean, recipe.std) != (0, 1), v2.Normalize([recipe.mean], [recipe.std])),
    ]
    return v2.Compose([step for needed, step in steps if needed])


class Draw(NamedTuple):
    """The random choices, a row for each image. The fields are those of `octjax.augment.Draw`."""

    degrees: Tensor
    shift: Tensor
    box: Tensor
    flip: Tensor
    brightness: Tensor
    contrast: Tensor
    contrast_first: Tensor
    blur_sigma: Tensor
    solarise: Tensor
    bend: Tensor | None = None
    gamma: Tensor | None = None
    noise: Tensor | None = None  # its deviation


class BatchedViews(nn.Module):
    """Grey uint8 scans (images × height × width) to views (images × 1 × height × width), without a loop.

    As in octjax, only the rotation gathers pixels; crop, resize, flip and blur are matrix products.
    """

    def __init__(self, settings: dict[str, Any], scan: Size) -> None:
        super().__init__()
        self.recipe = SimpleNamespace(**settings)
        self.block, self.binned, self.crop = _sizes(self.recipe, scan)
        height, width = self.recipe.size
        self.row_taps = nn.Buffer(_reflected_taps(height, self.recipe.blur_kernel))
        self.column_taps = nn.Buffer(_reflected_taps(width, self.recipe.blur_kernel))

    def forward(self, scans: Tensor) -> Tensor:
        return self.render(self.draw(len(scans), scans.device), scans)

    def draw(self, count: int, device: torch.device) -> Draw:
        recipe = self.recipe

        def uniform(low: float, high: float, *shape: int) -> Tensor:
            return low + (high - low) * torch.rand(count, *shape, device=device)

        def chance(probability: float) -> Tensor:
            return uniform(0, 1) < probability

        # The first try that fits, or else the largest central box of an allowed shape.
        area = self.crop[0] * self.crop[1] * uniform(*recipe.area, CROP_TRIES)
        aspect = uniform(math.log(recipe.aspect[0]), math.log(recipe.aspect[1]), CROP_TRIES).exp()
        heights, widths = (area / aspect).sqrt().round(), (area * aspect).sqrt().round()
        fits = (heights >= 1) & (heights <= self.crop[0]) & (widths >= 1) & (widths <= self.crop[1])
        first, found = fits & (fits.cumsum(1) == 1), fits.any(1)
        largest = round(self.crop[1] / recipe.aspect[0]), round(self.crop[0] * recipe.aspect[1])
        corner, extent = [], []
        for tries, whole, most in zip((heights, widths), self.crop, largest, strict=True):
            extent.append(torch.where(found, (tries * first).sum(1), min(whole, most)))
            room = whole - extent[-1]
            corner.append(torch.where(found, uniform(0, 1) * (room + 1), room / 2).floor())

        jittered = chance(recipe.jitter_probability)
        return Draw(
            degrees=uniform(-1, 1) * recipe.rotation_degrees,
            shift=torch.stack([uniform(-1, 1) * recipe.shift * side for side in self.binned], 1).round(),
            box=torch.stack(corner + extent, 1),
            flip=chance(recipe.flip_probability),
            brightness=1 + jittered * uniform(-1, 1) * recipe.brightness,
            contrast=1 + jittered * uniform(-1, 1) * recipe.contrast,
            contrast_first=chance(0.5),
            blur_sigma=chance(recipe.blur_probability) * uniform(*recipe.blur_sigma),
            solarise=chance(recipe.solarise_probability),
            bend=uniform(-1, 1) * recipe.bend * self.binned[0] if recipe.bend else None,
            gamma=(uniform(-1, 1) * recipe.gamma).exp() if recipe.gamma else None,
            noise=uniform(0, recipe.noise) if recipe.noise else None,
        )

    def render(self, draw: Draw, scans: Tensor) -> Tensor:
        recipe, x = self.recipe, scans / 255
        if self.block > 1:
            x = F.avg_pool2d(x[:, None], self.block)[:, 0]
        if recipe.jitter_first:
            x = _jitter(x, draw)
        top, left, height, width = draw.box.unbind(1)
        rows = _resampler(self.crop[0], top, height, recipe.size[0])
        columns = _resampler(self.crop[1], left, width, recipe.size[1])
        x = rows @ self._turn_and_crop(x, draw) @ torch.where(_each(draw.flip), columns.flip(1), columns).mT
        if not recipe.jitter_first:
            x = _jitter(x, draw)
        if draw.gamma is not None:
            x = x ** _each(draw.gamma)
        if draw.noise is not None:
            x = (x + _each(draw.noise) * torch.randn_like(x)).clamp(0, 1)
        if recipe.blur_probability:
            offsets = torch.arange(recipe.blur_kernel, device=x.device) - recipe.blur_kernel // 2
            kernel = torch.softmax(-0.5 * (offsets / draw.blur_sigma.clamp(min=1e-3)[:, None]) ** 2, dim=1)
            rows, columns = (torch.tensordot(kernel, taps, 1) for taps in (self.row_taps, self.column_taps))
            x = rows @ x @ columns.mT
        if recipe.solarise_probability:
            x = torch.where(_each(draw.solarise) & (x >= recipe.solarise_threshold), 1 - x, x)
        return ((x - recipe.mean) / recipe.std)[:, None]

    def _turn_and_crop(self, x: Tensor, draw: Draw) -> Tensor:
        """Samples only the pixels that the centre crop keeps."""
        down, right = (
            torch.arange(kept, device=x.device) + round((whole - kept) / 2) - (whole - 1) / 2
            for whole, kept in zip(self.binned, self.crop, strict=True)
        )
        down, right = down[:, None] - _each(draw.shift[:, 0]), right - _each(draw.shift[:, 1])
        radians = _each(torch.deg2rad(draw.degrees))
        across, sunk = (
            radians.cos() * right - radians.sin() * down,
            radians.sin() * right + radians.cos() * down,
        )
        if draw.bend is not None:
            sunk = sunk - _each(draw.bend) * (2 * (2 * across / (self.binned[1] - 1)) ** 2 - 1)
        grid = torch.stack([across * (2 / self.binned[1]), sunk * (2 / self.binned[0])], -1)
        return F.grid_sample(x[:, None], grid, align_corners=False)[:, 0]


def _each(values: Tensor) -> Tensor:
    return values[:, None, None]


def _jitter(x: Tensor, draw: Draw) -> Tensor:
    x = (x * _each(torch.where(draw.contrast_first, 1.0, draw.brightness))).clamp(0, 1)
    mean = x.mean((1, 2), keepdim=True)
    x = (mean + _each(draw.contrast) * (x - mean)).clamp(0, 1)
    return (x * _each(torch.where(draw.contrast_first, draw.brightness, 1.0))).clamp(0, 1)


def _resampler(length: int, start: Tensor, extent: Tensor, size: int) -> Tensor:
    """Antialiased bilinear weights (images × size × length) that resize a stretch of pixels."""
    step = _each(extent) / size
    source = torch.arange(length, device=start.device) + 0.5 - _each(start)
    target = (torch.arange(size, device=start.device)[:, None] + 0.5) * step
    inside = (source > 0) & (source < _each(extent))
    weights = (1 - (source - target).abs() / step.clamp(min=1)).clamp(min=0) * inside
    return weights / weights.sum(2, keepdim=True)


def _reflected_taps(length: int, kernel: int) -> Tensor:
    """For each tap of a kernel, the matrix that picks its pixels: kernel × length × length."""
    source = (torch.arange(kernel)[:, None] - kernel // 2 + torch.arange(length)).abs()
    return F.one_hot(torch.minimum(source, 2 * (length - 1) - source), length).float()
