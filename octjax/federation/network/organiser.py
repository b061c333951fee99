"""The organiser's commands: handing in a job and fetching its result, and asking how things stand."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import safetensors.numpy
from ml_collections import ConfigDict

from octjax.common.files import Location, write_whole
from octjax.common.progress import progress
from octjax.errors import BadOption, InputError, TrainingError, warn
from octjax.federation.core.messages import printable
from octjax.federation.network.hub import Link
from octjax.federation.network.identity import known_fingerprints
from octjax.federation.network.jobs import FETCHED, Job, short_digests
from octjax.federation.network.kits import Kit
from octjax.inference.files import save_encoder, save_models
from octjax.inference.labels import LabelModel
from octjax.inference.load import load_model
from octjax.ingest.staging import temporary_folder
from octjax.privacy.ledger import Ledger
from octjax.storage.learnt_from import seen_by
from octjax.storage.migrations.run import former_defaults
from octjax.storage.run import Run
from octjax.targets.codes import as_codes
from octjax.training.config.loading import load_config
from octjax.training.config.reading import read_spec
from octjax.training.config.resuming import with_defaults
from octjax.training.config.specs import UNIT_KEYS
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.planning import with_unit

logger = logging.getLogger(__name__)

MARKER = "job.json"
WARNING_DAYS = 30


def scoring_job(
    sites: Sequence[str], workdir: Path, model: Location, label: str = "", task: str | None = None
) -> Job:
    """Reads the model here, so that the job names no file."""
    fixed = load_model(model, None, task, label)
    if isinstance(fixed, LabelModel):
        fixed.task_in(label)  # A site would only say that it failed.
    elif label:
        raise BadOption(f"{fixed.noun} is scored on each site's own surfaces or masks. Leave out --label.")
    weights = _as_bytes(lambda file: save_models([fixed], file))
    return Job(workdir.resolve().name, list(sites), {}, label, *_past(fixed.runs or [None]), weights=weights)


def training_job(
    sites: Sequence[str],
    workdir: Path,
    config: ConfigDict | str,
    label: str = "",
    codes: str | Sequence[str] = (),
    unit: str = "",
    pooling: str = "",
) -> Job:
    """Reads any starting weights here, so that the job names no file."""
    marker = workdir / MARKER
    begun = json.loads(marker.read_bytes()).get("config", {}) if marker.is_file() else {}
    loaded = with_defaults(
        load_config(config) if isinstance(config, str) else config, former_defaults(begun), workdir
    )
    spec, weights, past = with_unit(read_spec(loaded, "federate"), unit, pooling), b"", _past([])
    if encoder := (initial := InitialWeights.load(spec)).encoder:
        past = past if str(spec.start_from).startswith("random:") else _past([initial.run])
        weights = _as_bytes(lambda file: save_encoder(replace(encoder, origin=initial.origin), file, 0, 0))
    values = {key: x for key, x in loaded.to_dict().items() if key != "custom" and key in spec.values}
    values |= {key: spec.values[key] for key in UNIT_KEYS if key in spec.values}
    values |= {"start_from": None} if "start_from" in values else {}
    values |= {"privacy": values["privacy"] | {"public_data": ""}} if "privacy" in values else {}
    if codes:
        if "task" not in values:
            raise BadOption("--codes is for a --config that learns from a label.")
        values["task"]["codes"] = as_codes(codes)
    sites = sorted(set(map(str, spec.federated.sites or sites)))
    files = {"weights": weights, "reduction": safetensors.numpy.save(x) if (x := initial.reduction) else b""}
    if spec.is_private:
        seen = [initial.public, seen_by(initial.run) if initial.run else None]
        files["public"] = b" ".join(
            sorted({x for one in seen if one is not None for x in short_digests(one)})
        )
    return Job(workdir.resolve().name, sites, json.loads(json.dumps(values)), label, *past, **files)  # type: ignore[arg-type]


def follow(link: Link, job: Job, workdir: Path) -> Run:
    """Hands the job in, shows how it goes, and fetches its result. It outlasts a coordinator's restart."""
    _claim(workdir, job.check())
    replace(link, patience=0).ask("status")  # A coordinator that never answered is not waited for.
    link.ask("submit", content=job.to_bytes())
    logger.info("Interrupting this command leaves the job running, and the same command follows it again.")
    rounds, told, done, started = job.config.get("rounds", 0), 0, 0, None
    error = "The job was stopped.", "job-stopped"
    with progress("Rounds", rounds, quiet=not rounds) as advance:
        while True:
            now = link.ask("status", notes_from=told)
            if started != (started := now["started"]) and told:
                told = 0  # another coordinator has other notes
                continue
            if now["job"] != job.name:
                raise TrainingError(
                    "The coordinator has gone on to another job. Give the same command again.", "party-lost"
                )
            for level, text, code in now["notes"]:
                if level == "error":
                    error = printable(text), printable(code)
                elif level == "warning":
                    warn(printable(text), printable(code))
                else:
                    logger.info(printable(text))
            advance(max(now["round"] - done, 0), f"connected: {', '.join(now['connected'])}")
            told, done = told + len(now["notes"]), max(now["round"], done)
            if now["state"] not in ("running", "stopping"):
                break
            time.sleep(0.2)
    if now["state"] != "finished":
        raise (InputError if now["state"] == "refused" else TrainingError)(*error)
    results = link.ask("results", job=job.name)
    for name in filter(results.__contains__, FETCHED):
        write_whole(workdir / name, results[name])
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
    fingerprints: dict[str, str]
    """In a site's kit, that of its own key, and those of the other sites' that it has seen."""
    spent: str = ""
    """In a site's kit, what its ledger says."""

    def __str__(self) -> str:
        rounds = f", {self.round} of {self.rounds} rounds done" if self.rounds else ""
        lines = {
            "connected": ", ".join(self.connected) or "nobody",
            "absent": ", ".join(self.absent) or "nobody",
            "job": f"{self.job}: {self.state}{rounds}" if self.job else "none",
            "certificates": f"the first expires on {min(self.expires.values())}",
        }
        lines |= {f"key of {site}": text for site, text in self.fingerprints.items()}
        lines |= {"spent": self.spent} if self.spent else {}
        return "\n".join(f"{name:<13} {text}" for name, text in lines.items())


def status(kit: Kit) -> Status:
    if (date.fromisoformat(last := min(kit.expires.values())) - date.today()).days <= WARNING_DAYS:
        warn(
            f"The certificates' last day is {last}. The organiser must make new kits with `init`.",
            "certificate",
        )
    with kit.dial() as call:
        now = Link(call).ask("status")
    present = [name for name in kit.sites if name in now["connected"]]
    absent = [name for name in kit.sites if name not in present]
    words = printable(now["job"]), printable(now["state"])
    spent = str(Ledger(kit.path)) if kit.name in kit.sites else ""
    rounds = int(now["round"]), int(now["rounds"])
    return Status(present, absent, *words, *rounds, kit.expires, known_fingerprints(kit), spent)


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
        raise InputError(
            f"{workdir} holds something other than this job. Choose a new or empty folder.", "out-taken"
        )
    workdir.mkdir(parents=True, exist_ok=True)
    if not marker.is_file():  # It keeps the config as the job began.
        write_whole(marker, job.as_json)


def _as_bytes(save: Callable[[Path], None]) -> bytes:
    with temporary_folder() as folder:
        save(file := folder / "weights.safetensors")
        return file.read_bytes()
