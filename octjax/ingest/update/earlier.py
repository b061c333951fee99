"""What an earlier store asks of a source's scans: its patients keep their split, and the withdrawn stay out.

It is the store that grows by `--add`, the one of `--splits-from`, or one that `--overwrite` replaces.

A store's `group_id` is only the first of a group's names. A later scan may come under any of them, so the
record keeps them all. The *names* here are a table of `patient_id` and `group_id`, a row for each link.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from octjax.common.text import single_spaced
from octjax.errors import InputError, some, warn
from octjax.ingest.options import Options
from octjax.ingest.update import blocklist
from octjax.storage import splits
from octjax.storage.feature_files import cache_keys
from octjax.storage.roles import label_choices, named_columns
from octjax.storage.store import RECORD_FILE, Store, open_store, read_record
from octjax.storage.store_record import StoreRecord

logger = logging.getLogger(__name__)

_TIES = ("patient_id", "group_id", "pixel_hash", "source_hash")


@dataclass(frozen=True)
class EarlierStore:
    path: Path
    record: StoreRecord
    """Its `cached_as` includes the store's present key."""
    scans: pd.DataFrame
    names: pd.DataFrame

    @classmethod
    def of(cls, store: Store) -> "EarlierStore":
        store = blocklist.with_slow_digests(store)
        groups, patients = store.recorded.groups, store.scans["patient_id"].unique()
        links = [(patient, name) for patient in patients for name in groups.get(patient, [patient])]
        names = pd.DataFrame(links, columns=["patient_id", "group_id"], dtype="str")
        return cls(store.path, replace(store.recorded, cached_as=cache_keys(store)), store.scans, names)

    @classmethod
    def replaced(cls, out: Path) -> "EarlierStore":
        """Reads the store at `out`, or only its record if the rest is damaged."""
        try:
            return replace(cls.of(open_store(out)), path=out)
        except InputError:
            try:
                record = read_record(out.expanduser())
            except InputError:
                raise InputError(
                    f"{out / RECORD_FILE} is damaged or of a later octjax, so who has withdrawn from that "
                    "store is unknown, and they could come back. Choose another --out, and withdraw them "
                    "there again.",
                    "damaged-blocklist",
                ) from None
        nobody = pd.DataFrame(columns=["path", "patient_id", "group_id"], dtype="str")
        return cls(out, replace(record, withdrawn=blocklist.slowed(record.withdrawn)), nobody, nobody)

    def numbered_as(self, options: Options) -> "EarlierStore":
        """Returns the store with the ids that `--patient-ids per-site` would have given, if that is new."""
        if options.patient_ids != "per-site" or self.record.options.patient_ids == "per-site":
            return self
        if self.scans["site"].isna().any():
            raise InputError(
                f"Some scans of {self.path} have no site, so their ids cannot be matched to ids per site. "
                f"First prepare them with their sites and --splits-from {self.path}, and carry from that.",
                "no-site",
            )
        names = self.names.merge(self.scans[["patient_id", "site"]].drop_duplicates())
        scans, names = (
            table.assign(**{role: table["site"] + "/" + table[role] for role in self.names})
            for table in (self.scans, names)
        )
        return EarlierStore(
            self.path, replace(self.record, shares=self.shares()), scans, names[[*self.names]]
        )

    def match_patients(self, listed: pd.DataFrame, options: Options) -> pd.DataFrame:
        """Spells the listed ids as the store does. It refuses ids that may be other people's."""
        listed = listed.assign(
            **{role: as_spelt_in(self.names[role], listed[role], options.similar_ids) for role in self.names}
        )
        if options.patient_ids is None:
            ours, theirs = (
                x[["patient_id", "site"]].dropna().drop_duplicates() for x in (self.scans, listed)
            )
            both = ours.merge(theirs, on="patient_id")
            if len(both := both[single_spaced(both["site_x"]) != single_spaced(both["site_y"])]):
                examples = some([f"{id_!r} ({old!r} and {new!r})" for id_, old, new in both.to_numpy()])
                raise InputError(
                    f"These ids have one site in {self.path} and another in the source: {examples}. Pass "
                    "--patient-ids global if an id is one person at every site. If each site numbers its "
                    f"own, prepare all the sources with --patient-ids per-site --splits-from {self.path}.",
                    "ids-per-site",
                )
        per_site = self.record.options.patient_ids == "per-site"
        if per_site and listed["site"].isna().any() and self.scans["site"].notna().all():
            raise InputError(
                f"Each site of {self.path} numbers its own patients, so every scan needs its site. Add a "
                "column `site`, or give the source as SITE=SOURCE.",
                "no-site",
            )
        return listed

    def report_known(self, decoded: pd.DataFrame, options: Options) -> None:
        """Says how many patients keep their split in a new store, and stops if none does."""
        ids = decoded["patient_id"]
        roles = [x for x in ("patient_id", "pixel_hash", "source_hash") if x in self.scans]
        shared = pd.concat([decoded[role].isin(self.scans[role]) for role in roles], axis="columns")
        if known := ids[shared.any(axis="columns")].nunique():
            logger.info(f"{known:,} of {ids.nunique():,} patients keep their split from {self.path}.")
        else:
            fault = (
                f"No patient of the source was recognised in {self.path}, so none keeps a split. If they "
                f"are the same people, give them its ids, such as {self.scans['patient_id'].iloc[0]!r}."
            )
            options.stop_unless_accepted("new-patients", fault, "they are all new")

    def shares(self, split: str | Sequence[float] | None = None) -> tuple[float, ...]:
        """Returns the shares that new patients are dealt by: those of `--split`, or else the store's.

        If its source gave the splits, those are the shares that it has.
        """
        options = self.record.options
        for given in (split, self.record.shares, options.split):
            if given not in (None, "given"):
                return splits.parse_shares(given)
        if (
            options.stratify
            or (splits.assign_splits(self.scans, seed=options.seed) == self.scans["split"]).all()
        ):
            return splits.DEFAULT_SHARES
        patients = self.scans.groupby("split")["patient_id"].nunique()
        return tuple(float(patients.get(name, 0)) for name in splits.SPLITS)

    def dealt_splits(self, scans: pd.DataFrame, options: Options) -> pd.Series:
        """Fills the blank splits of a table whose groups are joined."""
        known = ["site", "eye", *label_choices(scans)]
        inherited = [name for name in named_columns(self.record.options.stratify) if name in known]
        stratify = splits.stratified_by(options.stratify, known) or inherited
        return splits.deal_newcomers(scans, self.shares(options.split), stratify, options.seed)

    def tied_splits(self, new: pd.DataFrame, options: Options) -> pd.Series:
        """Returns the split that each new scan must have, if any, and refuses any that would join two.

        The `group_id` and `split` of `new` are as its source gave them.
        """
        stored, rows = (
            table.reindex(columns=["path", *_TIES, "split"]).astype("str") for table in (self.scans, new)
        )
        links = self.names.merge(stored[["patient_id", "split"]].drop_duplicates())
        known = pd.concat([stored, links], ignore_index=True)
        rows["group_id"] = rows["group_id"].fillna(rows["patient_id"])
        both = pd.concat([known, rows], ignore_index=True)
        tied = pd.Series(splits.components([both[name] for name in _TIES]))
        of_known, of_new = tied[: len(known)], tied[len(known) :].set_axis(new.index)

        count = of_new.map(both["split"].groupby(tied).nunique())
        joining = count > 1
        if options.split == "given":  # Groups may span splits, if the source says so and they did before.
            before = known.groupby("group_id")["split"].transform("nunique").groupby(of_known).max()
            joining &= rows["split"].isna() | (count > of_new.map(before))
        if not joining.any():
            return rows["split"].fillna(of_new.map(both["split"].groupby(tied).first())).astype("str")
        if self.record.options.split in (None, "given") or rows["split"].isna().all():
            raise self._refusal(rows[joining], known)
        found = self.tied_splits(new.drop(columns="split"), options)
        warn(
            f"The source's own splits are ignored, as they contradict those that {self.path} was dealt.",
            "ignored-splits",
        )
        return found

    def _refusal(self, rows: pd.DataFrame, known: pd.DataFrame) -> InputError:
        ties = {
            name: known[known[name].isin(rows[name].dropna())].drop_duplicates([name, "split"]).groupby(name)
            for name in _TIES
        }
        joining, others = list[str](), list[str]()
        for row in rows.to_dict("records"):
            # One reason is enough for each split, and a later one is plainer than an earlier.
            reasons = {row["split"]: "the source puts it"} if pd.notna(row["split"]) else {}
            words = {"patient_id": "its patient is", "group_id": f"its group {row['group_id']!r} is"}
            for name in (name for name in reversed(_TIES) if row[name] in ties[name].groups):
                for path, split in known.loc[ties[name].groups[row[name]], ["path", "split"]].to_numpy():
                    reasons[split] = words.get(name, f"the same pixels, {path!r}, are")
            if said := ", and ".join(f"{reason} in {split}" for split, reason in reasons.items()):
                line = f"{row['path']!r} (patient {row['patient_id']!r}): {said}."
                (joining if len(reasons) > 1 else others).append(line)
        # A scan that joins two splits by itself is the one to mend, and not its patient's other scans.
        named = some(joining or others, between="\n")
        return InputError(
            f"These scans would join two splits of {self.path}, through a patient, a group or identical "
            f"pixels, and nobody may change split:\n{named}\nRemove or mend these rows, or withdraw a "
            "patient from one side."
            + " With --split 70/15/15, the source's own splits are ignored."
            * bool(rows["split"].notna().any()),
            "joined-splits",
        )


def as_spelt_in(known: pd.Series, ids: pd.Series, similar_ids: str | None) -> pd.Series:
    """Refuses, joins or keeps apart the ids that are not `known` ones, but look like them."""
    if similar_ids == "different":
        return ids
    known = known.drop_duplicates()
    others = ids.dropna().drop_duplicates().loc[lambda found: ~found.isin(known)]
    twins = (
        blocklist.plain_ids(others).map(dict(zip(blocklist.plain_ids(known), known, strict=True))).dropna()
    )
    spelling = dict(zip(others[twins.index], twins, strict=True))
    if spelling and similar_ids is None:
        examples = some([f"{new!r} and {old!r}" for new, old in spelling.items()], "; ")
        raise InputError(
            f"The source and the store spell a {ids.name} differently: {examples}. {blocklist.SIMILAR_IDS}",
            "similar-ids",
        )
    return ids.replace(spelling)


def given_names(scans: pd.DataFrame) -> pd.DataFrame:
    """Returns the names of listed scans, before their groups are joined."""
    ids = scans["patient_id"]
    return pd.DataFrame({"patient_id": ids, "group_id": scans["group_id"].fillna(ids)}).drop_duplicates()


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
    return splits.join_groups(pd.concat([rows, names], ignore_index=True))[: len(scans)].set_axis(scans.index)
