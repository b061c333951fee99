"""A server with its task: it starts, validates and saves the model, whatever transport reaches the sites."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from octjax.errors import BadConfig, some, warn
from octjax.federation.core.aggregator import CHANGED
from octjax.federation.core.averaging import RunningMean
from octjax.federation.core.fixed_point import narrowed
from octjax.federation.core.local_training import LocalTraining
from octjax.federation.core.messages import (
    AcceptIns,
    CheckIns,
    EmbedIns,
    EmbedRes,
    EvaluateIns,
    EvaluateRes,
    MomentsIns,
    ScatterIns,
)
from octjax.federation.core.server import Server, ServerState, Transport
from octjax.federation.core.sharing import shared_part, unite
from octjax.federation.core.totals import pool_validation
from octjax.inference.input_check import InputCheck
from octjax.storage.run import Run
from octjax.training.log import Log
from octjax.training.objectives.base import Weights
from octjax.training.tasks.base import Position, TrainingTask, Validation
from octjax.training.tasks.input_fitting import from_sums
from octjax.training.tasks.supervised import UNCALIBRATED
from octjax.training.tasks.whitening import Embedded


@dataclass(frozen=True, eq=False)
class Federation(Server):
    task: TrainingTask
    training: LocalTraining

    holds_optimizers: ClassVar[bool] = False
    """Whether its checkpoints have the sites' optimisers, which real sites keep to themselves."""
    small_site_advice: ClassVar[str] = ""

    @classmethod
    def plan(cls, transport: Transport, task: TrainingTask, training: LocalTraining) -> Self:
        """Unless the config gives the sites' steps in a round, they share those of the central run."""
        spec, work = task.spec, task.spec.federated
        epochs = work.local_epochs or (spec.steps is None) * (spec.epochs or 0) / spec.rounds
        if not (work.local_steps or epochs or spec.steps):
            raise BadConfig("`octjax federate` needs config.steps or config.epochs to be at least 1.")
        examples, steps = sum(site.epoch_size for site in transport.sites.values()), {}
        for name, site in transport.sites.items():
            share = (spec.steps or 0) / spec.rounds * site.epoch_size / examples
            steps[name] = max(round(work.local_steps or epochs * site.epoch_steps or share), 1)
        return cls(transport, spec, steps, task, training)

    @property
    def validating(self) -> list[str]:
        return [name for name, site in self.transport.sites.items() if site.validates]

    @property
    def guarantee(self) -> dict[str, Any] | None:
        """A private run's ε and δ, and the sums that they come from."""
        return None

    def saving_in(self, run: Run, checkpoint_every: int, only_last_model: bool) -> tuple[Self, int, bool]:
        """Returns the federation for this folder, and when it saves. A private one has rules for that."""
        return self, checkpoint_every, only_last_model

    def init(self) -> ServerState:
        weights = self.training.first_weights(self.spec.seed, next(iter(self.transport.sites.values())))
        shared = shared_part(weights, self.task.model.objective, self.rules.algorithm == "fedbn")
        kept = self.training.first_state(weights, shared, self.rules.keep_optimizer and self.holds_optimizers)
        return self.first_state(shared, kept)

    def model(self, state: ServerState) -> Weights:
        """Returns the global weights, with the weighted mean of those kept at the sites that have trained."""
        kept = RunningMean(state.sites[0].weights)
        for share, site in zip(self.shares.values(), state.sites, strict=True):
            if site.rounds:
                kept.add(site.weights, share)
        return unite(state.server[0], self.transport.mesh.replicate(kept.mean))

    def validate(self, weights: Weights, saving: bool = False, number: int = 0) -> Validation | None:
        """Returns what the sites make of round `number`. `saving` a label's model needs a quorum."""
        target, found, replies = self.task.label_target, None, {}
        calibrating = saving and target is not None
        if self.validating:
            # Under masks, a site that does not validate adds zeros.
            asked = self.transport.sites if self.transport.masked else self.validating
            requests = dict.fromkeys(asked, EvaluateIns(weights, calibrating, number))
            total = self.transport.add_up(requests, "the job's" if calibrating else "none")
            replies = {name: reply for name, reply in total.replies.items() if name in self.validating}
            found = pool_validation(total, target, calibrating) if replies else None
        if self.rules.result == "best" and len(replies) < len(self.validating):
            warn("The choice of the best round thus compares scores of different patients.", "few-patients")
        if saving:
            self._warn_of_withheld("validation score", replies)
            if self.rules.result == "best" and found and np.isnan(found.score.value):
                warn("No round can be chosen without a score, so the result may be the last.", "withheld")
        if calibrating and target and target.class_names:
            if not (found and found.outputs):
                warn(UNCALIBRATED + self.small_site_advice, "not-calibrated")
            elif unbinned := [name for name, x in replies.items() if not x.binned and x.withheld != CHANGED]:
                warn(
                    f"The calibration leaves out {some(unbinned)}, where no class has enough validation "
                    f"patients.{self.small_site_advice}",
                    "few-patients",
                )
        return found

    def save(self, run: Run, weights: Weights, step: int, found: Validation | None) -> None:
        """Writes the model as a central run would. Passing what `validate` `found` for saving saves work."""
        found = (found or self.validate(weights, saving=True)) if self.task.label_target else None
        check = None
        if step == self.steps_before[-1]:
            check = self._input_check() if self.task.answers else None
            # A store may have changed since its site was last asked anything.
            everyone = dict.fromkeys(self.transport.sites, AcceptIns())
            self.transport.ask(everyone, "the last check for withdrawals", "none")
        sites = self.transport.sites.values()
        counts = {key: sum(getattr(site, key) for site in sites) for key in ("train_scans", "train_patients")}
        gaps = [gap for site in sites for gap in site.gaps_days]
        units = [site.units for site in sites if site.units]
        at = Position(step, self.steps_before[-1], counts, gaps, self._embed, units, self.guarantee, check)
        self.task.save(run, weights, at, found)

    def record(self) -> dict[str, Any]:
        """Returns what `config.json` adds to the task's record. `steps` are those of all sites together."""
        sites = [[name, site.train_scans, self.steps[name]] for name, site in self.transport.sites.items()]
        return {"steps": self.steps_before[-1], "sites_scans_steps": sites}

    def warn_of_unvalidated(self) -> None:
        names, rules = [name for name in self.shares if name not in self.validating], self.rules
        wanted = self.task.label_target or self.spec.validate_every or "best" in (rules.send, rules.result)
        if names and wanted:
            warn(
                f"Validation leaves out {some(names)}, with too few validation patients for it."
                + " Such a site sends its last epoch." * (rules.send == "best")
                + " The result is the last round." * (rules.result == "best" and not self.validating)
                + self.small_site_advice,
                "few-patients",
            )

    def draw_pairs(self, log: Log) -> None:
        """Logs a picture of the first views, if any scans are at hand."""

    def _warn_of_withheld(self, what: str, replies: Mapping[str, EvaluateRes | EmbedRes]) -> None:
        for why in sorted({reply.withheld for reply in replies.values()} - {""}):
            names = [name for name, reply in replies.items() if reply.withheld == why]
            warn(f"No {what} came from {some(names)}: {why}.{self.small_site_advice}", "withheld")

    def _input_check(self) -> InputCheck | None:
        """Returns the check of any public scans or, unless the run is private, the mean of the sites'."""
        if public := self.task.initial.reduction:
            return from_sums(public["check"])
        if self.spec.sums_gradients:
            return None
        total = self.transport.add_up(dict.fromkeys(self.transport.sites, CheckIns()), "none")
        return from_sums(narrowed(total.values["total"])) if total.values else None

    def _embed(self, weights: Weights, share: float) -> Embedded:
        """Has the sites embed this `share` of their scans, or more if that makes the patients enough."""
        everyone = {name: site.train_patients for name, site in self.transport.sites.items()}
        while True:
            requests = dict.fromkeys(self.transport.sites, EmbedIns(weights, share))
            replies = self.transport.ask(requests, "the readout", "the job's")
            sizes = self._sending({name: reply.patients for name, reply in replies.items()}, replies)
            if share >= 1 or any(sizes.values()) or not any(self._sending(everyone, replies).values()):
                break
            share = min(2 * share, 1)
        whose = "in all" if self.transport.masked else "at a site"
        for name, reply in replies.items():
            if reply.patients and not sizes[name]:
                why = f"they must be of {reply.fewest:,} patients {whose}. Fewer readout.features need fewer"
                replies[name] = reply._replace(withheld=why)
        self._warn_of_withheld("sums for the readout", replies)
        total = partial(self._readout_total, sizes)
        if not all(reply.finite for reply in replies.values()):
            moments = np.full(1, np.nan)
        else:
            moments = total(MomentsIns()) if any(sizes.values()) else np.zeros(1)
        return moments, lambda matrix, mean: total(ScatterIns(matrix, mean))

    def _sending(self, patients: Mapping[str, int], replies: Mapping[str, EmbedRes]) -> dict[str, int]:
        """Returns each site's `patients`, or 0 if too few for its rule. Under masks, their total counts."""
        sizes = {name: 0 if reply.withheld else patients[name] for name, reply in replies.items()}
        for name in sorted(sizes, key=lambda name: -replies[name].fewest):
            if (sum(sizes.values()) if self.transport.masked else sizes[name]) < replies[name].fewest:
                sizes[name] = 0
        return sizes

    def _readout_total(self, sizes: Mapping[str, int], request: MomentsIns | ScatterIns) -> np.ndarray:
        asked = [name for name in sizes if sizes[name] or self.transport.masked]
        return self.transport.add_up(dict.fromkeys(asked, request), "all", 0, sizes).values["total"]
