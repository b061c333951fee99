"""Finds an evaluation's encoders again, also after the folder that holds them and it has moved."""

import os
from collections.abc import Iterable
from pathlib import Path

from octjax.inference.load import split_prefixes
from octjax.storage.run import Run


def locate(source: str | os.PathLike[str]) -> str:
    """Returns a source as it can be found from any folder."""
    layout, path = _split(os.fspath(source))
    return f"{layout}{_resolved(path)}" if path.exists() else os.fspath(source)


def relative_paths(sources: Iterable[str | None], workdir: Path) -> dict[str, str]:
    """Returns the way from the workdir to each source that is a file or a folder."""
    paths = {source: _split(source)[1] for source in sources if source}
    return {source: way_to(path, workdir) for source, path in paths.items() if path.is_absolute()}


def way_to(path: Path, workdir: Path) -> str:
    start = workdir.resolve()
    return (Path(os.path.relpath(path, start)) if path.drive == start.drive else path).as_posix()


def places(source: str, run: Run) -> list[str]:
    """Returns where a source that the run recorded may be now, with the likeliest place first."""
    (layout, path), here = _split(source), run.path.resolve()
    if not path.is_absolute():  # hf:REPO, random:ARCHITECTURE, or a layout with a path as it was typed
        return [locate(source)]
    ways = run.info.relative_paths
    if source in ways:
        paths = [here / ways[source], path]
    else:
        # The first release kept no relative paths. A move changes a path's start, and keeps its end.
        ends = [Path(*path.parts[n:]) for n in range(1, len(path.parts))]
        paths = [path, *(folder / end for folder in here.parents for end in ends)]
    present = filter(os.path.exists, paths)  # unlike Path.exists, it passes over a forbidden folder
    return list(dict.fromkeys(f"{layout}{_resolved(path)}" for path in present))


def _resolved(path: Path) -> Path:
    """In Hugging Face's cache a file links to a blob, which has no suffix and no config beside it."""
    resolved = path.resolve()
    return path.parent.resolve() / path.name if path.is_file() and not resolved.suffix else resolved


def _split(source: str) -> tuple[str, Path]:
    """Returns what stands before a source's path, such as "simclr:", and the path."""
    prefixes, path = split_prefixes(source)
    return prefixes, Path(path).expanduser()
