"""Keeps every patient's split when a store grows, or when `--splits-from` carries its splits to a new one.

A store's `group_id` is only the first of a group's names. A later scan may come under any of them, so the
record keeps them all. The *names* here are a table of `patient_id` and `group_id`, a row for each link.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from octjax.errors import InputError, some, warn
from octjax.ingest.cohort import store_columns
from octjax.ingest.options import Options
from octjax.ingest.tables.opening import Sources
from octjax.ingest.update.blocklist import with_slow_digests
from octjax.ingest.update.settings import for_carrying, with_table_options
from octjax.storage.roles import label_choices
from octjax.storage.splits import (
    DEFAULT_SHARES,
    SPLITS,
    assign_splits,
    components,
    deal_newcomers,
    join_groups,
    parse_shares,
    stratified_by,
)
from octjax.storage.store import Store

_TIES = ("patient_id", "group_id", "pixel_hash", "source_hash")
logger = logging.getLogger(__name__)


def shares_of(store: Store) -> tuple[float, ...]:
    """Returns the shares that a store was split in or, if its source gave the splits, those that it has."""
    options, scans = store.recorded.options, store.scans
    if store.recorded.shares is not None:
        return store.recorded.shares
    if options.split not in (None, "given"):
        return parse_shares(options.split)
    if options.stratify or (assign_splits(scans, seed=options.seed) == scans["split"]).all():
        return DEFAULT_SHARES
    patients = scans.groupby("split")["patient_id"].nunique()
    return tuple(float(patients.get(name, 0)) for name in SPLITS)


def shares_for(store: Store, options: Options) -> tuple[float, ...]:
    """Returns the shares by which new patients are dealt: those of `--split`, or else the store's."""
    return shares_of(store) if options.split in (None, "given") else parse_shares(options.split)


def tied_splits(new: pd.DataFrame, store: Store, names: pd.DataFrame, options: Options) -> pd.Series:
    """Returns the split that each new scan must have, if any. It refuses scans that would join two splits.

    `names` are the store's. The `group_id` and `split` of `new` are as its source gave them.
    """
    columns = ["path", *_TIES, "split"]
    scans = store.scans.reindex(columns=columns).astype("str")
    known = pd.concat(
        [scans, names.merge(scans[["patient_id", "split"]].drop_duplicates())], ignore_index=True
    )
    rows = new.reindex(columns=columns).astype("str")
    rows["group_id"] = rows["group_id"].fillna(rows["patient_id"])
    both = pd.concat([known, rows], ignore_index=True)
    tied = pd.Series(components([both[name] for name in _TIES]))
    of_known, of_new = tied[: len(known)], tied[len(known) :].set_axis(new.index)

    count = of_new.map(both["split"].groupby(tied).nunique())
    joining = count > 1
    if options.split == "given":  # Groups may span splits, if the source says so and they did before.
        before = known.groupby("group_id")["split"].transform("nunique").groupby(of_known).max()
        joining &= rows["split"].isna() | (count > of_new.map(before))
    split_anew = store.recorded.options.split not in (None, "given")
    if joining.any() and split_anew and rows["split"].notna().any():
        splits = tied_splits(new.drop(columns="split"), store, names, options)
        warn(f"The source's own splits are ignored, as they contradict those that {store.path} was dealt.")
        return splits
    if joining.any():
        raise InputError(_refusal(rows[joining], known, store))
    return rows["split"].fillna(of_new.map(both["split"].groupby(tied).first())).astype("str")


def _refusal(rows: pd.DataFrame, known: pd.DataFrame, store: Store) -> str:
    ties = {
        name: known[known[name].isin(rows[name].dropna())].drop_duplicates([name, "split"]).groupby(name)
        for name in _TIES
    }
    joining: list[str] = []
    others: list[str] = []
    for row in rows.to_dict("records"):
        # One reason is enough for each split, and a later one is plainer than an earlier.
        reasons = {row["split"]: "the source puts it"} if pd.notna(row["split"]) else {}
        words = {"patient_id": "its patient is", "group_id": f"its group {row['group_id']!r} is"}
        for name in (name for name in reversed(_TIES) if row[name] in ties[name].groups):
            for path, split in known.loc[ties[name].groups[row[name]], ["path", "split"]].to_numpy():
                reasons[split] = words.get(name, f"the same pixels, {path!r}, are")
        said = ", and ".join(f"{reason} in {split}" for split, reason in reasons.items())
        if reasons:
            (joining if len(reasons) > 1 else others).append(
                f"{row['path']!r} (patient {row['patient_id']!r}): {said}."
            )
    # A scan that joins two splits by itself is the one to mend, and not its patient's other scans.
    named = some(joining or others, between="\n")
    remedy = "Remove or mend these rows, or withdraw a patient from one side."
    if rows["split"].notna().any():
        remedy += " With --split 70/15/15, the source's own splits are ignored."
    return (
        f"These scans would join two splits of {store.path}, through a patient, a group or identical pixels, "
        f"and nobody may change split:\n{named}\n{remedy}"
    )


def dealt_splits(scans: pd.DataFrame, store: Store, shares: Sequence[float], options: Options) -> pd.Series:
    """Fills the blank splits of a table whose groups are joined."""
    known = ["site", "eye", *label_choices(scans)]
    inherited = [name for name in stratified_by(store.recorded.options.stratify) if name in known]
    return deal_newcomers(scans, shares, stratified_by(options.stratify, known) or inherited, options.seed)


def given_names(scans: pd.DataFrame) -> pd.DataFrame:
    """Returns the names of listed scans, before their groups are joined."""
    ids = scans["patient_id"]
    return pd.DataFrame({"patient_id": ids, "group_id": scans["group_id"].fillna(ids)}).drop_duplicates()


def stored_names(store: Store) -> pd.DataFrame:
    recorded, patients = store.recorded.groups, store.scans["patient_id"].unique()
    links = [(patient, name) for patient in patients for name in recorded.get(patient, [patient])]
    return pd.DataFrame(links, columns=["patient_id", "group_id"], dtype="str")


def names_by_patient(names: pd.DataFrame) -> dict[str, tuple[str, ...]]:
    """Returns the names as the record keeps them, without the patients whose only name is their id."""
    grouped = names["patient_id"][names["patient_id"] != names["group_id"]]
    found: dict[str, tuple[str, ...]] = {}
    for patient, name in sorted(set(map(tuple, names[names["patient_id"].isin(grouped)].to_numpy()))):
        found[patient] = (*found.get(patient, ()), name)
    return found


def groups_of(scans: pd.DataFrame, names: pd.DataFrame) -> pd.Series:
    """Returns each scan's group, from its pixels and the names of its patient."""
    first = names.drop_duplicates("patient_id").set_index("patient_id")["group_id"]
    rows = scans.filter(["patient_id", "pixel_hash"]).assign(group_id=scans["patient_id"].map(first))
    return join_groups(pd.concat([rows, names], ignore_index=True))[: len(scans)].set_axis(scans.index)


class SplitTransfer:
    """Gives a new store the splits of `store`, for `--splits-from`."""

    def __init__(self, store: Store, sources: Sources, options: Options, scratch: Path) -> None:
        self.store = with_slow_digests(store)
        self.shares, self.names = shares_for(self.store, options), stored_names(self.store)
        options = for_carrying(store, options)
        if options.patient_ids == "per-site" and store.recorded.options.patient_ids != "per-site":
            self.store, self.names = _per_site(self.store, self.names)
        self.options = with_table_options(store, sources, options, scratch)

    def finish_table(self, scans: pd.DataFrame) -> pd.DataFrame:
        """Assigns groups and splits to valid scans, and returns them with the columns of a store."""
        scans = scans.reset_index(drop=True)
        scans = scans.assign(split=tied_splits(scans, self.store, self.names, self.options))
        if "pixel_hash" in scans:
            self._report(scans)
        scans["group_id"] = join_groups(scans)
        return store_columns(scans.assign(split=dealt_splits(scans, self.store, self.shares, self.options)))

    def _report(self, scans: pd.DataFrame) -> None:
        stored = self.store.scans
        shared = [
            scans[name].isin(stored[name])
            for name in ("patient_id", "pixel_hash", "source_hash")
            if name in stored
        ]
        ids = scans["patient_id"]
        if known := ids[pd.concat(shared, axis="columns").any(axis="columns")].nunique():
            logger.info(f"{known:,} of {ids.nunique():,} patients keep their split from {self.store.path}.")
        else:
            fault = (
                f"No patient of the source was recognised in {self.store.path}, so none keeps a split. "
                f"If they are the same people, give them its ids, such as {stored['patient_id'].iloc[0]!r}."
            )
            self.options.stop_unless_accepted("new-patients", fault, "they are all new")


def _per_site(store: Store, names: pd.DataFrame) -> tuple[Store, pd.DataFrame]:
    """Returns a store and its names with the ids that `--patient-ids per-site` would have given them."""

    def sited(table: pd.DataFrame) -> pd.DataFrame:
        roles = ("patient_id", "group_id")
        return table.assign(
            **{role: (table["site"] + "/" + table[role]).fillna(table[role]) for role in roles}
        )

    if store.scans["site"].isna().any():
        raise InputError(
            f"Some scans of {store.path} have no site, so their ids cannot be matched to ids per site. "
            f"First prepare them with their sites and --splits-from {store.path}, and carry from that."
        )
    names = names.merge(store.scans[["patient_id", "site"]].drop_duplicates())
    return replace(store, scans=sited(store.scans)), sited(names).drop(columns="site")
