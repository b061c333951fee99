"""What a site does for one job. Each method answers one order, with weights or aggregates alone."""

import gzip
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization
from flax.traverse_util import flatten_dict

from octjax.common.files import whole_file, write_whole
from octjax.data.sampling import PatientSampler
from octjax.evaluation.probes.monitor import monitor_for
from octjax.federation.core.client import Client
from octjax.federation.core.local_training import LocalTraining
from octjax.federation.core.messages import EvaluateIns, FitIns
from octjax.federation.core.planning import learns_from_validation
from octjax.federation.network.agreement import build_task, columns_of, declared
from octjax.federation.network.bins import make_bins
from octjax.federation.network.jobs import Job
from octjax.federation.network.rules import Rules
from octjax.federation.network.wire import Refusal, digest
from octjax.storage.learnt_from import identities
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.task import Task
from octjax.targets.segmentation import KINDS
from octjax.training.config.specs import OutlineSpec, VesselSpec
from octjax.training.objectives.base import Weights
from octjax.training.tasks.pretraining import PretrainingTask
from octjax.training.tasks.readout import at_stored_size, paired_statistics
from octjax.training.tasks.supervised import SupervisedTask
from octjax.training.tasks.whitening import PairedStatistics

STATES_KEPT = 4
"""The coordinator may go back to an earlier checkpoint, and ask for the state that goes with it."""


def columns_read(job: Job, terms: dict[str, Any] | None = None) -> list[str]:
    tasks = [declared(job), Task.parse(job.monitored_label()) if job.monitored_label() else None]
    tasks += [Task(**terms["task"])] if terms and "task" in terms else []
    outlines = [KINDS[spec.method].array] if isinstance(spec := job.spec(), OutlineSpec) else []
    outlines += ["masks"] * isinstance(spec, VesselSpec)
    return [column for task in tasks if task for column in columns_of(task)] + outlines


class SiteJob:
    """One job that trains. It compiles its step once, and keeps its state between rounds in `folder`."""

    def __init__(
        self, site: str, job: Job, terms: dict[str, Any], store: Store, rules: Rules, folder: Path
    ) -> None:
        self.folder, self.rules, self.task = folder, rules, build_task(job, terms, store, folder)
        spec, patients = self.task.spec, store.scans["patient_id"]
        train, validation = (patients.iloc[self.task.rows(split)].nunique() for split in ("train", "val"))
        if train < rules.min_patients:
            raise Refusal(f"it has fewer than {rules.min_patients} patients to train on")
        self._enough = validation >= rules.min_patients
        chooses = learns_from_validation(self.task)
        validate = self._enough and (chooses or bool(spec.validate_every))
        self.client = Client.open(site, self.task, LocalTraining(self.task), spec.seed, validate=validate)
        self._learns_from = np.concatenate(
            [self.client.train, self.client.validation[: None if chooses else 0]]
        )
        labels = {
            key: x for key, x in self.task.record(self._learns_from).items() if key.endswith("s_digest")
        }
        self._data = digest(json.dumps([store.fingerprint, labels]).encode()).encode()
        if (folder / "data").exists() and (folder / "data").read_bytes() != self._data:
            raise Refusal("its scans or labels have changed since this job began, so it needs a new workdir")
        if not (folder / "data").exists():
            with whole_file(folder / Run.TRAINED_ON) as file:
                identities(store, self._learns_from).to_parquet(file, index=False)
        self._paired: PairedStatistics | None = None

    def plan(self) -> dict[str, Any]:
        client, batch = self.client, flatten_dict(self.client.loader().batch(0), sep="/")
        sampler, forecasts = client.sampler, "forecaster" in self.task.model.networks()
        return {
            "description": client.describe(),
            "gaps": list(sampler.gap_range_days) if forecasts and isinstance(sampler, PatientSampler) else [],
            "validates": bool(client.evaluate_fn or self._monitor),
            "batch": {name: [array.dtype.name, *array.shape] for name, array in batch.items()},
            "train_patients": self.task.store.scans["patient_id"].iloc[client.train].nunique(),
            "targets": self.task.labels.targets.shape[1] if isinstance(self.task, SupervisedTask) else 0,
        }

    def fit(self, message: FitIns, rounds_used: int, on_step: Any) -> dict[str, Any]:
        """Goes on from its state after the `rounds_used` rounds in which the coordinator took its update."""
        client = self.client
        if not (self.folder / "data").exists():
            write_whole(self.folder / "data", self._data)
        client.state = client.first_state(self._first_weights, message.weights, message.config.keep_optimizer)
        has_state = bool(jax.tree.leaves((client.state.weights, client.state.optimizer)))
        if has_state and rounds_used:
            if not (saved := self.folder / f"state-{rounds_used}").exists():
                raise Refusal("it has lost its state from the earlier rounds")
            content = saved.read_bytes()  # An earlier release wrote it without gzip, whose CRC shows damage.
            content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
            client.state = serialization.from_bytes(client.state, content)
        reply = client.fit(message, on_step)
        assert client.state is not None
        if has_state and reply.metrics.finite:
            content = gzip.compress(serialization.to_bytes(client.state), compresslevel=0)
            write_whole(self.folder / f"state-{rounds_used + 1}", content)
            (self.folder / f"state-{rounds_used + 1 - STATES_KEPT}").unlink(missing_ok=True)
        arrays: Any = reply
        return {
            "result": jax.device_get(arrays._replace(metrics=None))._replace(metrics=reply.metrics),
            "kept": client.state.weights,
        }

    def evaluate(self, weights: Weights) -> dict[str, Any]:
        task, rows, weights = self.task, self.client.validation, jax.device_put(weights)
        reply: dict[str, Any] = {"figures": self._monitor(weights) if self._monitor else {}, "bins": None}
        if not (isinstance(task, SupervisedTask) and len(rows)):
            return reply | self.client.evaluate(EvaluateIns(weights))._asdict()
        outputs = task.outputs(weights, rows)
        if task.labels.target.class_names and np.isfinite(outputs).all():
            reply["bins"] = make_bins(task.labels, rows, outputs, self.rules.min_patients)
        return reply | {"score": task.labels.site_score(rows, outputs), "scans": len(rows)}

    def embed(self, weights: Weights, count: int) -> dict[str, Any]:
        """Computes what a readout is fitted to. It stays here, and `sums` answers questions about it."""
        task = self.task
        assert isinstance(task, PretrainingTask)
        count = min(max(count, self.rules.min_patients), len(self.client.train))
        encoder = at_stored_size(task.encoder(jax.device_put(weights)), task.spec, task.store)
        self._paired = paired_statistics(encoder, task.spec, task.store, self.client.train, count)
        return {"finite": self._paired.finite, "varies": self._paired.varies}

    def sums(self, method: str, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        if self._paired is None or method not in ("moments", "scatter_times", "scatter_of_differences"):
            raise Refusal("it was restarted while the readout was being fitted")
        return {"sums": getattr(self._paired, method)(**arrays)}

    @cached_property
    def _first_weights(self) -> Weights:
        return self.client.first_weights(self.task.spec.seed)

    @cached_property
    def _monitor(self) -> Any:
        return monitor_for(self.task) if self._enough else None
