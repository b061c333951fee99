"""The ways of training that a study compares. Each is a federation: central and local ones have one site."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from octjax.federation.core.summing import sites_per_round
from octjax.training.config.specs import SupervisedSpec


class Arm(NamedTuple):
    model: str
    """Its name in tables."""
    training: str  # "federated", "central" or "local"
    trained_on: str  # "reference" or "clinical"
    trained_at: str = ""  # a local model's site

    def folder(self, number: int, seed: int) -> str:
        """The arm's number keeps apart sites whose names differ only in what a path cannot hold."""
        return f"{number:02}-{re.sub(r'[^A-Za-z0-9]+', '-', self.model).strip('-')[:40]}-seed{seed}"


def plan_arms(labels: Sequence[str], sites: Sequence[str]) -> list[Arm]:
    """Returns {federated, central} × `labels`, and each site alone on the last of them."""
    pooled = [
        Arm(f"{training}, {source} labels" if len(labels) > 1 else training, training, source)
        for source in labels
        for training in ("federated", "central")
    ]
    return pooled + [Arm(f"{site} alone", "local", labels[-1], site) for site in sites]


def as_ordinary(spec: SupervisedSpec, sites: int, only: str = "") -> SupervisedSpec:
    """Returns ordinary training as rounds of one epoch, with one optimiser and the best epoch as result.

    It has as many epochs as a federation of so many `sites`. It trains at all of them, or `only` at one.
    """
    rules, share = spec.federated, sites_per_round(spec.federated.fraction, sites) / sites
    epochs = max(round(spec.rounds * (rules.local_epochs or 0) * share), 1)
    plain: dict[str, Any] = {"algorithm": "fedavg", "weighting": "size", "fraction": 1.0, "send": "last"}
    plain |= {"mu": 0.0, "server_learning_rate": None, "server_momentum": 0.0}
    plain |= {"local_epochs": 1, "keep_optimizer": True, "result": "best"}
    plain |= {"secure_aggregation": None} if rules.secure_aggregation else {}
    return spec.updated(
        rounds=epochs, federation=replace(rules, sites=(only,) if only else rules.sites, **plain)
    )
