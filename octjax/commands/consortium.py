"""Trains across real hospitals, each in its own process.

It is federation over a network, on NVIDIA FLARE. Only weights and aggregates leave a site.
"""

# Each function imports its own work, since a site must set its memory up before pandas is imported.

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octjax.common.files import Location
from octjax.errors import InputError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from octjax.federation.network.organiser import Status
    from octjax.storage.run import Run


def init(sites: Sequence[str], address: str, out: Location) -> dict[str, Path]:
    """Makes a kit for each site, the coordinator and the organiser.

    The key that signs the certificates is not kept, so nobody can be added later.

    Args:
        sites (--sites NAME...): The hospitals.
        address (--address HOST:PORT): Where the sites will reach the coordinator.
        out (--out DIR): A new or empty folder.

    Returns:
        The kits' folders, by party.
    """
    from octjax.federation.network import kits

    return kits.init(sites, address, out)


def run_init(**arguments: Any) -> None:
    for name, path in init(**arguments).items():
        print(f"{name}: {path}")
    print("Each kit holds a private key. Hand it to its party by a safe way, and then delete your copy.")


def serve(kit: Location) -> None:
    """Runs the coordinator, which holds no scans, until it is interrupted.

    It takes up any job that it had not finished.

    Args:
        kit (--kit DIR): The coordinator's folder from `init`.
    """
    from octjax.federation.network import coordinator

    coordinator.serve(kit)


def run_serve(**arguments: Any) -> None:
    from octjax.runtime import cpu

    _leave_accelerators_to_sites()
    cpu.keep_freed_memory()
    serve(**arguments)


def join(
    kit: Location,
    store: Location | None = None,
    *,
    label: str | Sequence[str] | None = None,
    jobs: str | Sequence[str] | None = None,
    min_patients: int | None = None,
    rename_class: Mapping[str, str] | Sequence[str] | None = None,
) -> None:
    """Runs a hospital's site on its own store, until it is interrupted.

    It dials out to the coordinator, and listens on no port. The rules that are given are written to site.json
    in the kit, and hold from then on.

    Args:
        kit (--kit DIR): This site's folder from `init`.

    The site's rules:
        store (--data STORE): A folder made by `octjax prepare`.
        label (--label COLUMN...): The columns that jobs may read. At first there are none.
        jobs (--jobs KIND...): Those allowed, of pretraining, supervised, segmentation and test. At first
            all are.
        min_patients (--min-patients N): The fewest patients behind any score or bin that leaves, at first 5.
        rename_class (--rename-class [COLUMN:]THEIRS=OURS...): The store's class, then the consortium's.
    """
    from octjax.federation.network import site

    site.join(kit, store, label=label, jobs=jobs, min_patients=min_patients, rename_class=rename_class)


def run_join(**arguments: Any) -> None:
    from octjax.runtime import cpu

    cpu.keep_freed_memory()  # A site trains on one device, which then has all the cores.
    join(**arguments)


def submit(
    kit: Location,
    workdir: Location,
    *,
    config: "ConfigDict | str | None" = None,
    model: Location | None = None,
    label: str = "",
    codes: str | Sequence[str] = (),
    task: str | None = None,
    quorum: int | None = None,
    timeout: float = 3_600.0,
    allow_missing_classes: bool = False,
) -> "Run":
    """Trains across the sites or tests a model at each, and fetches the result.

    Args:
        kit (--kit DIR): The organiser's folder from `init`.
        config (--config CONFIG): Any config of `pretrain` or `train`, to train across the sites.
        model (--model RUN|FILE): A model to test on each site's test split.
        quorum (--quorum N): The fewest sites in a round. By default, it is over half of them.
        timeout (--timeout SECONDS): A site that has not answered by then is left out of that round.
        allow_missing_classes (--allow-missing-classes): Goes on if a site truly has none of a class.

    Returns:
        The run. After a test, it has only `results`. `ConnectionError` is raised if no coordinator answers.
    """
    from octjax.federation.network import organiser

    rules: dict[str, Any] = {
        "quorum": quorum,
        "timeout": timeout,
        "allow_missing_classes": allow_missing_classes,
    }
    return organiser.submit(
        kit, workdir, config=config, model=model, label=label, codes=codes, task=task, **rules
    )


def stop(kit: Location) -> None:
    """Ends the job under way. Its finished rounds are kept, so the same `submit` goes on from them."""
    from octjax.federation.network import organiser

    organiser.stop(kit)


def run_submit(kit: Location, workdir: Location | None = None, end: bool = False, **arguments: Any) -> None:
    """Prints the run's folder, or the scores of a test.

    Args:
        end (--stop): Ends the job under way. Its finished rounds are kept.
    """
    _leave_accelerators_to_sites()
    if end + (arguments.get("config") is not None) + ("model" in arguments) != 1:
        raise InputError("Give one of --config, to train; --model, to test; or --stop.")
    if end:
        stop(kit)
    elif not workdir:
        raise InputError("Say where the result goes, with --workdir.")
    else:
        run = submit(kit, workdir, **arguments)
        print(f"{_table(run.results)}\n{run.path / run.RESULTS}" if "model" in arguments else run.path)


def status(kit: Location) -> "Status":
    """Shows who is connected, the round, and when certificates expire.

    Args:
        kit (--kit DIR): Any party's folder from `init`.

    Returns:
        An object with `connected`, `absent`, `job`, `state`, `round`, `rounds` and `expires`.
    """
    from octjax.federation.network import organiser

    return organiser.status(kit)


def demo(workdir: Location = "octjax-consortium", size: str = "small") -> tuple["Run", "Run"]:
    """Runs a coordinator and three simulated sites on this computer.

    Args:
        workdir (--workdir DIR): The folder to write. The model is left in DIR/run.
        size: "small", or "smoke" to check only that every step runs.

    Returns:
        The trained run, and that of its test.
    """
    from octjax.federation.network import local

    return local.demo(workdir, size)


def run_demo(smoke: bool = False, **arguments: Any) -> None:
    _leave_accelerators_to_sites()
    trained, tested = demo(size="smoke" if smoke else "small", **arguments)
    luck = " With --smoke, they are also luck." * smoke
    print(f"\nThese scans are simulated, so the figures say nothing about real eyes.{luck}\n")
    print(_table(tested.results))
    print(f"\nThe run: {trained.path}\nWhat a site sent: {trained.path.parent / 'kits' / 'A' / 'sent.jsonl'}")


def _table(results: Any) -> str:
    """Returns each site's main metric and operating point, with 95% intervals."""
    from octjax.common.wording import with_interval

    rows = results[results["metric"].isin([results["metric"].iloc[0], "sensitivity", "specificity"])]
    rows = rows.assign(text=[with_interval(row.value, row.low, row.high) for row in rows.itertuples()])
    table = rows.pivot_table("text", ["site", "patients"], "metric", "first", "", sort=False)
    return table.rename_axis(columns=None).reset_index().to_string(index=False)


def _leave_accelerators_to_sites() -> None:
    """Only sites train, but JAX would take three quarters of a GPU's memory to hold or average weights."""
    import jax

    jax.config.update("jax_platforms", "cpu")  # not in the environment, which the demo's sites inherit
