"""The coordinator's process. It runs one job at a time, and keeps each under jobs/ in its kit."""

import logging
import traceback
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from flax.serialization import msgpack_restore

from octjax.common.files import write_whole
from octjax.common.locks import locked
from octjax.common.wording import counted
from octjax.errors import InputError, TrainingError, diverting_warnings, warn
from octjax.federation.core.federation import Federation
from octjax.federation.core.fixed_point import narrowed
from octjax.federation.core.local_training import LocalTraining
from octjax.federation.core.loop import fit
from octjax.federation.core.messages import (
    AcceptIns,
    DescribeIns,
    ScoreIns,
    SiteDescription,
    SumsIns,
    SurveyIns,
    to_bytes,
    typed,
)
from octjax.federation.core.private import PrivateFederation
from octjax.federation.core.server import Abandoned
from octjax.federation.network.agreement import agree
from octjax.federation.network.flare import listening
from octjax.federation.network.hub import Hub
from octjax.federation.network.jobs import JOB_FILE, TEST, Job
from octjax.federation.network.kits import Kit
from octjax.federation.network.remote import Remote
from octjax.federation.network.site_scores import results_table
from octjax.inference.files import is_saved
from octjax.privacy.budget import in_words
from octjax.runtime.compilations import keep_compilations
from octjax.storage.migrations.job import AGREEMENT_FORMAT, upgrade_agreement
from octjax.storage.resume import record_without_store
from octjax.storage.run import Run
from octjax.training.tasks.base import Terms

logger = logging.getLogger(__name__)

AGREED = "agreed.msgpack"


class Agreement(NamedTuple):
    """What is settled with every site before the first round. A job's folder stores these fields by name."""

    terms: Terms
    sites: dict[str, SiteDescription]
    format_version: int = AGREEMENT_FORMAT
    masked: bool = False  # from the first round on


def serve(kit: Kit) -> None:
    with locked(kit.path / ".lock", kit.path, "This coordinator is running already."):
        keep_compilations()
        hub = Hub(kit)
        with listening(kit.address, kit.keys, hub.answer, hub.answer_by_size):
            logger.info(f"Listening on port {kit.address.port}, for {', '.join(kit.sites)}.")
            while True:
                if name := hub.next_job():
                    hub.finish(run_job(hub, hub.folder / name))


def run_job(hub: Hub, folder: Path) -> str:
    """Returns the state in which the job ends. What goes wrong is told to the organiser."""
    with diverting_warnings(lambda warning: hub.note("warning", str(warning), warning.code)):
        hub.stopping = lambda: False
        try:
            job = Job.from_bytes((folder / JOB_FILE).read_bytes())
            hub.note("info", f"Job {job.name} ({job.kind}) for {', '.join(job.sites)}.")
            (_test if job.kind == TEST else _train)(Remote(hub, job), Run(folder / "run"))
            return "finished" if hub.progress["state"] == "running" else "stopped"
        except Abandoned:
            if hub.stopping():
                raise SystemExit(128 + 15) from None
            return "stopped"
        except (InputError, TrainingError) as error:
            hub.note("error", str(error), error.code)
            return "refused" if isinstance(error, InputError) else "failed"
        except Exception as error:  # the coordinator outlives any job
            logger.warning(traceback.format_exc())
            hub.note("error", f"The coordinator failed: {error!r}", "job-failed")
            return "failed"


def _train(remote: Remote, run: Run) -> None:
    job, hub, folder = remote.job, remote.hub, run.path.parent
    remote.check_unchanged()
    if not (folder / AGREED).exists():  # A resumed job then needs only a quorum.
        write_whole(folder / AGREED, to_bytes(_settle(remote)))
    stored = upgrade_agreement(msgpack_restore((folder / AGREED).read_bytes()))
    terms, sites, _, masked = typed(Agreement, stored)
    remote.terms, remote.sites = terms, {site: sites[site] for site in job.sites}
    task = job.task(terms, folder)
    federation = (PrivateFederation if job.budget else Federation).plan(remote, task, LocalTraining(task))
    for site, steps in () if job.budget else federation.steps.items():
        work = f"{counted(sites[site].train_scans, 'scan')}, {counted(steps, 'step')} a round"
        hub.note("info", f"Site {site}: {work}.")
    federation.warn_of_unvalidated()
    if federation.guarantee:
        hub.note("info", in_words(federation.guarantee))
    checked = [site for site in job.sites if sites[site].checked_keys]
    if not job.masked:
        warn("Without secure aggregation, the coordinator sees each site's own update.", "unmasked")
    elif unchecked := [site for site in job.sites if site not in checked]:
        hub.note("info", f"Sums are masked. No fingerprints were checked at {', '.join(unchecked)}.")

    start = "weights from the organiser" if job.weights else None
    record: dict[str, Any] = task.spec.record() | federation.record() | {"start_from": start}
    if encoder := task.initial.encoder:
        record |= {"start_digest": encoder.digest, "start_path": start}
    record |= {"task": asdict(terms.label)} if terms.label else {}
    past = {"lineage": job.lineage | {job.name: job.sites}, "unknown_past": job.unknown_past}
    past |= {"masked": masked, "checked_keys": checked}
    # The job's name is a digest of all that could make this another run.
    record_without_store(run, record | {"consortium": {"job": job.name, **past}}, job.name, terms.simulated)
    if is_saved(run.path / Run.ENCODER, record["steps"]):
        warn(
            "This job had finished, so its result is only fetched again. For a model of the sites' "
            "present scans, choose a workdir of another name.",
            "finished-job",
        )
    fit(federation, run, checkpoint_every=1, only_last_model=True)
    hub.progress |= dict.fromkeys(("round", "rounds"), task.spec.rounds)


def _settle(remote: Remote) -> Agreement:
    job, hub = remote.job, remote.hub
    if absent := sorted(set(job.sites) - set(hub.connected())):
        hub.note("info", f"Waiting up to {job.timeout:g} s for {', '.join(absent)} to join.")
    remote.ask_all(AcceptIns())  # No site says anything of its store while another may yet refuse the job.
    surveys = remote.ask_all(SurveyIns())
    remote.terms = terms = agree(surveys, job.needs.label, job.allow_missing_classes, bool(job.budget))
    if any(survey.classes for survey in surveys.values()):
        found = "; ".join(f"{site} has {', '.join(survey.classes)}" for site, survey in surveys.items())
        hub.note("info", f"Classes: {found}.")
    remote.ask_all(AcceptIns())  # Nor does a count or a sum leave until all have accepted these terms.
    sites = remote.ask_all(DescribeIns())
    sums = narrowed(remote.add_up_all(SumsIns()).values["total"])
    return Agreement(replace(terms, sums=sums), sites, masked=job.masked)


def _test(remote: Remote, run: Run) -> None:
    model: Any = remote.job.model(run.path.parent)
    willing = remote.ask(dict.fromkeys(remote.job.sites, AcceptIns()), "the test", "the job's")
    replies = remote.ask(dict.fromkeys(willing, ScoreIns()), "the test", "the job's")
    run.path.mkdir(exist_ok=True)
    run.write_table("results", results_table(model.target, replies))
