"""Fills the templates, and gathers a run's figures so that each can also be saved as a file for a paper."""

import base64
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from octjax import __version__
from octjax.common import drawing
from octjax.common.files import write_whole
from octjax.common.wording import counted, risk_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FOLDER, FOLDER_WITH_SCANS = "figures", "figures-with-scans"
"""The first can be shared like the page. Pictures that show a scan are kept apart, and off the page."""
SCANS_ARE_APART = f"Pictures with scans are kept off this page, and go to a run's folder {FOLDER_WITH_SCANS}."
_LONGEST_NAME = 80
_OURS, _MARK = "[0-9][0-9]*-*.svg", b"<dc:title>octjax</dc:title>"

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("octjax.reporting"), autoescape=True, undefined=jinja2.StrictUndefined
)
TEMPLATES.filters |= {"count": "{:,}".format, "counted": counted, "risk": risk_text}
TEMPLATES.globals["version"] = __version__


class Drawn(NamedTuple):
    figure: "Figure"
    name: str
    """It ends its file's name."""
    caption: str = ""
    shows_scans: bool = False


@dataclass
class Gallery:
    """The figures of one run."""

    on_page: set[str] = field(default_factory=set)
    """The pictures that the page has, of this run or of those before it."""
    files: dict[Path, str] = field(default_factory=dict)
    """The address of each inline SVG picture, by its file's path in the run."""

    def show(self, figures: Iterable[Drawn], *words: str, once: bool = False) -> list[dict[str, str]]:
        """Draws the figures that a generator yields, and returns the page's pictures with their captions.

        `words` begin their files' names. With `once`, a picture that the page has already is not returned.
        """
        shown = []
        with drawing.look():
            for figure, name, caption, shows_scans in figures:
                picture, folder = drawing.address(figure), FOLDER_WITH_SCANS if shows_scans else FOLDER
                # A name is numbered, as users' words may not differ in ASCII.
                stem = "-".join(re.findall("[a-z0-9]+", " ".join([*words, name]).lower()))[-_LONGEST_NAME:]
                number = 1 + sum(path.parent.name == folder for path in self.files)
                self.files[Path(folder, f"{number:02}-{stem}.svg")] = picture
                if not (shows_scans or (once and picture in self.on_page)):
                    shown.append({"picture": picture, "caption": caption})
                self.on_page.add(picture)
        return shown

    def save(self, run_folder: Path) -> None:
        """Writes the files, and removes those of an earlier page that this one lacks."""
        for folder in (FOLDER, FOLDER_WITH_SCANS):
            for earlier in (run_folder / folder).glob(_OURS):
                if earlier.relative_to(run_folder) not in self.files and _MARK in earlier.read_bytes():
                    earlier.unlink()
        for path, picture in self.files.items():
            (run_folder / path.parent).mkdir(exist_ok=True)
            write_whole(run_folder / path, base64.b64decode(picture.partition(",")[2]))
