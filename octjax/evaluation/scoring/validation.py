from octjax.evaluation.leakage.checks import WHOSE, TestPatients, check_leakage
from octjax.storage.summary import INSIDE, OUTSIDE


def overlap_verdicts(name, runs, unknown_past, store, rows, allow_overlap, shared_ids, whose=""):  # type: ignore
    cohort = INSIDE if whose == WHOSE[INSIDE] else OUTSIDE
    return check_leakage(
        name, runs, unknown_past, TestPatients(store, rows, cohort, allow_overlap, shared_ids)
    )
