"""Heidelberg volumes with surfaces, which the public sample of that format lacks."""

import struct

import numpy as np
import pytest


@pytest.fixture
def write_vol():
    """Writes a raster of 6.15 mm square that starts at the bottom, and returns it as eyepy reads it."""
    reader = pytest.importorskip("eyepy.io.he.vol_reader", reason="needs the heidelberg extra")

    def write(path, tissue, surfaces, side="OD"):
        slices, height, width = tissue.shape
        drawn = np.full((slices, 17, width), np.finfo("f").max)
        for name, rows in surfaces.items():
            drawn[:, reader.SEG_MAPPING[name]] = rows
        start = 256 + drawn[0].nbytes
        sizes = b"HSF-OCT-103", width, slices, height, 6.15 / (width - 1), 6.15 / (slices - 1), 0.004
        # An odd size, as eyepy mirrors its grid for one of the eyes, which would move it by a pixel.
        fundus = 257, 257, 0.025, 0.025, 30, 0.0, side.encode(), 132_618_816 * 10**9, 3, start
        patient = b"", b"", 0, b"p1", 30_000.0, 0, b"", 44_289.0
        header = struct.pack("<12s3I3d2I2dId4sQiI16s16sI24sdI24sd", *sizes, *fundus, *patient)
        parts = [header.ljust(2048, b"\0"), bytes(257 * 257)]
        for n, y in enumerate(np.linspace(6.275, 0.125, slices)):
            place = struct.pack("<12sI4d2I", b"HSF-BS-103", start, 0.125, y, 6.275, y, 17, 256).ljust(
                256, b"\0"
            )
            parts += [
                place,
                drawn[n].astype("<f").tobytes(),
                np.where(tissue[n], 0.8, 1e-4).astype("<f").tobytes(),
            ]
        path.write_bytes(b"".join(parts))
        return reader.HeVolReader(path).volume

    return write
