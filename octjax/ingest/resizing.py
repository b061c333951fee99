"""Resizes a scan to the store's size, together with its mask and layers."""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

WHITE = 250
FRINGE_PIXELS = 2


class Resizing(NamedTuple):
    """Scales `source` to `scaled`, then crops or pads about the centre to `size`, each (rows, columns)."""

    source: tuple[int, int]
    scaled: tuple[int, int]
    size: tuple[int, int]

    def image(self, pixels: np.ndarray) -> np.ndarray:
        # Pillow widens the filter as it reduces, so fine stripes do not alias.
        scaled = Image.fromarray(pixels).resize(self.scaled[::-1], Image.Resampling.BILINEAR)
        return self._crop_or_pad(scaled)

    def mask(self, classes: np.ndarray) -> np.ndarray:
        """Resizes a mask, giving each new pixel the class that covers most of it."""
        best, cover = np.zeros(self.scaled, np.uint8), np.zeros(self.scaled, np.float32)
        for value in np.unique(classes):
            share = Image.fromarray((classes == value).astype(np.float32))
            covered = np.asarray(share.resize(self.scaled[::-1], Image.Resampling.BILINEAR))
            best[covered >= cover] = value  # A tie goes to the higher class, which is rarely the background.
            cover = np.maximum(cover, covered)
        return self._crop_or_pad(Image.fromarray(best))

    def layers(self, rows: np.ndarray) -> np.ndarray:
        """Resizes surfaces × columns, with NaN outside the scan. Row 0 is the centre of the top pixel."""
        top, left = self._corner()
        zoom_y, zoom_x = np.divide(self.scaled, self.source)
        columns = np.arange(self.size[1]) + left
        positions = (columns + 0.5) / zoom_x - 0.5
        moved = np.stack([np.interp(positions, np.arange(len(surface)), surface) for surface in rows])
        moved[:, (columns < 0) | (columns >= self.scaled[1])] = np.nan
        return ((moved + 0.5) * zoom_y - 0.5 - top).astype(np.float32)

    def _corner(self) -> tuple[int, int]:
        return (self.scaled[0] - self.size[0]) // 2, (self.scaled[1] - self.size[1]) // 2

    def _crop_or_pad(self, picture: Image.Image) -> np.ndarray:
        top, left = self._corner()
        return np.asarray(picture.crop((left, top, left + self.size[1], top + self.size[0])))


def remove_white_borders(pixels: np.ndarray) -> np.ndarray:
    """Blackens the white wedges and bars that registration leaves along a B-scan's edges.

    Bright tissue may touch a side too, so a border is a white region that reaches the top or bottom row, or
    runs along a quarter of a side.
    """
    white = (pixels if pixels.ndim == 2 else pixels.min(axis=-1)) >= WHITE
    regions, count = ndimage.label(white, np.ones((3, 3)))
    is_border = np.bincount(regions[:, [0, -1]].ravel(), minlength=count + 1) >= len(regions) / 4
    is_border[regions[[0, -1]]] = True
    is_border[0] = False
    cleaned = pixels.copy()
    # Interpolation and JPEG leave a grey fringe.
    cleaned[ndimage.binary_dilation(is_border[regions], np.ones((3, 3)), FRINGE_PIXELS)] = 0
    return cleaned
