"""The colours of masks: how the user names them, and whether each stands for one class in all files."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from PIL import ImageColor

from octjax.errors import InputError, warn

WHITE = "#ffffff"


def hex_colour(levels: Sequence[int]) -> str:
    return "#" + bytes(levels[:3]).hex()


def named_colour(name: object, flag: str) -> str:
    try:
        return hex_colour(ImageColor.getrgb(str(name).strip()))
    except ValueError:
        raise InputError(f"{flag} takes colours such as red or '#ff8000', not {name!r}.") from None


def parse_colours(names: Sequence[str]) -> tuple[str, ...] | None:
    """Returns each class's colours and numbers, with a + between several: ("0", "#ff0000+#00ff00")."""
    classes = [[str(_parse(one, "--mask-colours")) for one in name.split("+")] for name in names]
    parts = [part for one in classes for part in one]
    if names and not (1 < len(classes) < 256 and len(set(map(_as_colour, parts))) == len(parts)):
        raise InputError(
            f"--mask-colours takes the background and each class, in a colour each, not {','.join(names)!r}."
        )
    return tuple("+".join(one) for one in classes) or None


def parse_ignored(given: int | str | None, colours: Sequence[str] | None) -> int | str | None:
    ignored = None if given is None else _parse(str(given), "--mask-ignore")
    if colours and _as_colour(str(ignored)) in map(_as_colour, "+".join(colours).split("+")):
        raise InputError(f"{given} is in both --mask-ignore and --mask-colours. Keep it in one.")
    return ignored


def _parse(name: str, flag: str) -> int | str:
    return int(name) if name.strip().removeprefix("-").isdecimal() else named_colour(name, flag)


def _as_colour(part: str) -> str:
    return hex_colour([int(part)] * 3) if part.isdecimal() and int(part) < 256 else part


@dataclass
class ColourCheck:
    """A file is read by itself, so two files might give one colour different numbers."""

    first_paths: dict[tuple[int, str | None], str] = field(default_factory=dict)
    """By class and colour. The colour is None where the file holds the class as a plain number."""

    def add(self, path: str, colours: Mapping[int, str | None]) -> None:
        for pair in colours.items():
            self.first_paths.setdefault(pair, path)

    def settle(self) -> None:
        classes: dict[str, list[str]] = defaultdict(list)
        colours: dict[int, list[str]] = defaultdict(list)
        for (number, colour), path in self.first_paths.items():
            if colour:
                classes[colour].append(f"class {number} in {path!r}")
                colours[number] += [f"{colour} in {path!r}"] * bool(number)
        advice = "name the colours of the classes 0, 1, 2, ... as in --mask-colours black,red,lime."
        for colour, found in classes.items():
            if len(found) > 1:
                raise InputError(
                    f"The masks' colour {colour} is {found[0]}, but {found[1]}. Instead, {advice}"
                )
        for number, found in colours.items():
            if len(found) > 1:
                warn(f"Class {number} is {found[0]}, and also {found[1]}. If those are two classes, {advice}")
        others = [path for (number, colour), path in self.first_paths.items() if number > 1 and not colour]
        if others and (white := self.first_paths.get((1, WHITE))):
            warn(
                f"White is read as class 1 in {white!r}, though {others[0]!r} has numbered classes. If white "
                f"marks pixels to leave out, pass --mask-ignore 255. If it is a class of its own, {advice}"
            )
