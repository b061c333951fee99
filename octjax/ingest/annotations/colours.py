"""The colours of masks: how the user names them, and whether each stands for one class in all files."""

import math
import shlex
from collections.abc import Iterable, Sequence
from itertools import combinations

from PIL import ImageColor

from octjax.errors import BadOption, InputError, some
from octjax.storage.roles import IGNORED

WHITE = "#ffffff"
LONE = -1
"""Stands for class 1 where it is a file's only colour, and the file gives it no number."""
SAME_COLOUR_WITHIN = 32
MOST_COMPARED = 300
Colours = dict[tuple[int, str | None], str]
"""The first mask with each class and colour. The colour is None where the class is a plain number."""
_NAMES = ("black", "white", "gray", "red", "lime", "blue", "yellow", "cyan", "magenta", "maroon", "green")


def hex_colour(levels: Iterable[float]) -> str:
    return "#" + bytes(map(int, levels))[:3].hex()


def levels_of(colour: str) -> tuple[int, ...]:
    """Takes #rrggbb, or a grey's number."""
    return tuple(bytes.fromhex(colour[1:])) if colour.startswith("#") else (int(colour),) * 3


def colour_flag(colours: Iterable[str]) -> str:
    names = {named_colour(name, ""): name for name in _NAMES}
    return "--mask-colours " + shlex.quote(",".join(names.get(colour, colour) for colour in colours))


def named_colour(name: object, flag: str) -> str:
    try:
        return hex_colour(ImageColor.getrgb(str(name).strip()))
    except ValueError:
        raise BadOption(f"{flag} takes colours such as red or '#ff8000', not {name!r}.") from None


def parse_colours(names: Sequence[str]) -> tuple[str, ...] | None:
    """Returns each class's colours and numbers, with a + between several: ("0", "#ff0000+#00ff00")."""
    classes = [[str(_parse(one, "--mask-colours")) for one in name.split("+")] for name in names]
    parts = [part for one in classes for part in one]
    if names and not (1 < len(classes) < 256 and len(set(map(_as_colour, parts))) == len(parts)):
        raise BadOption(
            f"--mask-colours takes the background and each class, in a colour each, not {','.join(names)!r}."
        )
    return tuple("+".join(one) for one in classes) or None


def parse_ignored(given: int | str | None, colours: Sequence[str] | None) -> int | str | None:
    ignored = None if given is None else _parse(str(given), "--mask-ignore")
    if colours and _as_colour(str(ignored)) in map(_as_colour, "+".join(colours).split("+")):
        raise BadOption(f"{given} is in both --mask-ignore and --mask-colours. Keep it in one.")
    return ignored


def _parse(name: str, flag: str) -> int | str:
    return int(name) if name.strip().removeprefix("-").isdecimal() else named_colour(name, flag)


def _as_colour(part: str) -> str:
    return hex_colour([int(part)] * 3) if part.isdecimal() and int(part) < 256 else part


def check_colours(first_paths: Colours) -> None:
    """Raises if a class or a colour may mean two things, as it may when each file is read by itself."""
    lone = {colour: path for (number, colour), path in first_paths.items() if number == LONE}
    shown = [(abs(number), colour, path) for (number, colour), path in first_paths.items() if colour]
    advice = "Name the colours of the classes 0, 1, 2, ... as in --mask-colours black,red,lime"
    pairs = sorted(combinations(shown[:MOST_COMPARED], 2), key=lambda pair: pair[0][1] != pair[1][1])
    for (number, colour, path), (other, its_colour, its_path) in pairs:
        # A file's only colour may have been measured in a JPEG.
        within = SAME_COLOUR_WITHIN if colour in lone and its_colour in lone else 0
        same = math.dist(levels_of(colour), levels_of(its_colour)) <= within
        if same and number != other:
            raise InputError(
                f"The masks' colour {colour} is class {number} in {path!r}, but class {other} in "
                f"{its_path!r}. {advice}.",
                "mask-colours",
            )
        if number == other != 0 and not same:
            raise InputError(
                f"Class {number} is {colour} in {path!r}, and also {its_colour} in {its_path!r}. "
                f"{advice}, or black,red+lime where two are one class.",
                "mask-colours",
            )
    numbers = {number: path for (number, _), path in first_paths.items() if number > 0}
    unsure = [(colour, path) for colour, path in lone.items() if (1, colour) not in first_paths]
    if unsure and max(numbers, default=0) > 1:
        (only, path), numbered = unsure[0], numbers[max(numbers)]
        if only == WHITE:
            advice = f"If it marks pixels to leave out, pass --mask-ignore 255. If not: {advice}"
        raise InputError(
            f"{path!r} has only {only}, which would be class 1, but {numbered!r} has numbered "
            f"classes. {advice}.",
            "mask-colours",
        )
    if len(steps := sorted(set(numbers) - {IGNORED})) > 1 and math.gcd(*steps) >= 10:
        raise InputError(
            f"The masks' values are {some(list(map(str, steps)))}, which seem to be greys. To make them "
            f"the classes 1, 2, ..., pass {colour_flag(['0', *map(str, steps)])}.",
            "mask-colours",
        )
