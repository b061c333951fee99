"""The ways of training that a study compares. Each is a federation: central and local ones have one site."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from octjax.federation.core.server import ServerConfig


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


def ordinary_config(federated: ServerConfig, local_epochs: int, share: float) -> ServerConfig:
    """Returns ordinary training as rounds of one epoch, with one optimiser and the best epoch as result.

    It has as many epochs as a federation in which this `share` of the sites takes part in each round.
    """
    epochs = max(round(federated.rounds * local_epochs * share), 1)
    return ServerConfig(
        epochs, keep_optimizer=True, result="best", max_skipped_in_a_row=federated.max_skipped_in_a_row
    )
