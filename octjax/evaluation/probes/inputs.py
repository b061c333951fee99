"""What a probe learns from and is tested on: an encoder's features, clinical columns, or both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from octjax.evaluation.probes.protocol import INSIDE
from octjax.targets.base import Outputs
from octjax.training.tasks.predictor import Features, Probe


@dataclass(frozen=True, eq=False)
class Inputs:
    features: Mapping[str, Features]
    """By cohort."""
    views: Sequence[Features]
    """The inside cohort's features, and then those of each augmented view."""
    clinical: Mapping[str, Features] | None = None

    def stacked(self) -> Float[np.ndarray, "views scans inputs"]:
        views = [self._joined(view, INSIDE, slice(None)) for view in self.views]
        return np.stack(views) if len(views) > 1 else views[0][None]  # which copies nothing

    def outputs(self, probe: Probe, cohort: str, rows: np.ndarray) -> Outputs:
        return probe(self._joined(self.features[cohort][rows], cohort, rows))

    @property
    def emphasis(self) -> Float[np.ndarray, " inputs"] | None:
        """Gives the clinical columns as much variance in all as the image's features have.

        Otherwise the penalty that hundreds of features need would leave nothing of a few columns.
        """
        if self.clinical is None:
            return None
        features, columns = self.features[INSIDE].shape[1], self.clinical[INSIDE].shape[1]
        return np.r_[np.ones(features), np.full(columns, max(features / columns, 1) ** 0.5)]

    def _joined(self, features: Features, cohort: str, rows: np.ndarray | slice) -> Features:
        return features if self.clinical is None else np.hstack([features, self.clinical[cohort][rows]])
