"""The one way out of a site. Every reply is made here, and here minimums, noise and masks are applied."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.federation.core.bins import make_bins, make_grid
from octjax.federation.core.fixed_point import decode_noisy, encode, encode_noisy, encode_weights, widened
from octjax.federation.core.masks import Masks
from octjax.federation.core.memory import Coverage, Memory
from octjax.federation.core.messages import (
    AcceptRes,
    ClientMetrics,
    Cohort,
    EmbedRes,
    EvaluateRes,
    FitIns,
    FitRes,
    MaskStep,
    NoisyIns,
    Part,
    Refusal,
    Reply,
    ScoreRes,
    ScoreRow,
    SiteDescription,
    StoreChanged,
    Summand,
    SumsRes,
    SurveyRes,
)
from octjax.federation.core.summing import MEAN, weighted
from octjax.federation.core.totals import by_name
from octjax.metrics import Score
from octjax.privacy import randomness
from octjax.privacy.budget import Budget
from octjax.targets.base import Target
from octjax.training.objectives.base import Weights
from octjax.training.tasks.base import ScanOutputs, Sums, Terms, Validation
from octjax.training.tasks.subsets import Rows

MIN_PATIENTS = 5
CHANGED = "its patients differ from those of an earlier report by too few, who could be found by subtraction"


class Update(NamedTuple):
    """What a round of training has found at a site."""

    weights: Weights  # the shared ones
    kept: Weights
    metrics: ClientMetrics
    patients: Mapping[str, int]  # behind each of the means
    chosen_by: Validation | None  # any validation that chose the weights


@dataclass(frozen=True)
class Aggregator:
    """Takes what a site has found, scan by scan, and returns what may leave the site."""

    min_patients: int = MIN_PATIENTS
    """No class name, count, sum, score or bin leaves unless it covers so many patients."""
    memory: Memory | None = None
    """Whom a real site has reported on. Two of its reports differ by `min_patients`, or by nobody."""
    masked: bool = False
    """Whether the coordinator gets only totals."""
    masks: Masks | None = None
    """A real site's. They cancel exactly, so a simulation gets the same totals without drawing them."""
    budget: Budget | None = None
    """A private run's. No class's name and no count then leaves, and no sum without noise."""
    once: Callable[[str, int, Callable[[], np.ndarray]], np.ndarray] | None = None
    """A real site's. It charges a noisy sum to the ledger, and repeats one that it has drawn before."""

    def hidden_among(self, cohort: Cohort) -> int:
        """Returns the fewest sites whose parts are in any total that has this site's."""
        return cohort.fewest if self.masked else 1

    def summand(self, values: Mapping[str, Any], cohort: Cohort, changes: Summand | None = None) -> Part:
        """Returns the site's part of a sum of named arrays, and of any encoded `changes` of weights."""
        encoded = (changes or {}) | encode(values, len(cohort.sites))
        part = Part(self.masks.mask(encoded, cohort) if self.masks else encoded)
        part.stands_for = {"masked": bool(self.masks), **values}
        return part

    def noisy(self, request: NoisyIns, sum_over: Callable[[float], np.ndarray]) -> SumsRes:
        """Adds the site's share of the noise to a clipped sum, which takes the rate of sampling patients."""
        mechanism = self.budget and self.budget.mechanisms.get(request.name)
        if not (self.budget and mechanism and request.number < mechanism.releases):
            raise Refusal("the job's ε does not cover that sum")
        if self.hidden_among(request.cohort) < self.budget.sites:
            raise Refusal("the sum would lack some sites' share of the noise")
        own = mechanism.share(self.budget.sites)

        def draw() -> np.ndarray:
            total = sum_over(own.sampling_rate)
            return encode_noisy(total + own.noise_multiplier * randomness.normal(len(total)))

        total = self.once(request.name, request.number, draw) if self.once else draw()
        part = self.summand({}, request.cohort, {"noisy": total})
        part.stands_for["noisy"] = decode_noisy(total)
        return SumsRes(part)

    def mask_step(self, request: MaskStep[Reply]) -> Reply:
        if self.masks is None:
            raise Refusal("this job has no masks")
        return getattr(self.masks, request.verb)(request)

    def allows(self, patients: Any) -> Any:
        """Whether each of these numbers of patients is enough."""
        return patients >= self.min_patients

    def may_report(self, covered: Coverage) -> bool:
        """Whether a figure may be sent of these patients. If so, it remembers them."""
        enough = all(self.allows(len(group)) for group in covered.groups().values())
        return enough and self._remember(covered)

    def check_training(self, patients: int) -> None:
        if not self.allows(patients):
            raise Refusal(f"it has fewer than {self.min_patients} patients to train on")

    def check_fresh(self, covered: Coverage) -> None:
        if not self._is_fresh(covered):
            raise Refusal(CHANGED, "withheld")

    def scorable(self, codes: np.ndarray, patients: np.ndarray, classes: int) -> np.ndarray:
        """Returns which test scans may be scored. A sensitivity among two patients would be their results."""
        enough = self._common(codes, patients)
        if classes == 2 and not enough.all():  # The other class alone would flatter.
            raise Refusal(f"one of the two classes has fewer than {self.min_patients} test patients there")
        if not enough.any():
            raise Refusal(f"no class of the model has {self.min_patients} test patients there")
        return enough

    def acceptance(self) -> AcceptRes:
        return AcceptRes()

    def survey(
        self, terms: Terms, kind: str, geometry: str, classes: pd.Series | None, patients: pd.Series
    ) -> SurveyRes:
        """Names only the common classes: a rare value may be a patient's measurement, date or note."""
        found = terms.size, terms.channels, terms.surfaces, terms.preparation, terms.simulated, terms.names
        if classes is None or self.budget:
            return SurveyRes(*found, kind, geometry)
        common = self.allows(patients.groupby(classes).transform("nunique"))
        names = tuple(as_text(value) for value in sorted(classes[common].unique()))
        numbered = pd.api.types.is_any_real_numeric_dtype(classes)
        return SurveyRes(*found, kind, geometry, names, numbered, bool((classes.notna() & ~common).any()))

    def description(self, patients: np.ndarray, **sizes: Any) -> SiteDescription:
        """`patients` has each training scan's."""
        checked = bool(self.masks and self.masks.signer.checked)
        if self.budget:  # Every site then counts as one scan, and validates nothing.
            sizes |= {"epoch_size": 1, "validates": False}
            return SiteDescription(1, 0, **sizes, checked_keys=checked)
        return SiteDescription(len(patients), len(set(patients)), **sizes, checked_keys=checked)

    def common_sums(self, sums: Sums) -> np.ndarray:
        """Returns 0 for each entry that too few patients have a share in."""
        return np.where(self.allows(sums.patients), sums.total, 0)

    def sums(self, sums_of: Callable[[Rows], Sums], covered: Coverage, cohort: Cohort) -> SumsRes:
        """A task cannot start without these. So after a small change, they leave out a few more patients."""
        found, skipped = sums_of(covered.rows), 0
        if found.total.any():
            while len(covered.rows_without(skipped)) and not self._remember(covered, skipped):
                skipped += 1
        total = self.common_sums(sums_of(covered.rows_without(skipped)) if skipped else found)
        part = self.summand({"total": widened(total)}, cohort)
        part.stands_for["total"] = total
        return SumsRes(part)

    def embedding(self, patients: int, directions: int, finite: bool, covered: Coverage) -> EmbedRes:
        """Says how many patients the site could add to a readout's sums, and how many their total needs."""
        why = "" if self.allows(patients) else f"they would be of fewer than {self.min_patients} patients"
        why = why or CHANGED * (not self._is_fresh(covered))
        return EmbedRes(0 if why else patients, self._fewest_for(directions), finite, why)

    def readout(self, name: str, sums: Sums, directions: int, covered: Coverage, cohort: Cohort) -> SumsRes:
        """Sends a readout's sums only if their total is of several patients for each of their directions.

        With no more scans than directions, a scatter spans just those scans, and shows who is among them.
        The other sites' patients count only if the total cannot be unmasked without every one of those sites.
        """
        if not cohort.sizes.get(name):
            return SumsRes(self.summand({"total": np.zeros_like(sums.total)}, cohort))
        together = self.hidden_among(cohort) == len(cohort.sites) and min(cohort.sizes.values()) >= 0
        patients = sum(cohort.sizes.get(site, 0) for site in cohort.sites) if together else sums.patients
        if cohort.sizes[name] != sums.patients or not self.allows(sums.patients):
            raise Refusal("the sum counts on patients that it does not have")
        if patients < (fewest := self._fewest_for(directions)):
            raise Refusal(f"a readout's sums must be of {fewest:,} patients")
        if not self._remember(covered):
            raise Refusal(CHANGED, "withheld")
        return SumsRes(self.summand({"total": sums.total}, cohort))

    def share(self, name: str, size: float, cohort: Cohort) -> float:
        """Returns the site's share of a mean. If the others' could be set to 0, that would be its update."""
        if self.masks and (cohort.sizes.get(name) != size or min(cohort.sizes.values()) <= 0):
            raise Refusal("the round does not count it as the job says")
        return cohort.sizes[name] / sum(cohort.sizes.values()) if cohort.sizes else 1.0

    def update(self, found: Update, request: FitIns, share: float, covered: Coverage) -> FitRes:
        """Sends the site's `share` of the mean weights, and its losses weighted by its steps."""
        weights, kept, metrics, patients, chosen_by = found
        means = {name: mean for name, mean in metrics.means.items() if self.allows(patients[name])}
        scored = chosen_by and self.allows(chosen_by.patients) and self._remember(covered)
        score, summand = chosen_by.score if chosen_by and scored else None, None
        if metrics.finite:
            sums = {MEAN + name: weighted(means.get(name, np.nan), request.config.steps) for name in patients}
            changes = encode_weights(weights, request.weights, share, len(request.cohort.sites))
            summand = self.summand(sums, request.cohort, changes)
        return FitRes(summand, kept, metrics._replace(means=self._own(means), score=self._own_score(score)))

    def validation(
        self,
        found: Validation | None,
        covered: Coverage,
        target: Target | None,
        calibrating: bool,
        figures: dict[str, float],
        cohort: Cohort,
    ) -> EvaluateRes:
        """Sends bins only if they give the score or a calibration, and their spreads only for the latter.

        A rare class has no bin, score or count: the AUROC with one ill patient is that patient's rank.
        A site with nothing to tell adds zeros, whose shapes follow from a `Validation` of no scans.
        """
        sums = self._binned(target, found.outputs, calibrating) if found and target and found.outputs else {}
        sums = {"scans": found.scans if found else 0} | sums
        score, why = None, ""
        if not (found and found.scans) or (why := CHANGED * (not self._remember(covered))):
            sums = {name: np.zeros_like(x) for name, x in sums.items()}
        elif self.allows(found.patients):
            score = found.score
        else:
            why = f"a part of it would rest on fewer than {self.min_patients} patients"
        sums["score"] = by_name({score.metric: score.value} if score else {}, sums["scans"])
        summand = self.summand(sums | {"figures": by_name(figures, 1)}, cohort)
        binned = bool(np.any(sums.get("cells", 0)))
        return EvaluateRes(summand, self._own_score(score), self._own(figures), binned, why)

    def scores(
        self,
        table: pd.DataFrame,
        classified: tuple[Target, ScanOutputs] | None,
        covered: Coverage,
        left_out: Coverage,
        **facts: Any,
    ) -> ScoreRes:
        """Takes the scorer's table of `scorable` scans, and a classifier's outputs for them.

        A class that few patients have gets no score. Nor do all together, which would give it away.
        """
        named = table.rename(columns={"class": "name"}).filter(ScoreRow._fields)
        rows = [ScoreRow(**row) for row in named.to_dict("records")]
        rare = {
            x.name for x in rows if x.metric == rows[0].metric and x.patients and not self.allows(x.patients)
        }
        rows = [x for x in rows if self.allows(x.patients) and not (rare and x.name in {"", *rare})]
        if not rows:
            raise Refusal(f"no class of the model has {self.min_patients} test patients there")
        if not self._remember(covered):
            raise Refusal(CHANGED, "withheld")
        bins = classified and make_bins(*classified, self.min_patients, False)
        return ScoreRes(rows, len(left_out.rows) if self.may_report(left_out) else None, bins, **facts)

    @staticmethod
    def refusal(verb: str, error: Exception) -> dict[str, Any]:
        """Sends only a `Refusal`'s own words, as any other error's may name a patient or a file."""
        failed = f"it failed to {verb}, and its own terminal says why"
        words = str(error) if isinstance(error, Refusal) else failed
        return {"refused": words, "changed": isinstance(error, StoreChanged)}

    def _common(self, codes: np.ndarray, patients: np.ndarray) -> np.ndarray:
        """Returns which scans are of a class that enough patients have."""
        return self.allows(pd.Series(patients).groupby(codes).transform("nunique").to_numpy())

    def _binned(self, target: Target, found: ScanOutputs, calibrating: bool) -> dict[str, Any]:
        """Returns the scans of the common classes, their grid, and a guess at each class's other scans."""
        if not target.class_names:
            return {}
        codes = target.codes(found.targets)
        common = self._common(codes, found.patients)
        if not (target.predicts_classes or calibrating):
            return {"scans": common.sum()}
        grid = make_grid(target, found, self.min_patients, spreads=calibrating)
        binned = grid["cells"][:, 0].reshape(len(target.class_names), -1).sum(axis=1)
        # A calibration needs the rare classes' size, so each counts as half the minimum of usual patients.
        usual = common.sum() / max(len(set(found.patients[common])), 1)
        guess = math.ceil(len(set(codes[~common])) * usual * self.min_patients / 2)
        scans, lacks = max(common.sum(), binned.sum()), binned == 0  # A forecast's bins are weighted.
        unbinned = lacks * binned.any() * (scans + guess - binned.sum()) / max(lacks.sum(), 1)
        return grid | {"scans": scans, "unbinned": unbinned}

    def _own(self, figures: Mapping[str, float]) -> dict[str, float]:
        """Under masks, a site says which figures it has added, and not their values."""
        return {name: np.nan if self.masks else value for name, value in figures.items()}

    def _own_score(self, score: Score | None) -> Score | None:
        return score._replace(value=np.nan) if score and self.masks else score

    def _fewest_for(self, directions: int) -> int:
        return (self.min_patients - 1) * directions + 1

    def _is_fresh(self, covered: Coverage, skipped: int = 0) -> bool:
        """Whether these patients differ from each earlier report's by nobody, or by enough."""
        if self.memory is None:
            return True
        return bool(self.allows(self.memory.changes(covered.topic, covered.groups(skipped))).all())

    def _remember(self, covered: Coverage, skipped: int = 0) -> bool:
        """Notes that these patients are reported on, unless only a few differ from an earlier report's."""
        if (fresh := self._is_fresh(covered, skipped)) and self.memory:
            self.memory.add(covered.topic, covered.groups(skipped))
        return fresh
