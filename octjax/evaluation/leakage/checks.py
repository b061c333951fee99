"""Checks whether a model learnt from the patients on whom it is tested. Every command that tests calls it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import pandas as pd

from octjax.errors import InputError, warn
from octjax.evaluation.candidate import Candidate
from octjax.evaluation.probes.protocol import Protocol, tested_rows
from octjax.inference.load import split_prefixes
from octjax.storage.learnt_from import completed, identities, seen_by
from octjax.storage.overlap import SharedIds, Verdict, check_overlap, only_at_sites, untraceable
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.summary import INSIDE, OUTSIDE, OverlapCheck
from octjax.training.config.evaluation_spec import EvaluationSpec

PROBES, ANYONE = "The probes", "any test patient"
WHOSE = {INSIDE: "the test patients", OUTSIDE: "the outside cohort's patients"}
_WORST = {"found": "seen in training", "doubt": "in doubt", "unchecked": "overlap unchecked"}
_AT_SITES = "Each site keeps its own list."
_NAMES_NOBODY = (
    "A model file names nobody, so overlap between its training patients and these cannot be checked. If it "
    "learnt from any of them, the scores flatter it. To check, validate the run itself."
)


@dataclass(frozen=True, eq=False)
class TestPatients:
    """The tested scans of one cohort, with what the user allows and knows of them."""

    store: Store
    rows: np.ndarray
    cohort: str = INSIDE
    allow_overlap: bool = False
    shared_ids: SharedIds = "unknown"
    cross_validated: bool = False

    def __post_init__(self) -> None:
        if self.shared_ids not in (choices := get_args(SharedIds)):
            raise InputError(f"shared_ids is one of {', '.join(choices)}, not {self.shared_ids!r}.")

    def check(self, who: str, seen: pd.DataFrame) -> OverlapCheck:
        """Looks for them among the scans `seen`. Unless it is allowed, it refuses an overlap or a doubt."""
        whose = WHOSE.get(self.cohort, f"the patients of the outside cohort {self.cohort}")
        try:
            return OverlapCheck(
                *check_overlap(who, seen, self.store, self.rows, self.allow_overlap, self.shared_ids, whose)
            )
        except InputError as error:
            why = "Cross-validation tests every labelled patient, whatever their split. "
            raise InputError(why * self.cross_validated + str(error)) from None


def check_leakage(
    who: str,
    learnt: Sequence[Run | pd.DataFrame],
    unknown_past: bool,
    *tested: TestPatients,
    if_unlisted: str = _NAMES_NOBODY,
) -> list[OverlapCheck]:
    """Returns a check of a model against each cohort, and one on anything that cannot be checked.

    `learnt` has its runs, or lists of scans as they keep them. `unknown_past` says that its first weights
    learnt from scans that nobody lists. `if_unlisted` is the warning for a model without any list.
    """
    lists = [
        seen_by(x) if isinstance(x, Run) else x for x in learnt if not (isinstance(x, Run) and x.at_sites)
    ]
    if lists:
        seen = completed(pd.concat(lists).drop_duplicates(), tested[0].store)
        unknown = OverlapCheck(who, ANYONE, "unchecked", _no_list("the first weights"))
        return [one.check(who, seen) for one in tested] + [unknown] * unknown_past
    at_sites = (
        f"{who} comes from a consortium, whose run lists no patient, so overlap can be checked only at the "
        "sites. `octjax consortium submit --model` tests a model there, with that check."
    )
    compared, caution = (_AT_SITES, at_sites) if learnt else (_no_list("it"), if_unlisted)
    if caution:
        warn(caution)
    return [OverlapCheck(who, ANYONE, "unchecked", compared, caution)]


def in_short(checks: Sequence[OverlapCheck]) -> str:
    """Says in a few words what `check_leakage` found of one model."""
    if not checks:
        return "nothing to check"
    if checks[0].whose == ANYONE:
        return "overlap unchecked" + "; it can be checked only at the sites" * (
            checks[0].compared == _AT_SITES
        )
    statuses = {one.status for one in checks if one.whose != ANYONE}
    clean = "checked" + "; overlap unchecked for the weights it started from" * (checks[-1].whose == ANYONE)
    return next((text for status, text in _WORST.items() if status in statuses), clean)


def _no_list(what: str) -> str:
    return f"There is no list of the scans that {what} learnt from."


_FROM_THE_WORST = {
    "found": "seen in training",
    "doubt": "in doubt",
    "unchecked": "overlap unchecked",
    "checked": "checked",
}
PROBES = "The probes"
_ALL_ARE_TESTED = (
    "Cross-validation tests every labelled patient, so if {} learnt from any scan of this store, even "
    "without labels, its scores may flatter it. That cannot be checked without its run."
)


def check_leaks(
    spec: EvaluationSpec,
    stores: Mapping[str, Store],
    protocols: Sequence[Protocol],
    learnt: pd.DataFrame,
    candidates: Sequence[Candidate],
) -> dict[str, Any]:
    """Returns the part of the summary on encoders and leakage. The probes learn from the scans `learnt`."""
    inside, folds = stores[INSIDE], [fold for protocol in protocols for fold in protocol.folds]
    tested = {cohort: np.flatnonzero(tested_rows(cohort, store)) for cohort, store in stores.items()}
    if folds:
        tested[INSIDE] = np.unique(np.concatenate([fold.test for fold in folds]))

    def check(who: str, seen: pd.DataFrame, rows: Mapping[str, np.ndarray]) -> Iterator[Verdict]:
        for cohort in rows:
            whose = WHOSE.get(cohort, f"the patients of the outside cohort {cohort}")
            try:
                yield check_overlap(
                    who,
                    completed(seen, inside),
                    stores[cohort],
                    rows[cohort],
                    spec.allow_overlap,
                    spec.shared_ids,
                    whose,
                )
            except InputError as error:
                why = "Cross-validation tests every labelled patient, whatever their split. "
                raise InputError(why * bool(folds and cohort == INSIDE) + str(error)) from None

    verdicts: list[Verdict] = []
    for fold in folds:
        verdicts += check(PROBES, identities(inside, fold.others), {INSIDE: fold.test})
    verdicts += check(PROBES, learnt, {name: x for name, x in tested.items() if name != INSIDE or not folds})
    encoders = []
    for candidate in candidates:
        row = candidate.describe()
        if (seen := candidate.seen()) is not None:
            verdicts += (checks := list(check(candidate.name, seen, tested)))
            worst = next(name for name in _FROM_THE_WORST if any(one.status == name for one in checks))
            row["overlap"] = row["overlap"] if worst == "checked" else _FROM_THE_WORST[worst]
        if candidate.at_sites:
            verdicts.append(only_at_sites(candidate.name))
        elif candidate.has_unknown_past:
            verdict = untraceable(candidate.name, started_from=seen is not None)
            if folds and seen is None and not split_prefixes(candidate.source or "")[1].startswith("hf:"):
                warn(caution := _ALL_ARE_TESTED.format(candidate.name))
                verdict = verdict._replace(caution=caution)
            verdicts.append(verdict)
        encoders.append(row)
    return {
        "encoders": encoders,
        "overlaps": [verdict.caution for verdict in verdicts if verdict.status == "found"],
        "leakage": [verdict._asdict() for verdict in dict.fromkeys(verdicts)],
    }
