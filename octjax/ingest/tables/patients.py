"""Decides which ids mean the same patient, and which spellings the same site or class."""

import re

import pandas as pd

from octjax.common.text import id_keys
from octjax.errors import InputError, some, warn
from octjax.ingest.options import Options

MOST_SPELLINGS = 200
"""A label with more values than this holds notes or names, and no classes."""


def unify_similar_ids(ids: pd.Series, origins: pd.Series, similar_ids: str | None) -> pd.Series:
    """Refuses, joins or keeps apart ids such as 007, 7 and 7.0, or ab1 and AB1."""
    if similar_ids == "different":
        return ids
    spelling = ids.groupby(id_keys(ids)).transform("min").astype("str")
    differing = ids.notna() & (ids != spelling)
    if similar_ids is None and differing.any():
        one = differing.idxmax()
        other = (ids == spelling[one]).idxmax()
        raise InputError(
            f"{origins[one]} has the {ids.name} {ids[one]!r} and {origins[other]} has {ids[other]!r}. A "
            "spreadsheet may have changed one of them. Pass --similar-ids same if ids that differ only in "
            "leading zeros, spaces or case mean the same, or --similar-ids different."
        )
    return spelling


def one_spelling(label: pd.Series, similar_ids: str | None, known: pd.Series | None = None) -> pd.Series:
    """Gives classes such as Mild and mild one spelling: that of the `known` values, or else the commonest."""
    if label.dtype != "str" or similar_ids == "different" or label.nunique() > MOST_SPELLINGS:
        return label
    counts = [side.value_counts().sort_index() for side in (known, label) if side is not None]
    spellings: dict[str, str] = {}
    for value in (value for one in counts for value in one.sort_values(ascending=False, kind="stable").index):
        # The genotypes AA, Aa and aa are different classes.
        spellings.setdefault(value if re.fullmatch(r"(?i)(?:(\w)\1)+", value) else value.lower(), value)
    spellings |= {} if known is None else {value: value for value in counts[0].index}
    respelt = {value: spellings.get(value, spellings.get(value.lower())) for value in counts[-1].index}
    if changes := [f"{old!r} as {new!r}" for old, new in respelt.items() if old != new]:
        warn(f'"{label.name}" has values that differ only in case, and are one class: {some(changes)}.')
    return label.map(respelt).astype("str")


def per_site_ids(ids: pd.Series, sites: pd.Series, origins: pd.Series, similar_ids: str | None) -> pd.Series:
    """Returns ids such as "north/007". Ids that look alike are compared only within a site."""
    unified = pd.concat(
        unify_similar_ids(site_ids.rename(ids.name), origins, similar_ids)
        for _, site_ids in ids.groupby(sites, dropna=False)
    ).reindex(ids.index)
    return (sites + "/" + unified).fillna(unified)


def resolve_patients(scans: pd.DataFrame, options: Options) -> pd.DataFrame:
    """Makes `patient_id` and `group_id` mean one patient and one group throughout the table."""
    scans = scans.assign(site=unify_similar_ids(scans["site"], scans["_origin"], options.similar_ids))
    for role in ("patient_id", "group_id"):
        if options.patient_ids == "per-site":
            scans[role] = per_site_ids(scans[role], scans["site"], scans["_origin"], options.similar_ids)
        else:
            scans[role] = unify_similar_ids(scans[role], scans["_origin"], options.similar_ids)

    sited = scans.dropna(subset=["patient_id", "site"]).drop_duplicates(["patient_id", "site"])
    shared = sited[sited.duplicated("patient_id", keep=False)].sort_values("patient_id", kind="stable")
    if options.patient_ids is None and len(shared):
        one, other = shared.iloc[0], shared.iloc[1]
        raise InputError(
            f"The patient_id {one['patient_id']!r} occurs at the sites {one['site']!r} ({one['_origin']}) "
            f"and {other['site']!r} ({other['_origin']}). Pass --patient-ids global if an id is one person "
            "at every site, or --patient-ids per-site if each site numbers its own patients."
        )
    return scans
