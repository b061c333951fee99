"""What a user names as an encoder: where it is, also after its folder has moved, and how it was made."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from octjax.common.files import Location
from octjax.inference.encoder import Encoder
from octjax.inference.importing import LAYOUTS
from octjax.storage.learnt_from import run_behind
from octjax.storage.run import Run

_PARTS = re.compile(rf"(?:(\d+)x(\d+):)?(?:({'|'.join(LAYOUTS)}):)?(.*)", re.DOTALL)


class Source(NamedTuple):
    """Such as `112x252:simclr:FILE`, whose size and layout may be left out."""

    place: str
    """A path, hf:REPO or random:ARCHITECTURE."""
    layout: str | None = None
    size: tuple[int, int] | None = None

    @classmethod
    def parse(cls, text: Location) -> "Source":
        height, width, layout, place = _PARTS.findall(os.fspath(text))[0]
        return cls(place, layout or None, (int(height), int(width)) if height else None)

    def __str__(self) -> str:
        return ":".join(filter(None, [self.size and "{}x{}".format(*self.size), self.layout, self.place]))

    @property
    def path(self) -> Path:
        return Path(self.place).expanduser()

    @property
    def run(self) -> Run | None:
        return run_behind(self.place) if self.place else None

    @property
    def untrained(self) -> bool:
        return self.place.startswith("random:")

    def at(self, path: Path) -> "Source":
        """Returns the same source at this path, as it can be found from any folder."""
        # In Hugging Face's cache a file links to a blob, which has no suffix and no config beside it.
        blob = path.is_file() and not path.resolve().suffix
        return self._replace(place=str(path.parent.resolve() / path.name if blob else path.resolve()))

    def located(self) -> "Source":
        return self.at(self.path) if self.path.exists() else self

    def places(self, run: Run) -> list["Source"]:
        """Returns where a source that the run recorded may be now, with the likeliest place first."""
        path, here = self.path, run.path.resolve()
        if not path.is_absolute():  # hf:REPO, random:ARCHITECTURE, or a layout with a path as it was typed
            return [self.located()]
        if way := run.info.relative_paths.get(str(self)):
            paths = [here / way, path]
        else:  # A move changes a path's start, and keeps its end.
            ends = [Path(*path.parts[n:]) for n in range(1, len(path.parts))]
            paths = [path, *(folder / end for folder in here.parents for end in ends)]
        # Unlike Path.exists, this passes over a forbidden folder.
        return list(dict.fromkeys(map(self.at, filter(os.path.exists, paths))))

    def has_unknown_past(self, encoder: Encoder | None) -> bool:
        """Whether its encoder, or the weights that it started from, learnt from scans that no run lists."""
        run = self.run
        return bool(run.at_sites or (encoder and encoder.origin)) if run else not self.untrained

    def history(self, encoder: Encoder | None) -> str:
        """Says how its encoder was made, in words that name no path."""
        origin = encoder and encoder.origin
        if self.untrained:
            words = "untrained"
        elif (run := self.run) and run.info.method == "private_head":
            words = "frozen under a private head"
        elif run:
            record = run.info
            pairs = f" on {record.pairs['rule']} pairs" if record.pairs else ""
            method = "a user's method" if record.supplied else f"{record.method}{pairs}"
            words = f"{method}, {run.step:,} of {record.steps:,} steps, seed {record.seed}"
            words += ", from pretrained weights" if origin else ""
        else:
            words = "pretrained weights" if encoder else "features from a file"
        return f"{words} ({origin})" if origin else words


def relative_paths(sources: Iterable[str | None], workdir: Path) -> dict[str, str]:
    """Returns the way from the workdir to each source that is a file or a folder."""
    paths = {source: Source.parse(source).path for source in sources if source}
    return {source: way_to(path, workdir) for source, path in paths.items() if path.is_absolute()}


def way_to(path: Path, workdir: Path) -> str:
    start = workdir.resolve()
    return (Path(os.path.relpath(path, start)) if path.drive == start.drive else path).as_posix()
