"""The organiser's commands: handing in a job and fetching its result, and asking how things stand."""

import copy
import json
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from ml_collections import ConfigDict

from octjax.common.files import Location, local_path, write_whole
from octjax.common.progress import progress
from octjax.errors import InputError, TrainingError, warn
from octjax.evaluation.model_file import write_model_file
from octjax.evaluation.model_loading import load_model
from octjax.federation.network.agreement import declared
from octjax.federation.network.jobs import FETCHED, Job
from octjax.federation.network.kits import ORGANISER, Kit
from octjax.federation.network.wire import Link, printable
from octjax.inference.weights_file import save_encoder
from octjax.ingest.staging import temporary_folder
from octjax.storage.migrations.run import former_defaults
from octjax.storage.run import Run
from octjax.targets.codes import as_codes
from octjax.training.config.loading import load_config
from octjax.training.config.reading import read_spec
from octjax.training.config.resuming import with_defaults
from octjax.training.tasks.initial_weights import InitialWeights

logger = logging.getLogger(__name__)

MARKER = "job.json"
WARNING_DAYS = 30


def submit(
    kit: Location,
    workdir: Location,
    *,
    config: ConfigDict | str | None = None,
    model: Location | None = None,
    label: str = "",
    codes: str | Sequence[str] = (),
    task: str | None = None,
    quorum: int | None = None,
    timeout: float = 3_600.0,
    allow_missing_classes: bool = False,
) -> Run:
    """Trains a `config` across the sites or tests a `model` at each, waits, and fetches the result.

    The same call resumes the job. A site that has not answered after `timeout` seconds is left out of that
    round, as long as a `quorum` remains: by default, over half of the sites.
    """
    opened = Kit.open(kit, ORGANISER)
    if codes:
        config = copy.deepcopy(load_config(config) if isinstance(config, str) else config)
        if config is None or "task" not in config:
            raise InputError("--codes is for a --config that learns from a label.")
        with config.unlocked():
            config.task.codes = as_codes(codes)
    job = make_job(opened.sites, local_path(workdir), config, model, label, task)
    quorum = len(job.sites) // 2 + 1 if quorum is None else quorum
    job = replace(job, quorum=quorum, timeout=timeout, allow_missing_classes=allow_missing_classes)
    with opened.dial() as call:
        return follow(Link(call, timeout), job, local_path(workdir))


def stop(kit: Location) -> None:
    """Ends the job under way. Its finished rounds are kept, so the same `submit` goes on from them."""
    with Kit.open(kit, ORGANISER).dial() as call:
        Link(call).ask("stop")


def make_job(
    sites: Sequence[str],
    workdir: Path,
    config: ConfigDict | str | None,
    model: Location | None = None,
    label: str = "",
    task: str | None = None,
) -> Job:
    """Reads any weights here, so that the job names no file."""
    if (config is None) == (model is None):
        raise InputError("Give --config to train across the sites, or --model to test one at each.")
    title = workdir.resolve().name
    if model is not None:
        fixed = load_model(model, None, task, label)
        fixed.task_in(label)
        with _scratch_file() as file:
            write_model_file([fixed], file)
            return Job(title, list(sites), {}, label, *_past(fixed.runs or [None]), weights=file.read_bytes())
    assert config is not None
    marker = workdir / MARKER
    begun = json.loads(marker.read_bytes()).get("config", {}) if marker.is_file() else {}
    loaded = config if isinstance(config, ConfigDict) else load_config(config)
    loaded = with_defaults(loaded, former_defaults(begun), workdir)
    spec, weights, past = read_spec(loaded, "federate"), b"", _past([])
    if (initial := InitialWeights.load(spec)).encoder:
        past = past if str(spec.start_from).startswith("random:") else _past([initial.run])
        with _scratch_file() as file:
            save_encoder(replace(initial.encoder, origin=initial.origin), file, 0, 0)
            weights = file.read_bytes()
    values = json.loads(
        json.dumps({key: x for key, x in loaded.to_dict().items() if key not in ("start_from", "custom")})
    )
    values |= {"start_from": None} if "start_from" in loaded else {}
    job = Job(
        title, sorted(set(map(str, spec.federated.sites or sites))), values, label, *past, weights=weights
    )
    declared(job)
    return job


def follow(link: Link, job: Job, workdir: Path) -> Run:
    """Hands the job in, shows how it goes, and fetches its result. It outlasts a coordinator's restart."""
    _claim(workdir, job)
    link.upload("job", job.to_bytes())
    logger.info("Interrupting this command leaves the job running, and the same command follows it again.")
    rounds, told, done, started, error = job.config.get("rounds", 0), 0, 0, None, ""
    with progress("Rounds", rounds, quiet=not rounds) as advance:
        while True:
            now = link.ask("status", notes_from=told)
            if started != (started := now["started"]) and told:
                told = 0  # another coordinator has other notes
                continue
            if now["job"] != job.name:
                raise TrainingError(
                    "The coordinator has gone on to another job. Give the same command again."
                )
            for level, text in now["notes"]:
                if level == "error":
                    error = printable(text)
                else:
                    (warn if level == "warning" else logger.info)(printable(text))
            advance(max(now["round"] - done, 0), f"connected: {', '.join(now['connected'])}")
            told, done = told + len(now["notes"]), max(now["round"], done)
            if now["state"] not in ("running", "stopping"):
                break
            time.sleep(0.2)
    if now["state"] != "finished":
        raise (InputError if now["state"] == "refused" else TrainingError)(error or "The job was stopped.")
    for name in filter(link.ask("files").__contains__, FETCHED):
        write_whole(workdir / name, link.download(name))
    return Run(workdir)


@dataclass(frozen=True)
class Status:
    connected: list[str]
    absent: list[str]
    job: str
    state: str
    """"idle", "running", "stopping", "finished", "stopped", "refused" or "failed"."""
    round: int
    """The number that are finished."""
    rounds: int
    expires: dict[str, str]

    def __str__(self) -> str:
        rounds = f", {self.round} of {self.rounds} rounds done" if self.rounds else ""
        lines = {
            "connected": ", ".join(self.connected) or "nobody",
            "absent": ", ".join(self.absent) or "nobody",
            "job": f"{self.job}: {self.state}{rounds}" if self.job else "none",
            "certificates": f"the first expires on {min(self.expires.values())}",
        }
        return "\n".join(f"{name:<14}{text}" for name, text in lines.items())


def status(kit: Location) -> Status:
    """Returns who is connected, how far the job is, and when the certificates expire. Any kit may ask."""
    opened = Kit.open(kit)
    if (date.fromisoformat(last := min(opened.expires.values())) - date.today()).days <= WARNING_DAYS:
        warn(f"The certificates' last day is {last}. The organiser must make new kits with `init`.")
    with opened.dial() as call:
        now = Link(call).ask("status")
    present = [name for name in opened.sites if name in now["connected"]]
    absent = [name for name in opened.sites if name not in present]
    words = printable(now["job"]), printable(now["state"])
    return Status(present, absent, *words, int(now["round"]), int(now["rounds"]), opened.expires)


def _past(runs: Sequence[Run | None]) -> tuple[dict[str, list[str]], bool]:
    """Returns the consortium's jobs that these runs come from, and whether they learnt from anything else."""
    jobs = [run.info.consortium if run else None for run in runs]
    lineage = {name: sites for job in jobs if job for name, sites in job.lineage.items()}
    return lineage, any(job is None or job.unknown_past for job in jobs)


def _claim(workdir: Path, job: Job) -> None:
    """Marks a new or empty folder as this job's. Any other folder must be this job's already."""
    marker = workdir / MARKER
    used = workdir.is_file() or any(path.name[0] != "." for path in workdir.glob("*"))
    if used and not (marker.is_file() and f'"name": "{job.name}"'.encode() in marker.read_bytes()):
        raise InputError(f"{workdir} holds something other than this job. Choose a new or empty folder.")
    workdir.mkdir(parents=True, exist_ok=True)
    if not marker.is_file():  # It keeps the config as the job began.
        write_whole(marker, job.as_json().encode())


@contextmanager
def _scratch_file() -> Iterator[Path]:
    with temporary_folder() as folder:
        yield folder / "weights.safetensors"
