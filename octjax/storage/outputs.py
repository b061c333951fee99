"""Keeps a command from writing over what it reads, or over the files of a run or a store."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from octjax.errors import InputError
from octjax.storage.run import Run
from octjax.storage.store import is_store

_OF_A_RUN = (
    *(Run.ENCODER, "predictors.safetensors", Run.RESULTS, Run.TABLE, Run.REPORT, "repeats.csv"),
    *("differences.csv", "labels_needed.csv", "sites.csv", "tests.csv", "correlations.csv", "curves.csv"),
)


def check_output(out: Path, reads: Iterable[object], overwrite: bool) -> None:
    """Raises `InputError` unless the file `out` may be written. `reads` may hold any of a command's inputs.

    A run's report may be written again by a command that reads that run.
    """
    if is_store(folder := out.resolve().parent):
        raise InputError(
            f"{out} lies in a store, which holds only its own files. Choose another --out.", "out-in-store"
        )
    name, in_a_run = out.resolve().name.lower(), (folder / Run.TRAINED_ON).exists()  # case may not count
    belongs = f"{out} belongs to the run in {folder}. Choose another --out."
    if in_a_run and folder / name in Run(folder).score_tables():  # even before the run has written it
        raise InputError(belongs, "run-file")
    if not out.exists():
        return
    inputs = [path for path in _paths(list(reads)) if path.exists()]
    if any(map(out.samefile, inputs)):
        raise InputError(
            f"{out} is read by this command, so it cannot be written. Choose another --out.", "out-is-input"
        )
    redrawn = name == Run.REPORT and any(map(folder.samefile, inputs))
    if in_a_run and name in _OF_A_RUN and not redrawn:
        raise InputError(belongs, "run-file")
    if not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or pass --overwrite.", "out-exists")


def check_output_folder(out: Path, reads: Iterable[object]) -> None:
    """Raises `InputError` if the folder `out` lies in a store, or holds something that the command reads."""
    if is_store(out.resolve().parent):
        raise InputError(
            f"{out} lies in a store, which holds only its own files. Choose another --out.", "out-in-store"
        )
    for path in _paths(list(reads)):
        if path.exists() and path.resolve().is_relative_to(out.resolve()):
            raise InputError(
                f"{out} holds {path}, which this command reads. Choose another --out.", "out-is-input"
            )


def _paths(given: object) -> list[Path]:
    if isinstance(given, str | os.PathLike):
        return [path := Path(given).expanduser(), path / "manifest.csv"]  # a folder stands for its manifest
    if isinstance(given, Mapping | list | tuple):
        parts = given.values() if isinstance(given, Mapping) else given
        return [path for part in parts for path in _paths(part)]
    return []
