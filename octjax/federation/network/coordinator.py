"""The coordinator's process. It runs one job at a time, and keeps each under jobs/ in its kit."""

import json
import logging
import threading
import traceback
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax

from octjax.common.files import Location, write_whole
from octjax.common.locks import locked
from octjax.common.spreadsheets import as_csv
from octjax.errors import InputError, OctjaxWarning, TrainingError, warn
from octjax.federation.core.in_process import Abandoned
from octjax.federation.core.loop import fit
from octjax.federation.core.messages import SiteDescription, from_bytes, to_bytes
from octjax.federation.core.planning import learns_from_validation, local_steps, server_config
from octjax.federation.network.agreement import agree, build_task, declared, empty_store
from octjax.federation.network.flare import listening
from octjax.federation.network.hub import Hub
from octjax.federation.network.jobs import JOB_FILE, TEST, Job
from octjax.federation.network.kits import COORDINATOR, Kit
from octjax.federation.network.remote import Sites
from octjax.federation.network.testing import read_model, results_table
from octjax.federation.network.training import Consortium
from octjax.inference.weights_file import is_saved
from octjax.reporting.wording import counted
from octjax.runtime.compilations import keep_compilations
from octjax.runtime.devices import DataMesh
from octjax.storage.learnt_from import identities
from octjax.storage.resume import claim
from octjax.storage.run import Run
from octjax.storage.task import Task
from octjax.training.tasks.predictor import digest

logger = logging.getLogger(__name__)

AGREED = "agreed.msgpack"


def serve(kit: Location) -> None:
    """Runs the coordinator until it is interrupted. It takes up any job that it had not finished."""
    opened = Kit.open(kit, COORDINATOR)
    with locked(opened.path / ".lock", opened.path, "This coordinator is running already."):
        keep_compilations()
        hub = Hub(opened, opened.path / "jobs")
        with listening(opened.address, opened.keys, hub.answer):
            logger.info(f"Listening on port {opened.address.port}, for {', '.join(opened.sites)}.")
            run_jobs(hub, threading.Event())


def run_jobs(hub: Hub, stopped: threading.Event) -> None:
    while not stopped.is_set():
        if name := hub.next_job():
            hub.finish(_run_job(hub, hub.folder / name))


def _run_job(hub: Hub, folder: Path) -> str:
    """Returns the state in which the job ends. What goes wrong is told to the organiser."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", OctjaxWarning)
        warnings.showwarning = lambda message, *_, **__: hub.note("warning", str(message))
        hub.stopping = lambda: False
        try:
            job = Job.from_bytes(content := (folder / JOB_FILE).read_bytes())
            hub.offer(job.name, content)
            hub.note("info", f"Job {job.name} ({job.kind}) for {', '.join(job.sites)}.")
            (_test if job.kind == TEST else _train)(Sites(hub, job), folder)
            return "finished" if hub.progress["state"] == "running" else "stopped"
        except Abandoned:
            if hub.stopping():
                raise SystemExit(128 + 15) from None
            return "stopped"
        except (InputError, TrainingError) as error:
            hub.note("error", str(error))
            return "refused" if isinstance(error, InputError) else "failed"
        except Exception as error:  # the coordinator outlives any job
            logger.warning(traceback.format_exc())
            hub.note("error", f"The coordinator failed: {error!r}")
            return "failed"


def _train(sites: Sites, folder: Path) -> None:
    job, plans = sites.job, _agree(sites, folder)
    assert sites.terms is not None
    store = empty_store(sites.terms, job.name)
    task = build_task(job, sites.terms, store, folder, targets=next(iter(plans.values()))["targets"])
    spec, steps = task.spec, local_steps(task.spec, [plan["description"] for plan in plans.values()])
    consortium = Consortium(
        task, sites, plans, server_config(spec), steps, spec.seed, DataMesh(jax.devices()[:1])
    )
    for site in consortium.descriptions:
        work = f"{counted(site.train_scans, 'scan')}, {counted(steps[site.name], 'step')} a round"
        sites.hub.note("info", f"Site {site.name}: {work}.")
    if learns_from_validation(task) and (
        few := [name for name, plan in plans.items() if not plan["validates"]]
    ):
        warn(f"Validation leaves out {', '.join(few)}, with too few validation patients.")
    start = "weights from the organiser" if job.weights else None
    record: dict[str, Any] = spec.record() | consortium.record() | {"start_from": start}
    if task.initial.encoder:
        record |= {"start_digest": digest(task.initial.encoder), "start_path": start}
    if "task" in sites.terms:
        record["task"] = asdict(Task.recorded(sites.terms["task"]))
    record["consortium"] = {
        "job": job.name,
        "lineage": job.lineage | {job.name: job.sites},
        "unknown_past": job.unknown_past,
    }
    with claim(folder / "run", record, store, identities(store, []), {}) as run:
        if is_saved(run.path / Run.ENCODER, record["steps"]):
            warn(
                "This job had finished, so its result is only fetched again. For a model of the sites' "
                "present scans, choose a workdir of another name."
            )
        fit(consortium, run, checkpoint_every=1)
    sites.hub.progress |= (
        {"round": spec.rounds, "rounds": spec.rounds} if sites.hub.progress["state"] == "running" else {}
    )


def _agree(sites: Sites, folder: Path) -> dict[str, dict[str, Any]]:
    """Settles the terms with every site, once, and returns their plans. A resumed job needs only a quorum."""
    job, everyone = sites.job, sites.to_all()
    if not (folder / AGREED).exists():
        if absent := sorted(set(job.sites) - set(sites.hub.connected())):
            sites.hub.note("info", f"Waiting up to {job.timeout:g} s for {', '.join(absent)} to join.")
        offers = sites.ask("describe", everyone, of_all=True)[0]
        sites.terms, notes = agree(offers, declared(job), job.allow_missing_classes)
        for level, text in notes:
            sites.hub.note(level, text)
        plans = sites.ask("plan", everyone, _checked_plan, of_all=True)[0]
        write_whole(folder / AGREED, to_bytes({"terms": json.dumps(sites.terms), "plans": plans}))
    agreed = from_bytes((folder / AGREED).read_bytes())
    sites.terms = json.loads(agreed["terms"])
    return {site: agreed["plans"][site] for site in job.sites}


def _checked_plan(site: str, plan: dict[str, Any]) -> dict[str, Any]:
    if min(sizes := [int(size) for size in plan["description"][1:]]) < 1:
        raise InputError("it has nothing to train on")
    return plan | {"description": SiteDescription(site, *sizes)}


def _test(sites: Sites, folder: Path) -> None:
    target = read_model(sites.job, folder).target
    replies = sites.ask_a_quorum("test", sites.to_all(), "the test")
    (folder / "run").mkdir(exist_ok=True)
    write_whole(folder / "run" / Run.RESULTS, as_csv(results_table(target, replies)))
