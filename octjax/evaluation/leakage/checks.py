"""Checks an evaluation's probes and encoders for test patients, on each of its cohorts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from octjax.errors import InputError, warn
from octjax.evaluation.candidate import Candidate
from octjax.evaluation.probes.protocol import INSIDE, OUTSIDE, Protocol, tested_rows
from octjax.inference.load import split_prefixes
from octjax.storage.learnt_from import completed, identities
from octjax.storage.overlap import Verdict, check_overlap, only_at_sites, untraceable
from octjax.storage.store import Store
from octjax.training.config.evaluation_spec import EvaluationSpec

WHOSE = {INSIDE: "the test patients", OUTSIDE: "the outside cohort's patients"}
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
