"""Takes a folder for a run, which starts or resumes there."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from octjax import __version__
from octjax.common.files import whole_file, write_whole
from octjax.common.hosts import by_leader, gather
from octjax.common.locks import locked
from octjax.errors import InputError
from octjax.storage.differences import check_same_run, describe
from octjax.storage.learnt_from import IDENTITY
from octjax.storage.migrations.run import check_names_are_free
from octjax.storage.run import Run
from octjax.storage.run_record import FORMAT_VERSION, as_recorded
from octjax.storage.store import Store

LOCK = ".lock"


@contextmanager
def claim(
    workdir: Path,
    config: dict[str, Any],
    store: Store,
    seen: pd.DataFrame,
    supplied: Mapping[str, object],
    moved: Mapping[str, str] | None = None,
) -> Iterator[Run]:
    """Locks the folder, and records a run that learns from the scans `seen` with the `supplied` objects.

    `moved` has the new path of each of the old record's paths that has moved.
    """
    about = {"fingerprint": store.fingerprint, "cohort": store.cohort, "simulated": store.simulated}
    text = _record(config, about | {"changes": len(store.history)}, supplied)
    if len(set(gather(hashlib.sha256(text.encode()).hexdigest()))) > 1:
        raise InputError(
            "The hosts differ in their config, store or versions. Give each the same command and files.",
            "hosts-differ",
        )
    run = Run(workdir)
    with ExitStack() as held:
        by_leader(lambda: _take(run, text, store, seen, moved or {}, held))
        if not all(gather((run.path / Run.RECORD).exists())):
            raise InputError(
                f"Some hosts cannot see {run.path}. Put the workdir on a shared file system.", "hosts-differ"
            )
        yield run
        gather(None)  # so that no host goes on before the results are written


def record_without_store(run: Run, config: dict[str, Any], fingerprint: str, simulated: bool) -> None:
    """Records a consortium's run, which lists nobody, since only its sites know whom it learnt from."""
    about = {"fingerprint": fingerprint, "cohort": "consortium", "simulated": simulated, "changes": 0}
    run.path.mkdir(exist_ok=True)
    _write(run.path, _record(config, about, {}), pd.DataFrame(columns=IDENTITY, dtype="str"))


def _record(config: dict[str, Any], store: dict[str, Any], supplied: Mapping[str, object]) -> str:
    libraries = {name: version(name) for name in ("jax", "flax", "optax", "orbax-checkpoint", "numpy")}
    about = {
        "format_version": FORMAT_VERSION,
        "versions": {"octjax": __version__} | libraries,
        "store": store,
    }
    about["supplied"] = {role: describe(thing) for role, thing in supplied.items()}
    return json.dumps(as_recorded(config | {"octjax": about}), indent=2)


def _take(
    run: Run, record: str, store: Store, seen: pd.DataFrame, moved: Mapping[str, str], held: ExitStack
) -> None:
    workdir = run.path
    if (workdir / Run.RECORD).exists():
        tables = run.score_tables()  # refuses another program's folder before anything is written in it
        check_names_are_free(run.stored_record(), tables)
        for path in filter(Path.exists, tables):
            _check_is_ours(path)
    elif workdir.exists() and (workdir.is_file() or any(path.name[0] != "." for path in workdir.iterdir())):
        raise InputError(
            f"{workdir} exists and is not a run. Choose a new or empty folder as the workdir.", "not-a-run"
        )
    workdir.mkdir(parents=True, exist_ok=True)
    refusal = f"Another process is working in {workdir}. Stop it, or choose another workdir."
    held.enter_context(locked(workdir / LOCK, workdir, refusal))
    if run.has_results():
        check_same_run(run, json.loads(record), store, seen, moved)
        if run.step and not (workdir / Run.CHECKPOINTS).exists():
            raise InputError(
                f"{workdir} has lost its {Run.CHECKPOINTS}, so it cannot be resumed, and starting again "
                "would replace its encoder. Choose another workdir.",
                "lost-checkpoints",
            )
    _write(workdir, record, seen)


def _write(workdir: Path, record: str, seen: pd.DataFrame) -> None:
    write_whole(workdir / Run.RECORD, f"{record}\n".encode())
    with whole_file(workdir / Run.TRAINED_ON) as file:
        seen.to_parquet(file, index=False)


def _check_is_ours(table: Path) -> None:
    """Refuses to replace a file that a user has put in the place of one of the run's tables."""
    with table.open("rb") as file:
        if not file.read(40).replace(b'"', b"").startswith(b"cohort,task,encoder,"):
            raise InputError(
                f"This run writes a {table.name} of its own, unlike this. Move {table} elsewhere.", "run-file"
            )
