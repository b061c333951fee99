"""What a real site adds to a `Client` for one job: its rules, and a folder in which it survives a restart."""

import gzip
import json
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from flax import serialization

from octjax.common.files import whole_file, write_whole
from octjax.errors import InputError, warn
from octjax.evaluation.probes.monitor import monitor_for
from octjax.evaluation.scoring.subgroups import names_patients
from octjax.federation.core.aggregator import Aggregator
from octjax.federation.core.client import Client
from octjax.federation.core.local_training import LocalTraining
from octjax.federation.core.masks import FEWEST_SITES, Masks, Unmasked
from octjax.federation.core.memory import Coverage, Memory
from octjax.federation.core.messages import (
    AcceptIns,
    DescribeIns,
    EmbedIns,
    FitIns,
    FitRes,
    MaskStep,
    NoisyIns,
    Refusal,
    Request,
    ScoreIns,
    StoreChanged,
    Summed,
    SumsIns,
    SurveyIns,
    SurveyRes,
    printable,
)
from octjax.federation.network.agreement import class_column
from octjax.federation.network.identity import Identity
from octjax.federation.network.jobs import TEST, Job, digest
from octjax.federation.network.kits import Kit
from octjax.federation.network.rules import Rules
from octjax.federation.network.site_scores import score_at_site
from octjax.privacy.ledger import Ledger, Released
from octjax.storage.derived import source_columns
from octjax.storage.learnt_from import identities
from octjax.storage.migrations.job import digests_of_format_1, read_site_state
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.task import Task, label_column
from octjax.targets.codes import decoded
from octjax.targets.kinds import Labels, check_label, choose_kind, target_class
from octjax.targets.labels.classification import MOST_CLASSES
from octjax.training.objectives.base import Weights
from octjax.training.tasks.base import Terms
from octjax.training.tasks.subsets import Rows

STATES_KEPT = 4
"""The coordinator may go back to an earlier checkpoint, and ask for the state that goes with it."""
SUMS_KEPT = 10
"""Of each name, of a private job. One round may ask for eight."""
DATA, STORE = "data", "store"
"""The files with digests of the scans and labels, and of the scans alone, with which the job began here."""
REPORTED = "reported.json"
"""The site's `Memory`, beside its jobs' folders."""


class SiteJob:
    def __init__(self, kit: Kit, job: Job, terms: Terms | None, store: Store, rules: Rules) -> None:
        agreed = terms.label.columns if terms and terms.label else []
        rules.check(job.kind, [*job.needs.columns, *agreed] if job.config else [])
        if job.config and not job.masked:
            _check_unmasked(kit, rules)
        self.ledger = Ledger(kit.path)
        rules.check_budget(self.ledger, job)
        job.check_other_scans(store)
        self.name, self.job, self.terms, self.store, self.rules = kit.name, job, terms, store, rules
        self.folder = kit.path / "jobs" / job.name
        self.folder.mkdir(parents=True, exist_ok=True)
        self._check_unchanged(STORE, store.fingerprint.encode())  # A changed store may no longer make a task.
        masks, unmasked = None, Unmasked(self.folder / Unmasked.FOLDER)
        if job.masked:
            masks = Masks(Identity(kit, rules.fingerprints, job.sites), job.name, job.sites, unmasked)
        memory = Memory(self.folder.parent / REPORTED)
        self.aggregator = Aggregator(rules.min_patients, memory, job.masked, masks, job.budget, self._once)
        self._accepted = False

    def answer(self, request: Request[Any], on_step: Callable[[], None]) -> Any:
        """Whatever is asked, and in whatever order, the site first decides whether it accepts the job."""
        if isinstance(request, AcceptIns) or not self._accepted:
            self._accepted = False
            self._only_answer, self._accepted = self._accept(), True
        if isinstance(request, AcceptIns):
            return self.aggregator.acceptance()
        if not isinstance(request, self._expected):
            raise Refusal(f"it does not answer {request.verb!r} at this stage of the job")
        self.ledger.begin(self.job.name, printable(self.job.title), self.job.budget)
        if self._only_answer:
            return self._only_answer()
        if isinstance(request, MaskStep):
            return self.aggregator.mask_step(request)
        if isinstance(request, Summed) and self.aggregator.masks:
            self.aggregator.masks.expect(request.purpose, request.cohort)
        if not (self.folder / STORE).exists():
            write_whole(self.folder / DATA, self._data)
            write_whole(self.folder / STORE, self.store.fingerprint.encode())
        return self.fit(request, on_step) if isinstance(request, FitIns) else self.client.answer(request)

    def _accept(self) -> Callable[[], Any] | None:
        """Raises unless the site takes part. Before there is a task, it returns what gives its one answer."""
        if self.job.kind == TEST:
            return score_at_site(self.name, self.job, self.store, self.rules, self.aggregator, self.folder)
        if self.terms is None:
            scans = self.store.scans
            self.aggregator.check_training(scans["patient_id"][scans["split"].eq("train")].nunique())
            terms = Terms.of(self.store, names=self.job.task_class.names(self.job.spec, self.store))
            found = survey(self.store, terms, self.job.needs.label, self.aggregator)
            return lambda: found
        self.client  # noqa: B018 (Opening it checks the agreed task.)
        return None

    @property
    def _expected(self) -> Any:
        if self.job.kind == TEST:
            return ScoreIns
        if self.terms is None:
            return SurveyIns
        return DescribeIns, MaskStep, *((SumsIns, NoisyIns) if self.job.budget else (EmbedIns, Summed))

    def _once(self, name: str, number: int, draw: Callable[[], np.ndarray]) -> np.ndarray:
        """Charges a new sum to the ledger before it can leave, and repeats one that is asked for again."""
        spent = Refusal("it has sent that sum before and no longer has it, and another would spend ε twice")

        def charged() -> np.ndarray:
            assert self.job.budget
            total = draw()
            if not self.ledger.charge(self.job.name, self.job.budget, name, number):
                raise spent
            return total

        if (total := Released(self.folder / Run.RELEASED, SUMS_KEPT).once(name, number, charged)) is None:
            raise spent
        return total

    @cached_property
    def client(self) -> Client:
        assert self.terms is not None
        task = self.job.task(self.terms, self.folder, self.store)
        train, validation = (len(set(task.patients[task.rows(split)])) for split in ("train", "val"))
        if not (self.folder / DATA).exists():  # Otherwise, that its patients have changed matters more.
            self.aggregator.check_training(train)
        client = Client.open(self.name, task, LocalTraining(task), self.aggregator)
        labels = digests_of_format_1(task.record(client.learns_from))
        self._data = digest(json.dumps([self.store.fingerprint, labels]).encode()).encode()
        self._check_unchanged(DATA, self._data)
        self.aggregator.check_training(train)
        client.monitor = monitor_for(task, self._may_monitor) if self.aggregator.allows(validation) else None
        if not (self.folder / DATA).exists():
            with whole_file(self.folder / Run.TRAINED_ON) as file:
                identities(self.store, client.learns_from).to_parquet(file, index=False)
        return client

    def fit(self, request: FitIns, on_step: Callable[[], None]) -> FitRes:
        """Goes on from its state after the rounds in which the coordinator took its update."""
        client, used = self.client, request.config.rounds_used
        state = client.training.first_state(
            self._first_weights, request.weights, request.config.keep_optimizer
        )
        has_state = bool(jax.tree.leaves((state.weights, state.optimizer)))
        if has_state and used:
            if not (saved := self.folder / f"state-{used}").exists():
                raise Refusal("it has lost its state from the earlier rounds")
            state = serialization.from_bytes(state, read_site_state(saved))
        client.state = state
        reply = client.fit(request, on_step)
        if has_state and reply.metrics.finite:
            content = gzip.compress(serialization.to_bytes(client.state), compresslevel=0)  # for its checksum
            write_whole(self.folder / f"state-{used + 1}", content)
            (self.folder / f"state-{used + 1 - STATES_KEPT}").unlink(missing_ok=True)
        return reply

    def _check_unchanged(self, file: str, present: bytes) -> None:
        if (path := self.folder / file).exists() and path.read_bytes() != present:
            raise StoreChanged("its scans or labels have changed since this job began", "store-changed")

    def _may_monitor(self, rows: Rows, labels: Labels | None) -> bool:
        return self.aggregator.may_report(Coverage("monitor", self.store, rows, labels))

    @cached_property
    def _first_weights(self) -> Weights:
        return self.client.training.first_weights(self.job.spec.seed, self.client.describe(DescribeIns()))


def _check_unmasked(kit: Kit, rules: Rules) -> None:
    """Otherwise the organiser could see a site's own update, just by naming fewer sites."""
    if len(kit.sites) >= FEWEST_SITES and rules.secure_aggregation == "required":
        raise Refusal(
            f"it requires secure aggregation, which needs {FEWEST_SITES} sites in each round. For a job "
            "without, it must join with --secure-aggregation optional",
            "unmasked",
        )


def survey(store: Store, terms: Terms, task: Task | None, aggregator: Aggregator) -> SurveyRes:
    """Adds to a store's `terms` the kind of its label, and that label's common classes."""
    patients = store.scans["patient_id"]
    if task is None:
        return aggregator.survey(terms, "", "", None, patients)
    try:
        check_label(task, store := decoded(store, task.codes))
    except InputError as error:
        if not set(source_columns(task.label)) <= set(store.scans):
            raise
        warn(str(error), error.code)
        raise Refusal(
            "its label seems to hold codes, which its log names. Settle them with --codes"
        ) from None
    if aggregator.budget and task.kind == "auto" and not task.is_forecast:  # The job names its classes.
        task = replace(task, kind="multiclass")
    target = target_class(kind := choose_kind(task, store))(replace(task, kind=kind))
    classes = label_column(store, name) if (name := class_column(target)) else None
    if classes is not None and (classes.nunique() > MOST_CLASSES or names_patients(classes, patients)):
        raise Refusal(f"most values of {name!r} are those of one patient, so they are not classes")
    return aggregator.survey(terms, kind, target.geometry(terms.size, terms.surfaces), classes, patients)
