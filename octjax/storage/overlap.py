"""Checks that no test patient is among those that a model learnt from, and says what could be compared."""

from typing import Literal

import numpy as np
import pandas as pd

from octjax.common.text import id_keys
from octjax.errors import InputError, some, warn
from octjax.storage.learnt_from import completed, has_no_patient, identities, pixel_ranges
from octjax.storage.store import Store
from octjax.storage.summary import OverlapCheck

SharedIds = Literal["unknown", "same", "different"]
"""The user's word on whether one id in two cohorts means the same patient."""

MANY_IDS, MANY_SHARE = 5, 0.1
"""Shared ids are a doubt from this number on, or from this share of the test patients."""
TELLING_DIGITS = 5
"""So is a single id with this many digits, as two cohorts rarely share one by chance."""
PROOF_PATIENTS = 2
"""Two cohorts are one if so many patients have the same scan and id in both. One might be a blank scan."""


def check_overlap(
    who: str,
    seen: pd.DataFrame,
    store: Store,
    rows: np.ndarray,
    allow: bool,
    shared_ids: SharedIds = "unknown",
    whose: str = "the test patients",
) -> OverlapCheck:
    """Compares the scans `seen` with these rows. Unless `allow`, it refuses an overlap, or a doubt."""
    seen, everyone = completed(seen, store), identities(store, slice(None))
    tested, named_alike = everyone.iloc[rows], seen["cohort"].eq(store.cohort)
    strangers, joined, by_id, by_source, by_pixels = _match(seen, everyone, rows, store.cohort, shared_ids)
    ids, seen_ids = _plain(tested["patient_id"]), _plain(seen["patient_id"])
    found = list(tested["patient_id"][by_id | by_source | by_pixels].unique())
    shared = list(tested["patient_id"][_among_at_any_site(ids, seen_ids[strangers & ~joined])].unique())

    # One name may cover other ids, as when one of the two stores counts each image as a patient.
    present = named_alike & _among_at_any_site(seen_ids, _plain(everyone["patient_id"]))
    same_ids = named_alike & present.any()
    compared, unchecked = _coverage(seen, tested, same_ids | joined)
    if shared_ids == "same" and not same_ids.all():
        compared += " As config.shared_ids says, an id means the same patient in both cohorts."
    elif shared or not (same_ids | joined).all():
        compared += _on_shared_ids(len(shared), shared_ids)
    if unknown := has_no_patient(store.scans.iloc[rows]).any():
        compared += " Each image counts as a patient, so a person's other images cannot be recognised."

    if found:
        finding = (
            f"{who} learnt from {len(found):,} of {whose} ({by_id.sum():,} test scans match by patient, "
            f"{by_source.sum():,} by their source files, and {by_pixels.sum():,} by their pixels as stored)"
        )
        if not allow:
            raise InputError(
                f"{finding}, such as {some(found)}. Scores on them would flatter. Test on other patients, "
                "train again without them, or pass --config.allow_overlap=True, which the report will state.",
                "leakage",
            )
        warn(f"{finding}.", "leakage")
        caution = f"{finding}. This was allowed by an override, so the scores may flatter."
        return OverlapCheck(who, whose, "found", compared, caution)

    patients = tested["patient_id"].nunique()
    telling = any(sum(map(str.isdigit, one)) >= TELLING_DIGITS for one in shared)
    if shared_ids == "unknown" and (telling or len(shared) >= min(MANY_IDS, max(2, MANY_SHARE * patients))):
        doubt = (
            f"{who} may have learnt from {len(shared):,} of {whose} ({patients:,} in all): training had the "
            "same ids, under another cohort name or spelling, or with or without a site. Whether they are "
            "the same people could not be checked. If they are, the scores flatter. Settle this doubt by "
            "giving the evaluation or study --config.shared_ids=same or --config.shared_ids=different."
        )
        if not (allow or _numbered_apart(seen["patient_id"], everyone["patient_id"])):
            raise InputError(f"{doubt} The ids are {some(shared)}.", "shared-ids")
        warn(f"{doubt} The ids are {some(shared)}.", "shared-ids")
        return OverlapCheck(who, whose, "doubt", compared, doubt)
    if unchecked:
        caution = (
            f"{who}: overlap with {whose} could not be checked for {unchecked:,} of {len(seen):,} training "
            "scans. They have another cohort name or other ids, and may have been stored at another size. "
            "Only a digest of the source's pixels would recognise them, which needs the same --pixel-range, "
            "and which the first release's stores and runs lack."
        )
        warn(
            f"{caution} If both cohorts give a patient the same id, give the evaluation or study "
            "--config.shared_ids=same. Otherwise prepare the stores again, with the same options.",
            "unchecked-overlap",
        )
        return OverlapCheck(who, whose, "unchecked", compared, caution)
    return OverlapCheck(who, whose, "unchecked" if unknown else "checked", compared)


def patients_seen(seen: pd.DataFrame, store: Store, rows: np.ndarray) -> list[str]:
    """Returns the patients of these rows who are known to be among the scans `seen`."""
    everyone = identities(store, slice(None))
    *_, by_id, by_source, by_pixels = _match(completed(seen, store), everyone, rows, store.cohort, "unknown")
    return list(everyone["patient_id"].iloc[rows][by_id | by_source | by_pixels].unique())


def _match(
    seen: pd.DataFrame, everyone: pd.DataFrame, rows: np.ndarray, cohort: str, shared_ids: SharedIds
) -> tuple[pd.Series, ...]:
    """Returns which scans `seen` are of strangers, and whose ids count all the same; and then which of the
    rows match by id, by source and by pixels."""
    tested, named_alike = everyone.iloc[rows], seen["cohort"].eq(cohort)
    # These are not known to be in the store, so an id that matches may or may not be the same person.
    strangers = ~(named_alike & _among(seen["patient_id"], everyone["patient_id"]))
    joined = strangers & (seen["cohort"].isin(_proven(seen[strangers], everyone)) | (shared_ids == "same"))
    by_id = (
        _among(tested["patient_id"], seen["patient_id"][named_alike])
        | _among_at_any_site(tested["patient_id"], seen["patient_id"][named_alike & strangers])
        | _among_at_any_site(_plain(tested["patient_id"]), _plain(seen["patient_id"])[joined])
    )
    return strangers, joined, by_id, *(_among(tested[x], seen[x]) for x in ("source_hash", "pixel_hash"))


def _among(values: pd.Series, others: pd.Series) -> pd.Series:
    """Like `isin`, but missing values match nothing, and long lists of text are much faster."""
    return pd.Series(pd.Index(others.dropna().unique()).get_indexer(values) >= 0, values.index)


def _without_site(ids: pd.Series) -> pd.Series:
    return ids.str.replace("^[^/]*/", "", regex=True)


def _among_at_any_site(ids: pd.Series, others: pd.Series) -> pd.Series:
    """Like `_among`, but north/7 and 7 match. north/7 and south/7 do not."""
    return _among(ids, others) | _among(_without_site(ids), others) | _among(ids, _without_site(others))


def _plain(ids: pd.Series) -> pd.Series:
    """Returns one spelling for ids that look alike, also where they follow a site."""
    return id_keys(ids.str.replace("[^/]*$", "", regex=True)) + id_keys(
        ids.str.replace(".*/", "", regex=True)
    )


def _numbered_apart(seen_ids: pd.Series, ids: pd.Series) -> bool:
    """Whether a cohort counts all its patients from 1, and in another style than training's: 01 or 1.

    Two cohorts that number their own patients share ids of necessity, so that is no sign of an overlap.
    """
    counted = set(_plain(ids)) == {str(number + 1) for number in range(ids.nunique())}
    return counted and ids.str.startswith("0").any() != seen_ids.str.startswith("0").any()


def _proven(seen: pd.DataFrame, scans: pd.DataFrame) -> list[str]:
    """Returns the cohorts that share ids with these scans, as is shown by scans that are in both."""
    ours, theirs = _plain(scans["patient_id"]), _plain(seen["patient_id"])
    twins = pd.concat(
        seen.assign(patient_id=their_ids)
        .dropna(subset=digest)
        .merge(scans[[digest]].assign(patient_id=our_ids).drop_duplicates())
        for digest in ("source_hash", "pixel_hash")
        for our_ids, their_ids in (
            (ours, theirs),
            (_without_site(ours), theirs),
            (ours, _without_site(theirs)),
        )
    )
    patients = twins.groupby("cohort")["patient_id"].nunique()
    return list(patients.index[patients >= PROOF_PATIENTS])


def _coverage(seen: pd.DataFrame, tested: pd.DataFrame, by_id: pd.Series) -> tuple[str, int]:
    """Returns a sentence on what was compared, and the number of scans `seen` that nothing could match."""
    sourced = seen["source_hash"].notna() & _among(pixel_ranges(seen), pixel_ranges(tested))
    tested_sourced = tested["source_hash"].notna()
    by_source, by_pixels = sourced & tested_sourced.all(), _among(seen["preparation"], tested["preparation"])
    ways = {
        "patient ids": (by_id.any(), by_id.all()),
        "the pixels of the source files": (sourced.any() and tested_sourced.any(), by_source.all()),
        "the pixels as stored": (by_pixels.any(), by_pixels.all()),
    }
    used = [way + " (for some scans)" * (not whole) for way, (partly, whole) in ways.items() if partly]
    sentence = (
        f"Compared {'; '.join(used)}." if used else "Pixels would match only at the same size and range."
    )
    return sentence, int((~(by_id | by_source | by_pixels)).sum())


def _on_shared_ids(count: int, shared_ids: SharedIds) -> str:
    if not count:
        return " The cohorts share no test patient's id, though a person may have another id in each."
    stated = " As config.shared_ids says, they mean different people." * (shared_ids == "different")
    return f" Test patients whose id is also in the training cohort: {count:,}.{stated}"
