"""Every model of a study on each site's test scans and on all together, and the paired differences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from octjax import metrics
from octjax.evaluation.scoring.subgroups import FEWEST_TO_SHOW
from octjax.federation.study.arms import Arm
from octjax.statistics import Draws, Estimate, estimate, mean_over_repeats, patient_weights, with_a_guess
from octjax.targets.base import Outputs
from octjax.targets.labels.classification import log_probabilities

METRICS = ("auroc", "kappa")
FEWEST_PATIENTS = 5  # on either side; a bootstrap over fewer says nothing of other patients


class Where(NamedTuple):
    scope: str  # "site", "pooled" or "mean of sites"
    site: str = ""


POOLED, MEAN_OF_SITES = Where("pooled"), Where("mean of sites")


@dataclass(frozen=True, eq=False)
class TestSet:
    """One site's test scans, or all. Every model is scored on the same resamples of its patients."""

    held: np.ndarray
    """True for the test scans that come from this site. `codes` and `patients` cover only those."""
    codes: np.ndarray
    patients: np.ndarray
    classes: int
    ordered: bool
    resamples: int
    seed: int

    def score(self, outputs: Outputs) -> dict[str, Draws]:
        """Returns kappa, and the AUROC of the last grade or, without an order, the mean over classes."""
        chances = log_probabilities(outputs[self.held])
        if self.ordered:
            # The log of the odds, as a chance near 1 rounds to 1 and ties.
            odds = chances[:, -1] - np.logaddexp.reduce(chances[:, :-1], axis=1)
            auroc = metrics.auroc(self.codes == self.classes - 1, odds, self._weights)
        else:
            auroc = metrics.one_against_rest(metrics.auroc, self.codes, chances, self._weights)
        kappa = metrics.kappa(self.codes, chances.argmax(axis=1), self._weights, linear=self.ordered)
        rare = min(self._positive, ~self._positive, key=np.sum)
        auroc = with_a_guess(auroc, 0.5, self.patients[rare], self._weights[rare])
        return {"auroc": auroc, "kappa": with_a_guess(kappa, 0, self.patients, self._weights)}

    @cached_property
    def counts(self) -> dict[str, float]:
        sides = {"positive_patients": self._positive, "negative_patients": ~self._positive}
        counts: dict[str, float] = {"test_scans": len(self.codes), "test_patients": len(set(self.patients))}
        return counts | {x: np.nan if self.withheld else len(set(self.patients[sides[x]])) for x in sides}

    @cached_property
    def _positive(self) -> np.ndarray:
        """The scans of the last grade, or without an order of the class that has the fewest patients here."""
        by_class = pd.Series(self.patients).groupby(self.codes).nunique()
        return self.codes == (self.classes - 1 if self.ordered else by_class.idxmin())

    @property
    def withheld(self) -> bool:
        return not self.held.all() and len(set(self.patients)) < FEWEST_TO_SHOW

    @cached_property
    def _weights(self) -> metrics.Weights:
        return patient_weights(self.patients, self.resamples, self.seed)


def open_test_sets(
    tested: pd.DataFrame, classes: int, ordered: bool, resamples: int, seed: int
) -> dict[Where, TestSet]:
    """`tested` has each scan's `site`, `patient_id` and reference `code`."""
    held = {POOLED: np.ones(len(tested), bool)}
    held |= {Where("site", name): tested["site"].eq(name).to_numpy() for name in sorted(set(tested["site"]))}
    codes, patients = tested["code"].to_numpy(), tested["patient_id"].to_numpy()
    return {
        where: TestSet(scans, codes[scans], patients[scans], classes, ordered, resamples, seed + number)
        for number, (where, scans) in enumerate(held.items())
    }


class Scores:
    def __init__(
        self, sets: Mapping[Where, TestSet], outputs: Mapping[Arm, Sequence[Outputs]], seed: int
    ) -> None:
        """`outputs` has an arm's logits for the tested scans, once for each seed."""
        self._sets, self._seed = sets, seed
        self._draws: dict[tuple[Arm, Where, str], Float[np.ndarray, "seeds 1+resamples"]] = {}
        for arm, by_seed in outputs.items():
            scores = {where: [one.score(logits) for logits in by_seed] for where, one in sets.items()}
            for metric in METRICS:
                draws = {where: np.stack([one[metric] for one in seeds]) for where, seeds in scores.items()}
                # An undefined score, as at a site with no positive scan, stays out of the mean.
                by_site = np.ma.masked_invalid([one for where, one in draws.items() if where != POOLED])
                draws[MEAN_OF_SITES] = by_site.mean(axis=0).filled(np.nan)
                draws |= {where: np.nan * draws[where] for where, one in sets.items() if one.withheld}
                self._draws |= {(arm, where, metric): one for where, one in draws.items()}

    def results(self) -> pd.DataFrame:
        """The mean over seeds. Each resample of the patients draws the seeds anew too."""
        return pd.DataFrame(
            {**arm._asdict(), **where._asdict(), "metric": metric, **self._estimate(draws)._asdict()}
            | {"sd": pd.Series(draws[:, 0]).std(), "seeds": len(draws)}
            | self._sets.get(where, self._sets[POOLED]).counts
            for (arm, where, metric), draws in self._draws.items()
        )

    def repeats(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                **arm._asdict(),
                **where._asdict(),
                "metric": metric,
                "seed": self._seed + number,
                "value": value,
            }
            for (arm, where, metric), draws in self._draws.items()
            for number, value in enumerate(draws[:, 0])
        )

    def differences(self, margin: float) -> pd.DataFrame:
        """Federated minus central and minus local, on the labels that the sites have.

        At a site, the local model is its own. On the pooled scans, it is each in turn.
        """
        arms = list(dict.fromkeys(arm for arm, _, _ in self._draws))
        federated, *others = [arm for arm in arms if arm.trained_on == arms[-1].trained_on]
        rows = []
        for where, test_set in self._sets.items():
            for other in (arm for arm in others if where == POOLED or arm.trained_at in ("", where.site)):
                for metric in METRICS:
                    found = self._estimate(
                        self._draws[federated, where, metric] - self._draws[other, where, metric]
                    )
                    fewest = min(test_set.counts["positive_patients"], test_set.counts["negative_patients"])
                    rows.append(
                        {**where._asdict(), "model": federated.model, "versus": other.model}
                        | {"training": other.training, "metric": metric, "difference": found.value}
                        | {"low": found.low, "high": found.high, "verdict": verdict(found, margin, fewest)}
                        | test_set.counts
                    )
        return pd.DataFrame(rows)

    def _estimate(self, draws: Float[np.ndarray, "seeds 1+resamples"]) -> Estimate:
        return estimate(mean_over_repeats(draws, [self._seed, 1]))


def verdict(difference: Estimate, margin: float, fewest_patients: float) -> str:
    """Returns what the interval shows. "level" means equivalent, for which covering 0 is not enough."""
    if not fewest_patients >= FEWEST_PATIENTS:
        return "inconclusive"
    if -margin < difference.low and difference.high < margin:
        return "level"
    if difference.low > 0:
        return "better"
    if difference.high < 0:
        return "worse"
    return "no worse" if difference.low > -margin else "inconclusive"
