"""A federation whose sites are other processes. It takes a simulation's rounds, and holds no scans."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from octjax.errors import InputError, TrainingError, warn
from octjax.federation.core.base import Federation, FederationState
from octjax.federation.core.client import ClientState
from octjax.federation.core.local_training import LocalTraining
from octjax.federation.core.messages import ClientMetrics, SiteDescription
from octjax.federation.core.server import ServerConfig
from octjax.federation.core.sharing import without
from octjax.federation.network.bins import Pooled, pool_bins
from octjax.federation.network.remote import Remote, Sites, checked_figures, checked_score
from octjax.inference.encoder import Encoder
from octjax.inference.weights_file import save_encoder
from octjax.metrics import Score
from octjax.runtime.devices import DataMesh
from octjax.storage.run import Run
from octjax.targets.base import Target
from octjax.targets.kinds import Labels
from octjax.training.objectives.base import Weights
from octjax.training.tasks.base import EvalOutputs, Position, TrainingTask
from octjax.training.tasks.outlines import OutlineTask
from octjax.training.tasks.predictor import Head
from octjax.training.tasks.pretraining import PretrainingTask
from octjax.training.tasks.readout import fit_readout
from octjax.training.tasks.supervised import SupervisedTask

UNCALIBRATED = (
    "The sites had too few validation patients of some class to send their bins, so the risks are not "
    "calibrated and the threshold was not chosen."
)


class _Validated(NamedTuple):
    replies: list[dict[str, Any]]
    """Of the sites that sent bins."""
    scans: int
    complete: bool
    """Whether every site that validates answered."""


@dataclass(frozen=True, eq=False)
class Consortium(Federation):
    task: TrainingTask
    sites: Sites
    plans: Mapping[str, dict[str, Any]]
    """What each site answered to "plan"."""
    config: ServerConfig
    steps: Mapping[str, int]
    seed: int
    mesh: DataMesh

    @property
    def descriptions(self) -> Sequence[SiteDescription]:
        return [plan["description"] for plan in self.plans.values()]

    @property
    def validates(self) -> bool:
        return any(plan["validates"] for plan in self.plans.values())

    def init(self) -> FederationState:
        shapes = next(iter(self.plans.values()))["batch"]
        batch = {
            name: np.broadcast_to(np.zeros((), dtype), shape) for name, (dtype, *shape) in shapes.items()
        }
        weights = LocalTraining(self.task).first_weights(
            self.seed, {"columns": {}} | unflatten_dict(batch, sep="/")
        )
        shared = self.shared_part(weights)
        kept = ClientState(jax.device_get(without(weights, shared)), None, np.zeros((), np.int32))
        return FederationState(**vars(self.server.init(shared)), sites=[kept] * len(self.plans))

    def round(
        self,
        state: FederationState,
        on_step: Callable[[], None] = lambda: None,
        stopping: Callable[[], bool] = lambda: False,
    ) -> tuple[FederationState, dict[str, ClientMetrics]]:
        hub, remote = self.sites.hub, Remote(self.sites, dict(zip(self.plans, state.sites, strict=True)))
        hub.stopping = stopping
        hub.progress |= {"round": int(state.round), "rounds": self.config.rounds}
        after, metrics = self.server.round(state, remote)
        for _ in range(sum(self.steps[name] for name in self.server.chosen(int(state.round)))):
            on_step()
        return state.replace(**vars(after), sites=list(remote.states.values())), metrics

    def validate(self, weights: Weights, needs_quorum: bool = False) -> EvalOutputs | None:
        """Scores classes on all sites' bins together, and anything else by the sites' mean score."""
        names = [name for name, plan in self.plans.items() if plan["validates"]]
        messages = dict.fromkeys(names, {"weights": jax.device_get(weights)} if names else {})
        if needs_quorum:
            replies = self.sites.ask_a_quorum("evaluate", messages, "calibration", read=self._checked_scores)
        else:
            replies, faults = self.sites.ask("evaluate", messages, self._checked_scores)
            unfair = " The choice of the best round thus compares scores of different patients."
            for site, why in faults.items():
                warn(
                    f"Site {site} is left out of this round's validation: {why}."
                    + unfair * (self.config.result == "best")
                )
        figures = {
            f"site/{site}/{key}": x for site, one in replies.items() for key, x in one["figures"].items()
        }
        for key in {key for reply in replies.values() for key in reply["figures"]}:
            figures[key] = float(
                np.mean([one["figures"][key] for one in replies.values() if key in one["figures"]])
            )
        scored = [reply for reply in replies.values() if reply["score"]]
        with_bins = [reply for reply in scored if reply["bins"]]
        binned, score = pool_bins([reply["bins"] for reply in with_bins]) if with_bins else None, None
        if isinstance(self.task, SupervisedTask):
            target = self.task.labels.target
            scored = [reply for reply in scored if reply["score"].metric == target.metrics[0].name]
            if binned and target.predicts_classes and self._has_every_class(binned):
                score = Labels(target, binned.targets).score(np.arange(len(binned.targets)), binned.outputs)
        if not score and (scored := [reply for reply in scored if not np.isnan(reply["score"].value)]):
            mean = np.average(
                [one["score"].value for one in scored], weights=[one["scans"] for one in scored]
            )
            score = scored[0]["score"]._replace(value=float(mean))
        scans = sum(reply["scans"] for reply in replies.values())
        pooled = _Validated(with_bins, scans, complete=len(replies) == len(names))
        return (
            EvalOutputs(score or Score("score", np.nan), pooled=pooled, figures=figures) if replies else None
        )

    def save(self, run: Run, weights: Weights, step: int, found: EvalOutputs | None) -> None:
        task, at = self.task, Position(step, self.server.steps_before[-1], [])
        if isinstance(task, SupervisedTask):
            if at.step == at.steps and not (found and found.pooled.complete):
                found = self.validate(weights, needs_quorum=True)
            task.save_model(run, weights, at, self._head(task, weights, step, found))
        elif isinstance(task, PretrainingTask):
            gaps = [float(gap) for plan in self.plans.values() for gap in plan["gaps"]]
            encoder = replace(
                task.encoder(weights), trained_gaps_days=(min(gaps), max(gaps)) if gaps else None
            )
            if task.spec.readout.features and at.step == at.steps:
                sizes = [site.train_scans for site in self.descriptions]
                encoder = fit_readout(encoder, task.spec, task.store, sizes, self._embed(weights))
            save_encoder(encoder, run.path / Run.ENCODER, at.step, at.steps)
        else:
            if isinstance(task, OutlineTask):
                counts = {"train_scans": sum(site.train_scans for site in self.descriptions)}
                counts["train_patients"] = sum(plan["train_patients"] for plan in self.plans.values())
                task = replace(task, counts=counts)
            task.save(run, weights, at, None)

    def _has_every_class(self, binned: Pooled) -> bool:
        assert isinstance(self.task, SupervisedTask)
        target = self.task.labels.target
        return len(np.unique(target.codes(binned.targets))) == len(target.class_names)

    def _checked_scores(self, site: str, reply: dict[str, Any]) -> dict[str, Any]:
        scans, bins = int(reply["scans"]), reply["bins"]
        if bins is not None and not (
            bins["scans"].sum() <= scans <= 10**7 and np.isfinite(pool_bins([bins]).outputs).all()
        ):
            raise InputError("its bins do not add up")
        checked = {"score": checked_score(reply["score"]), "figures": checked_figures(reply["figures"])}
        return checked | {"scans": scans, "bins": bins}

    def _head(self, task: SupervisedTask, weights: Weights, step: int, found: EvalOutputs | None) -> Head:
        target, probe = task.labels.target, task.scaler.probe(weights.params["head"], step)
        replies, scans, _ = found.pooled if found else ([], 0, False)
        binned = with_withheld_scans(target, replies) if replies else None
        if binned and target.can_score(target.codes(binned.targets)):
            calibration = target.calibrate(*binned)
        else:
            plain = target.calibrate(task.labels.targets, np.empty((0, len(probe.bias))))
            calibration = plain and replace(plain, caution=UNCALIBRATED)
        labels = sum(site.train_scans for site in self.descriptions)
        patients = sum(plan["train_patients"] for plan in self.plans.values())
        counts = {"train_scans": labels, "train_patients": patients, "validation_scans": scans}
        value = found.score.value if found and found.score.metric == target.metrics[0].name else np.nan
        return Head(probe, calibration, value, labels, counts)

    def _embed(self, weights: Weights) -> Callable[[Encoder, Sequence[int]], list[Any]]:
        def embed(_: Encoder, counts: Sequence[int]) -> list[Any]:
            given = jax.device_get(weights)
            messages = {
                site: {"weights": given, "count": n} for site, n in zip(self.plans, counts, strict=True)
            }
            replies = self.sites.ask_a_quorum("embed", messages, "the readout")
            return [
                _Sums(self.sites, site, bool(x["finite"]), bool(x["varies"])) for site, x in replies.items()
            ]

        return embed


def with_withheld_scans(target: Target, replies: Sequence[Mapping[str, Any]]) -> Pooled | None:
    """Pools the sites' bins, and adds a stand-in for each scan of a class too rare at its site to be binned.

    A calibration would otherwise take that class to be rarer than it is. A site's withheld scans are shared
    among the classes that it sent no bin of, and are taken to be like the other sites' scans of those.
    It returns None if no site sent such a class.
    """
    pooled = pool_bins([reply["bins"] for reply in replies], spread=True)
    classes = np.arange(len(target.class_names))
    withheld = np.zeros(len(classes))
    for reply in replies:
        lacks = ~np.isin(classes, target.codes(reply["bins"]["targets"]))
        if lacks.any() and not lacks.all():  # A site that sent no bin changes no class's share.
            withheld += lacks * (reply["scans"] - reply["bins"]["scans"].sum()) / lacks.sum()
    codes = target.codes(pooled.targets)
    rows = [np.arange(len(codes))]
    for code, count in enumerate(withheld.round().astype(int)):
        if count > 0:
            if not len(members := np.flatnonzero(codes == code)):
                return None
            rows.append(members[((np.arange(count) + 0.5) * len(members) / count).astype(int)])
    return Pooled(*(values[np.concatenate(rows)] for values in pooled))


@dataclass(frozen=True)
class _Sums:
    """Stands in for a site's `PairedStatistics`, which stay at the site."""

    sites: Sites
    site: str
    finite: bool
    varies: bool

    def moments(self) -> np.ndarray:
        return self._ask("moments")

    def scatter_times(self, mean: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        return self._ask("scatter_times", mean=mean, matrix=matrix)

    def scatter_of_differences(self, matrix: np.ndarray) -> np.ndarray:
        return self._ask("scatter_of_differences", matrix=matrix)

    def _ask(self, method: str, **arrays: np.ndarray) -> np.ndarray:
        message, size = {"method": method, "arrays": arrays}, sum(array.nbytes for array in arrays.values())
        replies, faults = self.sites.ask("sums", {self.site: message}, most_bytes=size)
        if faults or not np.isfinite(sums := replies[self.site]["sums"]).all():
            why = faults.get(self.site, "its sums are not finite")
            raise TrainingError(
                f"The readout needs site {self.site}, but {why}. The same command tries again."
            )
        return sums
