"""Keeps every patient's split when a store grows, or when `--splits-from` carries its splits to a new one.

A store's `group_id` is only the first of a group's names. A later scan may come under any of them, so the
record keeps them all. The *names* here are a table of `patient_id` and `group_id`, a row for each link.
"""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from octjax.data.roles import label_choices
from octjax.data.splits import (
    DEFAULT_SHARES,
    SPLITS,
    assign_splits,
    components,
    deal_newcomers,
    join_groups,
    parse_shares,
    stratified_by,
)
from octjax.data.store import Store
from octjax.errors import InputError, some, warn
from octjax.ingest.cohort import store_columns
from octjax.ingest.options import Options
from octjax.ingest.sources.opening import Sources
from octjax.ingest.sources.read import Listing
from octjax.ingest.update.blocklist import Withdrawn, with_slow_digests
from octjax.ingest.update.match import among_patients_of
from octjax.ingest.update.redact import without_paths
from octjax.ingest.update.settings import for_carrying, with_table_options

_TIES = ("patient_id", "group_id", "pixel_hash", "source_hash")
logger = logging.getLogger(__name__)


def shares_of(store: Store) -> tuple[float, ...]:
    """Returns the shares that a store was split in or, if its source gave the splits, those that it has."""
    options, scans = store.record["options"], store.scans
    if "shares" in store.record:
        return tuple(store.record["shares"])
    if options["split"] not in (None, "given"):
        return parse_shares(options["split"])
    if options["stratify"] or (assign_splits(scans, seed=options["seed"]) == scans["split"]).all():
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
    split_anew = store.record["options"]["split"] not in (None, "given")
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
    inherited = [name for name in stratified_by(store.record["options"]["stratify"]) if name in known]
    return deal_newcomers(scans, shares, stratified_by(options.stratify, known) or inherited, options.seed)


def given_names(scans: pd.DataFrame) -> pd.DataFrame:
    """Returns the names of listed scans, before their groups are joined."""
    ids = scans["patient_id"]
    return pd.DataFrame({"patient_id": ids, "group_id": scans["group_id"].fillna(ids)}).drop_duplicates()


def stored_names(store: Store) -> pd.DataFrame:
    recorded, patients = store.record["groups"], store.scans["patient_id"].unique()
    links = [(patient, name) for patient in patients for name in recorded.get(patient, [patient])]
    return pd.DataFrame(links, columns=["patient_id", "group_id"], dtype="str")


def names_record(names: pd.DataFrame) -> dict[str, Any]:
    grouped = names["patient_id"][names["patient_id"] != names["group_id"]]
    found: dict[str, list[str]] = {}
    for patient, name in sorted(set(map(tuple, names[names["patient_id"].isin(grouped)].to_numpy()))):
        found.setdefault(patient, []).append(name)
    return {"groups": found}


def groups_of(scans: pd.DataFrame, names: pd.DataFrame) -> pd.Series:
    """Returns each scan's group, from its pixels and the names of its patient."""
    first = names.drop_duplicates("patient_id").set_index("patient_id")["group_id"]
    rows = scans.filter(["patient_id", "pixel_hash"]).assign(group_id=scans["patient_id"].map(first))
    return join_groups(pd.concat([rows, names], ignore_index=True))[: len(scans)].set_axis(scans.index)


class Carrier:
    """The steps of `prepare` that differ when the splits come from `store`."""

    def __init__(self, store: Store, options: Options) -> None:
        store = with_slow_digests(store)
        self.options = for_carrying(store, options)
        self._shares = shares_for(store, options)
        self._withdrawn, self._names = Withdrawn.of(store.record), stored_names(store)
        if self.options.patient_ids == "per-site" and store.record["options"]["patient_ids"] != "per-site":
            store, self._names = _per_site(store, self._names)
        self._store = store

    def options_for(self, sources: Sources, scratch: Path) -> Options:
        """Returns the options, with what the store was told of dates and numbers if it fits the sources."""
        self.options = with_table_options(self._store, sources, self.options, scratch)
        return self.options

    def listing(self, listing: Listing) -> Listing:
        listing = among_patients_of(self._store, self._names, listing, self.options)
        self._check_some(listing.scans)
        return listing

    def kept(self, decoded: pd.DataFrame) -> pd.Series:
        """Returns a mask of the scans that are not a withdrawn patient's under another id."""
        kept = ~self._withdrawn.by_pixels(decoded, self._names["patient_id"])
        self._check_some(decoded[kept])
        return kept

    def finish_table(self, scans: pd.DataFrame) -> pd.DataFrame:
        scans = scans.reset_index(drop=True)
        scans = scans.assign(split=tied_splits(scans, self._store, self._names, self.options))
        if "pixel_hash" in scans:
            self._report(scans)
            scans = without_paths(scans, self._withdrawn, self._store.scans)
        scans["group_id"] = join_groups(scans)
        return store_columns(scans.assign(split=dealt_splits(scans, self._store, self._shares, self.options)))

    def record(self) -> dict[str, Any]:
        options = asdict(self.options) | {
            "split": self.options.split or self._store.record["options"]["split"]
        }
        return {"options": options, "shares": self._shares, **self._withdrawn.record()}

    def _check_some(self, scans: pd.DataFrame) -> None:
        if scans.empty:
            raise InputError(f"Every patient of the source has withdrawn from {self._store.path}.")

    def _report(self, scans: pd.DataFrame) -> None:
        stored = self._store.scans
        shared = [
            scans[name].isin(stored[name])
            for name in ("patient_id", "pixel_hash", "source_hash")
            if name in stored
        ]
        ids = scans["patient_id"]
        if known := ids[pd.concat(shared, axis="columns").any(axis="columns")].nunique():
            logger.info(f"{known:,} of {ids.nunique():,} patients keep their split from {self._store.path}.")
        else:
            fault = (
                f"No patient of the source was recognised in {self._store.path}, so none keeps a split. "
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
