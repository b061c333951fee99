"""The ways of training that a study compares. Each is a federation: central and local ones have one site."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from octjax.configs import supervised
from octjax.federation.core.summing import sites_per_round
from octjax.training.config.specs import SupervisedSpec
from octjax.training.optimizer import Optimizer


class Arm(NamedTuple):
    model: str
    """Its name in tables."""
    training: str  # "federated", "central", "local", or "private" for federated with an ε
    trained_on: str  # "reference" or "clinical"
    trained_at: str = ""  # a local model's site
    epsilon: float = math.inf

    def folder(self, number: int, seed: int) -> str:
        """The arm's number keeps apart sites whose names differ only in what a path cannot hold."""
        if self.training == "private":  # Its number changes when another ε joins the study.
            return f"epsilon-{self.epsilon:g}-seed{seed}"
        return f"{number:02}-{re.sub(r'[^A-Za-z0-9]+', '-', self.model).strip('-')[:40]}-seed{seed}"


def plan_arms(labels: Sequence[str], sites: Sequence[str], epsilons: Sequence[float] = ()) -> list[Arm]:
    """Returns {federated, central} × `labels`, and on the last of them each site alone and each ε."""
    pooled = [
        Arm(f"{training}, {source} labels" if len(labels) > 1 else training, training, source)
        for source in labels
        for training in ("federated", "central")
    ]
    local = [Arm(f"{site} alone", "local", labels[-1], site) for site in sites]
    named = sorted({float(f"{x:g}") for x in epsilons})
    private = [Arm(f"federated, ε = {x:g}", "private", labels[-1], "", x) for x in named]
    return pooled + local + private


def as_ordinary(spec: SupervisedSpec, sites: int, only: str = "") -> SupervisedSpec:
    """Returns ordinary training as rounds of one epoch, with one optimiser and the best epoch as result.

    It has as many epochs as a federation of so many `sites`. It trains at all of them, or `only` at one.
    """
    rules, share = spec.federated, sites_per_round(spec.federated.fraction, sites) / sites
    rules = replace(rules, sites=(only,) if only else rules.sites)
    if rules.secure_aggregation:
        rules = replace(rules, secure_aggregation=None)
    if spec.sums_gradients:  # A round is then the same step, however many sites share it.
        return spec.updated(federation=rules)
    epochs = max(round(spec.rounds * (rules.local_epochs or 0) * share), 1)
    plain: dict[str, Any] = {"algorithm": "fedavg", "weighting": "size", "fraction": 1.0, "send": "last"}
    plain |= {"mu": 0.0, "server_learning_rate": None, "server_momentum": 0.0}
    plain |= {"local_epochs": 1, "keep_optimizer": True, "result": "best"}
    return spec.updated(rounds=epochs, federation=replace(rules, **plain))


def as_private(spec: SupervisedSpec, epsilon: float) -> SupervisedSpec:
    """Returns the run that `federate` makes with this ε, of the same network.

    A study's rounds of many epochs do not suit single noisy steps, so those of `supervised` take their place.
    """
    changes: dict[str, Any] = {"privacy": replace(spec.privacy, epsilon=epsilon)}
    if not spec.sums_gradients:
        usual = supervised.get_config(private=True)
        rules = {
            key: usual.federation[key] for key in ("send", "result", "algorithm", "fraction", "local_epochs")
        }
        changes |= {"rounds": usual.rounds, "optimizer": Optimizer(**usual.optimizer.to_dict())}
        changes["federation"] = replace(spec.federated, **rules)
    return spec.updated(**changes)
