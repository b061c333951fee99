"""Draws the shapes in labelme's JSON files, as labelme's own export does."""

import base64
import io
import json
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from octjax.errors import InputError
from octjax.ingest.colours import IGNORED
from octjax.ingest.limits import check_image
from octjax.ingest.mask_classes import MAX_MASK_CLASSES

RESERVED = {"_background_": 0, "__ignore__": IGNORED}
LINE_PIXELS = 10
"""The width of a line, and of a point."""


def is_labelme(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def read_json(path: Path) -> dict[str, Any]:
    document = json.loads(path.read_bytes())
    if not (isinstance(document, dict) and isinstance(document.get("shapes"), list)):
        raise InputError(
            "is not one of labelme's files, the only JSON that is read. From CVAT and other tools, export "
            "the masks as PNG."
        )
    return document


def all_labels(files: Iterable[Path]) -> tuple[str, ...]:
    """Returns the files' labels in alphabetical order. Labels that are small numbers keep them."""
    labels: set[str] = set()
    for file in filter(is_labelme, files):
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):  # reported with its row
            labels |= {str(shape["label"]).strip() for shape in read_json(file)["shapes"]}
    labels -= {*RESERVED, ""}
    numbers = [str(number) for number in range(1, MAX_MASK_CLASSES + 1)]
    if labels and labels <= set(numbers):
        return tuple(numbers[: max(map(int, labels))])
    return tuple(sorted(labels))


def draw(document: dict[str, Any], shape: tuple[int, int], labels: Sequence[str]) -> np.ndarray:
    """Returns class numbers. A later shape covers an earlier one."""
    numbers = RESERVED | {label: number for number, label in enumerate(labels, 1)}
    picture = Image.new("L", shape[::-1])
    pen = ImageDraw.Draw(picture)
    for one in document["shapes"]:
        label, kind = str(one["label"]).strip(), one.get("shape_type") or "polygon"
        if label not in numbers:
            raise InputError(
                f"has the label {label!r}, which is not among the classes ({', '.join(labels) or 'none'}). "
                f"Mend it, or make the store with --mask-labels {','.join([*labels, label])}."
            )
        points, number = [(float(x), float(y)) for x, y in one["points"]], numbers[label]
        if not all(abs(place) < 4 * max(shape) for point in points for place in point):
            raise InputError(f"has a {kind} far outside its scan. Draw it again on this scan.")
        corners = [tuple(np.min(points, axis=0)), tuple(np.max(points, axis=0))]
        if kind in ("polygon", "oriented_rectangle"):
            pen.polygon(points, fill=number, outline=number)
        elif kind == "rectangle":
            pen.rectangle(corners, fill=number)
        elif kind in ("circle", "point"):
            pen.circle(points[0], math.dist(*points) if kind == "circle" else LINE_PIXELS / 2, fill=number)
        elif kind in ("line", "linestrip"):
            pen.line(points, fill=number, width=LINE_PIXELS)
        elif kind == "mask":
            with Image.open(io.BytesIO(base64.b64decode(one["mask"])), formats=["PNG"]) as patch:
                check_image(patch.height, patch.width)
                inside = Image.fromarray(np.asarray(patch.convert("L")) > 0)
            picture.paste(number, (int(corners[0][0]), int(corners[0][1])), inside)
        else:
            raise InputError(f"has a shape of the kind {kind!r}, which outlines nothing. Delete it.")
    return np.asarray(picture)
