"""Trains across real hospitals, each in its own process.

It is federation over a network, on NVIDIA FLARE. Only weights and aggregates leave a site.
"""

# Each function imports its own work, since a site must set its memory up before pandas is imported.

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octjax.common.files import Location, local_path
from octjax.errors import BadOption, InputError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from octjax.federation.network.organiser import Status
    from octjax.storage.run import Run

logger = logging.getLogger(__name__)

DEMO_LABEL = "stage=late:healthy,early,intermediate"
DEMO_SIZES = {
    "small": (450, (104, 128), {"steps": 300, "rounds": 10, "batch_size": 32}),
    "smoke": (150, (32, 40), {}),
}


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
    print("Each kit holds a key. Hand it to its party by a safe way, and then delete your copy.")


def serve(kit: Location) -> None:
    """Runs the coordinator, which holds no scans, until it is interrupted.

    It takes up any job that it had not finished.

    Args:
        kit (--kit DIR): The coordinator's folder from `init`.
    """
    from octjax.federation.network import coordinator, kits

    coordinator.serve(kits.Kit.open(kit, kits.COORDINATOR))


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
    max_epsilon: float | None = None,
    other_sites: str | None = None,
    rename_class: Mapping[str, str] | Sequence[str] | None = None,
    fingerprints: Mapping[str, str] | Sequence[str] | None = None,
    secure_aggregation: str | None = None,
) -> None:
    """Runs a hospital's site on its own store, until it is interrupted.

    It dials out to the coordinator, and listens on no port. The rules that are given are written to site.json
    in the kit, and hold from then on. The first time, it makes the site's own key.

    Args:
        kit (--kit DIR): This site's folder from `init`.

    The site's rules:
        store (--data STORE): A folder made by `octjax prepare`.
        label (--label COLUMN...): The columns that jobs may read. At first there are none.
        jobs (--jobs KIND...): Those allowed, of pretraining, supervised, segmentation and test. At first
            all are.
        min_patients (--min-patients N): The fewest patients behind any figure that leaves, at first 5.
        max_epsilon (--max-epsilon E): The most that all jobs together may spend. It then takes only private
            jobs, until it is given `inf`.
        other_sites (--other-sites {trusted,untrusted}): Whether that ε counts on their shares of the noise,
            as it does at first.
        rename_class (--rename-class [COLUMN:]THEIRS=OURS...): The store's class, then the consortium's.
        fingerprints (--fingerprints SITE=FINGERPRINT...): Those of the other sites' keys, as their own
            people tell you. The site then masks its sums with no other key.
        secure_aggregation (--secure-aggregation RULE): At first `required`: in a consortium of three or more,
            it refuses to train without masks. `optional` allows that.
    """
    from octjax.evaluation.scoring.options import as_names
    from octjax.evaluation.scoring.renaming import parse_renames
    from octjax.federation.network import identity, kits, site

    site.join(
        opened := kits.Kit.open(kit, "site"),
        store=store and str(local_path(store).absolute()),
        labels=None if label is None else as_names(label),
        jobs=None if jobs is None else as_names(jobs),
        min_patients=min_patients,
        max_epsilon=max_epsilon,
        other_sites=other_sites,
        rename_class=None if rename_class is None else parse_renames(rename_class),
        fingerprints=None if fingerprints is None else identity.parse_fingerprints(fingerprints, opened),
        secure_aggregation=secure_aggregation,
    )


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
    unit: str = "",
    pooling: str = "",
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
        unit (--unit {scan,visit,eye,patient}): What gets one answer. By default, it is the config's `unit`.
        pooling (--pooling {attention,max,mean,features}): How a unit's slices give that answer.
        quorum (--quorum N): The fewest sites in a round. By default, it is over half of them, and for a
            private job all.
        timeout (--timeout SECONDS): A site that has not answered by then is left out of that round.
        allow_missing_classes (--allow-missing-classes): Goes on if a site truly has none of a class.

    Returns:
        The run. After a test, it has only `results`. `ConnectionError` is raised if no coordinator answers.
    """
    from octjax.federation.network import hub, kits, organiser

    opened, folder = kits.Kit.open(kit, kits.ORGANISER), local_path(workdir)
    if config is not None and model is None:
        job = organiser.training_job(opened.sites, folder, config, label, codes, unit, pooling)
    elif model is not None and config is None and not (codes or unit or pooling):
        job = organiser.scoring_job(opened.sites, folder, model, label, task)
    else:
        raise BadOption(
            "Give --config and any --codes, --unit or --pooling to train across the sites, or --model to "
            "test one at each."
        )
    if quorum is None:
        quorum = len(job.sites) if job.budget else len(job.sites) // 2 + 1
    job = replace(job, quorum=quorum, timeout=timeout, allow_missing_classes=allow_missing_classes)
    with opened.dial() as call:
        return organiser.follow(hub.Link(call, timeout), job, folder)


def stop(kit: Location) -> None:
    """Ends the job under way. Its finished rounds are kept, so the same `submit` goes on from them."""
    from octjax.federation.network import hub, kits

    with kits.Kit.open(kit, kits.ORGANISER).dial() as call:
        hub.Link(call).ask("stop")


def run_submit(kit: Location, workdir: Location | None = None, end: bool = False, **arguments: Any) -> None:
    """Prints the run's folder, or the scores of a test.

    Args:
        end (--stop): Ends the job under way. Its finished rounds are kept.
    """
    _leave_accelerators_to_sites()
    if end + (arguments.get("config") is not None) + ("model" in arguments) != 1:
        raise BadOption("Give one of --config, to train; --model, to test; or --stop.")
    if end:
        stop(kit)
    elif not workdir:
        raise InputError("Say where the result goes, with --workdir.", "missing-option")
    else:
        run = submit(kit, workdir, **arguments)
        print(f"{_table(run.results)}\n{run.path / run.RESULTS}" if "model" in arguments else run.path)


def status(kit: Location) -> "Status":
    """Shows who is connected, the round, when certificates expire, and a site's fingerprints.

    Args:
        kit (--kit DIR): Any party's folder from `init`.

    Returns:
        An object with `connected`, `absent`, `job`, `state`, `round`, `rounds`, `expires` and
        `fingerprints`.
    """
    from octjax.federation.network import kits, organiser

    return organiser.status(kits.Kit.open(kit))


def demo(workdir: Location = "octjax-consortium", size: str = "small") -> tuple["Run", "Run"]:
    """Runs a coordinator and three simulated sites on this computer.

    Args:
        workdir (--workdir DIR): The folder to write. The model is left in DIR/run.
        size: "small", or "smoke" to check only that every step runs.

    Returns:
        The trained run, and that of its test.
    """
    from octjax.commands.demo import claim_folder
    from octjax.commands.prepare import prepare
    from octjax.commands.simulate import simulate
    from octjax.common.spreadsheets import read_csv
    from octjax.federation.network.flare import flare
    from octjax.federation.network.local import running
    from octjax.storage.store import is_store
    from octjax.training.config.loading import load_config

    flare("fuel.f3.message")  # refuses at once if the extra is missing
    folder = claim_folder(local_path(workdir), f"consortium {size}")
    patients, pixels, overrides = DEMO_SIZES[size]

    logger.info(f"[1/4] Simulating {patients} patients at three hospitals, each with a store of its own")
    if not (manifest := folder / "cohort" / "manifest.csv").exists():
        simulate("oct", manifest.parent, patients=patients, size=pixels)
    flags = {}
    for site, scans in read_csv(manifest).groupby("site"):
        if not is_store(store := folder / "stores" / str(site)):
            own = manifest.with_stem(str(site))
            scans[["path", "patient_id", "eye", "date", "simulated", "stage"]].to_csv(own, index=False)
            prepare(own, store, size=pixels, split="50/25/25", stratify="stage")
        flags[str(site)] = ["--data", store, "--label", "stage", "--min-patients", 3]

    logger.info("[2/4] Making kits, and starting the coordinator and the three sites")
    with running(folder, flags) as consortium:
        logger.info("[3/4] Learning to tell late AMD from the earlier stages")
        config = load_config(f"supervised:{size}", overrides)
        run = submit(consortium.kit(), folder / "run", config=config, label=DEMO_LABEL)
        logger.info("[4/4] Testing the model on each hospital's own test patients")
        return run, submit(consortium.kit(), folder / "test", model=run)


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
