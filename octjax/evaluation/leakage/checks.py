"""Checks whether a model learnt from the patients on whom it is tested. Every command that tests calls it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
import pandas as pd

from octjax.errors import BadConfig, InputError, warn
from octjax.storage.learnt_from import completed, seen_by
from octjax.storage.overlap import SharedIds, check_overlap
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.summary import INSIDE, OUTSIDE, OverlapCheck

PROBES, ANYONE = "The probes", "any test patient"
WHOSE = {INSIDE: "the test patients", OUTSIDE: "the outside cohort's patients"}
_FROM_THE_WORST = {"found": "seen in training", "doubt": "in doubt", "unchecked": "overlap unchecked"}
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
            raise BadConfig(f"shared_ids is one of {', '.join(choices)}, not {self.shared_ids!r}.")

    def check(self, who: str, seen: pd.DataFrame) -> OverlapCheck:
        """Looks for them among the scans `seen`. Unless it is allowed, it refuses an overlap or a doubt."""
        whose = WHOSE.get(self.cohort, f"the patients of the outside cohort {self.cohort}")
        try:
            return check_overlap(who, seen, self.store, self.rows, self.allow_overlap, self.shared_ids, whose)
        except InputError as error:
            why = "Cross-validation tests every labelled patient, whatever their split. "
            remedy = " `pretrain --exclude-labelled COLUMN` keeps them out."
            raise InputError(
                f"{why}{error}{remedy}" if self.cross_validated else str(error), error.code
            ) from None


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
        warn(caution, "unchecked-overlap")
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
    return next((text for status, text in _FROM_THE_WORST.items() if status in statuses), clean)


def _no_list(what: str) -> str:
    return f"There is no list of the scans that {what} learnt from."
