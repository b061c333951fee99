"""Limits far above real use, checked on headers, so that a damaged file cannot exhaust the memory."""

import math
from collections.abc import Sequence

from octjax.errors import BadFile, InputError

MAX_PIXELS = 64_000_000  # An ultra-widefield photograph has 16 million.
MAX_FRAMES = 10_000  # A dense OCT volume has about 500.
MAX_ARRAY_BYTES = 4_000_000_000  # A Cirrus cube in double precision has 540 million.
MAX_ROWS = 5_000_000
MAX_TABLE_BYTES = 1_000_000_000


def check_image(height: int, width: int, frames: int = 1) -> None:
    if height * width > MAX_PIXELS:
        raise BadFile(f"has {height:,}×{width:,} pixels; the limit is {MAX_PIXELS:,}. Reduce it first.")
    if frames > MAX_FRAMES:
        raise BadFile(f"has more than the limit of {MAX_FRAMES:,} frames. Export one volume a file.")
    if min(height, width, frames) < 1:
        raise BadFile("holds no image.")


def check_array(shape: Sequence[int], item_bytes: int, most_bytes: float = math.inf) -> None:
    """`most_bytes` is the most that the array's file can hold."""
    size_bytes, sides = math.prod(map(int, shape)) * item_bytes, "×".join(f"{side:,}" for side in shape)
    if size_bytes > MAX_ARRAY_BYTES:
        raise BadFile(f"has {sides} values; the limit is {MAX_ARRAY_BYTES:,} bytes. Reduce it first.")
    if size_bytes > most_bytes:
        raise BadFile(f"is cut short: its header promises {sides} values. Copy or export it again.")


def check_table(name: str, rows: int = 0, size_bytes: int = 0) -> None:
    if rows > MAX_ROWS:
        raise InputError(
            f"{name} has more than the limit of {MAX_ROWS:,} rows. Keep the rows that you need.", "too-large"
        )
    if size_bytes > MAX_TABLE_BYTES:
        raise InputError(
            f"{name} holds {size_bytes:,} bytes; the limit for a table is {MAX_TABLE_BYTES:,}. "
            "Keep the rows and columns that you need.",
            "too-large",
        )
