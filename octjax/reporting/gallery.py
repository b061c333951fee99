"""Gathers the figures of a run's page, so that each can also be saved as a file for a paper."""

import base64
import re
from dataclasses import dataclass, field
from pathlib import Path

from octjax.common.files import write_whole

FOLDER, FOLDER_WITH_SCANS = "figures", "figures-with-scans"
"""The first can be shared like the page. Pictures that show a scan are kept apart, and off the page."""
SCANS_ARE_APART = f"Pictures with scans are kept off this page, and go to a run's folder {FOLDER_WITH_SCANS}."
_LONGEST_NAME = 80
_OURS, _MARK = "[0-9][0-9]*-*.svg", b"<dc:title>octjax</dc:title>"


@dataclass
class Gallery:
    files: dict[Path, str] = field(default_factory=dict)
    """The address of each inline SVG picture, by its file's path in the run."""

    def add(self, picture: str, *words: str, folder: str = FOLDER) -> None:
        """Keeps a picture for saving. Its name is numbered, as users' words may not differ in ASCII."""
        stem = "-".join(re.findall("[a-z0-9]+", " ".join(words).lower()))[-_LONGEST_NAME:]
        number = 1 + sum(path.parent.name == folder for path in self.files)
        self.files[Path(folder, f"{number:02}-{stem}.svg")] = picture

    def show(self, picture: str | None, caption: str, *words: str) -> dict[str, str] | None:
        """Keeps a picture, if there is one, and returns what the page needs to show it."""
        if not picture:
            return None
        self.add(picture, *words)
        return {"picture": picture, "caption": caption}

    def save(self, run_folder: Path) -> None:
        """Writes the files, and removes those of an earlier page that this one lacks."""
        for folder in (FOLDER, FOLDER_WITH_SCANS):
            for earlier in (run_folder / folder).glob(_OURS):
                if earlier.relative_to(run_folder) not in self.files and _MARK in earlier.read_bytes():
                    earlier.unlink()
        for path, picture in self.files.items():
            (run_folder / path.parent).mkdir(exist_ok=True)
            write_whole(run_folder / path, base64.b64decode(picture.partition(",")[2]))
