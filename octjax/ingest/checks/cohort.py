"""Finds things in a table of scans that are not errors, but may make a result misleading."""

import re
from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from octjax.common.spreadsheets import as_text
from octjax.errors import some
from octjax.ingest.options import Options
from octjax.storage.roles import TIME_ROLES, label_choices, label_columns, protocols
from octjax.storage.splits import SPLITS, is_measurement

MANY_SCANS_A_VISIT = MANY_VISITS = 5
CONFOUNDED_FROM_V = 0.3
VISIT = ["patient_id", "eye", "day"]
SEVERAL_PEOPLE = (
    "If one id stands for several people, they are split and paired as one. Read the ids from the paths, "
    "like --pattern '{patient_id}/*', or give them in a manifest."
)

_STAND_IN = re.compile(
    r"(?i)[\W_]*(?:anon(?:ym[a-z]*)?|unknown|de[\W_]?id(?:entified)?|removed|redacted|none|null|no[\W_]?id"
    r"|dummy|default|patient|test|x{3,}|0{3,}|)(?:[\W_]*(?:patient|id))*[\W_]*"
)

MAX_CLASSES = 20
FEW_PATIENTS = 3
"""With fewer patients of a class than this, a split can give no usable score for it."""
FEW_LABELLED = range(30, 301)
"""With fewer patients, a test split has no room for every class."""

_CONVERSION = re.compile(r"conver(?:sion|t)")
_FOLLOW_UP = re.compile(
    r"follow_?up_(?:end|date)|end_(?:of_)?follow_?up|last_(?:follow_?up|visit|seen)|censor"
)
_NOT_CLASSES = re.compile(
    r"(?:^|_)(?:id|number|index|visit|session|date|time|days?|weeks?|months?|years?|original)(?:_|$)"
)


def cohort_warnings(scans: pd.DataFrame, time: str | None) -> list[str]:
    """Returns the warnings of all checks. `time` is the role that the time came from, such as "week"."""
    of_roles = (_splits, _stand_ins, _duplicates, _one_side, _slices, _protocols)
    checks = (*of_roles, _spellings, _confounded, _late_conversions)
    return [*_unpairable(scans, time), *(message for check in checks for message in check(scans))]


def refuse_doubtful_roles(scans: pd.DataFrame, options: Options) -> None:
    """Stops where several people, or fellow eyes, seem to be taken for one."""
    for message in _stand_ins(scans.drop_duplicates(["patient_id", "path"])):
        options.stop_unless_accepted("patient-ids", message, "it is one person's")
    sizes = scans.assign(protocol=protocols(scans)).dropna(subset=VISIT)
    sizes = sizes.groupby([*VISIT, "slice", "protocol"], dropna=False).size()
    for message in _one_side(scans) if len(sizes) >= MANY_VISITS and sizes.eq(2).mean() > 0.5 else ():
        fault = f"{message} Most visits have two scans of it. Mend the eyes in a manifest."
        options.stop_unless_accepted("eyes", fault, "they are right")


def is_stand_in(patient_id: str) -> bool:
    """Whether an id, less any site, is a word that anonymisers give to everyone, such as "Anonymous"."""
    return _STAND_IN.fullmatch(patient_id.rpartition("/")[2]) is not None


def duplicate_sets(scans: pd.DataFrame) -> list[list[str]]:
    """Returns the paths of each set of scans with identical pixels."""
    if "pixel_hash" not in scans:
        return []
    copies = scans[scans.duplicated("pixel_hash", keep=False) & scans["pixel_hash"].notna()]
    return sorted(sorted(paths) for _, paths in copies.groupby("pixel_hash")["path"])


def shared_splits(scans: pd.DataFrame) -> str | None:
    shared = scans[scans.groupby("group_id")["split"].transform("nunique") > 1]
    if shared.empty:
        return None
    found = shared.groupby("group_id")["split"].unique().items()
    examples = [f"{group!r} ({' and '.join(sorted(splits, key=SPLITS.index))})" for group, splits in found]
    return (
        "The given splits share patients, or groups joined by group_id or identical pixels: "
        f"{some(examples)}. Test results would be too good. Split anew by patient with --split 70/15/15."
    )


def scarce_labels(scans: pd.DataFrame) -> list[str]:
    """Returns the columns of classes that so few patients have that a split by chance may miss a class."""
    patients = scans["patient_id"]
    return [
        name
        for name in label_columns(scans)
        if _has_classes(scans[name], patients) and patients[scans[name].notna()].nunique() in FEW_LABELLED
    ]


def _splits(scans: pd.DataFrame) -> Iterator[str]:
    """Warns of splits that share patients, and then once of all empty splits and scarce classes."""
    if message := shared_splits(scans):
        yield message
    filled = [name for name in SPLITS if scans["split"].eq(name).any()]
    scarce, sentences = [], []
    for name in label_columns(scans) if len(filled) > 1 else ():
        if _has_classes(scans[name], scans["patient_id"]):
            patients = scans.groupby([name, "split"])["patient_id"].nunique().unstack(fill_value=0)
            for value, counts in patients.reindex(columns=filled, fill_value=0).iterrows():
                if len(few := counts[counts < FEW_PATIENTS]):
                    places = " and ".join(f"{count or 'none'} in {split}" for split, count in few.items())
                    scarce.append((few.min(), name, f'{as_text(value)!r} of "{name}" has {places}'))
    if empty := [name for name in SPLITS if name not in filled]:
        sentences.append(f"No scan is in {' or '.join(empty)}. An evaluation needs train, val and test.")
    if scarce := sorted(scarce, key=lambda found: found[0]):
        sentences.append(
            f"A split has no or very few patients of a class: {some([text for *_, text in scarce], '; ')}. "
            f"Scores for such a class will be missing or unsteady. Split with --stratify {scarce[0][1]}, "
            "merge classes, or add patients."
        )
    if sentences:
        yield " ".join(sentences)


def _stand_ins(scans: pd.DataFrame) -> Iterator[str]:
    counts = scans["patient_id"].value_counts()
    # Where patients are numbered 000, 001 and so on, the first is a real one.
    numbered = bool(counts.index.str.fullmatch(r"(?:.*/)?0+1").any())
    # Among ids with digits, NA is R's word for none, and nobody's initials.
    ids = counts.index
    words_for_none = ids[ids.str.fullmatch("(?i)(?:.*/)?(?:na|nan)") & ids.str.contains(r"\d").any()]
    named = [
        f"{name!r} ({count:,} scans)"
        for name, count in counts[counts > 1].items()
        if (is_stand_in(str(name)) or name in words_for_none) and not (numbered and str(name).endswith("0"))
    ]
    if named:
        yield f"The patient id {some(named)} looks like a placeholder. {SEVERAL_PEOPLE}"


def _duplicates(scans: pd.DataFrame) -> Iterator[str]:
    if sets := duplicate_sets(scans):
        across = (scans.groupby("pixel_hash")["patient_id"].nunique() > 1).sum()
        yield (
            f"Identical pixels occur more than once, such as {' and '.join(map(repr, sets[0][:2]))}. Sets of "
            f"duplicates: {len(sets):,}, of which {across:,} span patients, who are then one group. "
            "`octjax inspect --json` lists them."
        )


def _unpairable(scans: pd.DataFrame, time: str | None) -> Iterator[str]:
    for role, words in {"eye": "an eye", "day": f"a {time if time in TIME_ROLES else 'time'}"}.items():
        if 0 < (missing := scans[role].isna().sum()) < len(scans):
            yield f"{missing:,} of {len(scans):,} rows are without {words}, and cannot pair across visits."


def _one_side(scans: pd.DataFrame) -> Iterator[str]:
    eyes = scans.dropna(subset="eye")
    if eyes["eye"].nunique() == 1 and eyes["patient_id"].nunique() > 1:
        side = "left" if eyes["eye"].iloc[0] == "L" else "right"
        yield f"Every eye is a {side} eye. If that is an export's default, fellow eyes will be paired as one."


def _slices(scans: pd.DataFrame) -> Iterator[str]:
    scans = scans[[*VISIT, "slice"]].assign(protocol=protocols(scans).fillna(""))
    volume = [*VISIT, "protocol"]
    crowded = scans[scans["slice"].isna()].groupby(volume).size().loc[lambda size: size >= MANY_SCANS_A_VISIT]
    if len(crowded):
        yield (
            f"Up to {crowded.max():,} scans of one eye on one day have no slice, in {len(crowded):,} "
            "of the visits. If they are volumes, add `slice`, or position will be learnt as progression."
        )
    sizes = scans.groupby(volume)["slice"].nunique().loc[lambda size: size > 1]
    if uneven := (sizes.groupby(["patient_id", "eye", "protocol"]).nunique() > 1).sum():
        yield (
            f"Volumes of one eye differ in their number of slices, in {uneven:,} of the eyes. Equal "
            "slice numbers pair, but may not be one place."
        )


def _protocols(scans: pd.DataFrame) -> Iterator[str]:
    """Warns where one kind of scan may go by several names, or by none, and so loses its pairs."""
    protocol = protocols(scans)
    if protocol.isna().all():
        return
    visits = scans[VISIT].assign(protocol=protocol.fillna("")).dropna().drop_duplicates()
    eye = ["patient_id", "eye"]
    followed = visits.groupby(eye)["day"].nunique() > 1
    repeated = visits.groupby([*eye, "protocol"]).size().groupby(eye).max() > 1
    partly_known = visits["protocol"].eq("").groupby([visits[role] for role in eye]).nunique() > 1
    apart = followed & (partly_known | ~repeated)
    if apart.any():
        names = visits.join(apart.rename("apart"), on=eye).query("apart")["protocol"].unique()
        yield (
            f"In {apart.sum():,} of {followed.sum():,} eyes with several visits, the protocol changes or is "
            f"known only at times ({some([repr(name) if name else 'unknown' for name in names])}), and such "
            "scans never pair. If they are one kind of scan, give them one `protocol` in a manifest."
        )


def _spellings(scans: pd.DataFrame) -> Iterator[str]:
    for name in ("site", *label_choices(scans)):
        if scans[name].dtype == "str":
            values = scans[name].dropna().drop_duplicates()
            twins = values[values.str.lower().duplicated(keep=False)]
            if len(twins) and len(values) <= 2 * MAX_CLASSES:
                yield f'"{name}" has values that differ only in case: {some(sorted(map(repr, twins)))}.'


def _confounded(scans: pd.DataFrame) -> Iterator[str]:
    """Warns of labels tied to the site, by Cramér's V over patients, as their scans are not independent."""
    if scans["site"].nunique() < 2:
        return
    for name in label_columns(scans):
        table = scans[["patient_id", "site", name]].dropna()
        if is_measurement(table[name]):
            table = table.groupby(["patient_id", "site"], as_index=False).median()
            table[name] = pd.qcut(table[name], 4, labels=False, duplicates="drop")
        elif table[name].nunique() > MAX_CLASSES:
            continue
        counts = table.drop_duplicates().groupby(["site", name]).size().unstack(fill_value=0).to_numpy()
        if min(counts.shape) < 2:
            continue
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
        chi_squared = ((counts - expected) ** 2 / expected).sum()
        strength = np.sqrt(chi_squared / counts.sum() / (min(counts.shape) - 1))
        degrees_of_freedom = np.prod(np.subtract(counts.shape, 1))
        if strength >= CONFOUNDED_FROM_V and chdtrc(degrees_of_freedom, chi_squared) < 0.05:
            yield (
                f'The label "{name}" is confounded with site (Cramér\'s V {strength:.2f}): a model can '
                "score by recognising the site. Compare results within sites."
            )


def _has_classes(label: pd.Series, patients: pd.Series) -> bool:
    """Whether a column looks like something to classify, and not like a measurement, a time or an id."""
    if _NOT_CLASSES.search(str(label.name)) or not 2 <= label.nunique() <= MAX_CLASSES:
        return False
    values = label.dropna().drop_duplicates()
    fractions = pd.api.types.is_float_dtype(values) and bool((values % 1).any())
    if is_measurement(values) or fractions or _as_times(values).dtype.kind == "M":
        return False
    return len(values) <= max(2, patients[label.notna()].nunique() / 2)


def _late_conversions(scans: pd.DataFrame) -> Iterator[str]:
    """Compares columns named like `conversion_date` and `follow_up_end`, which any row of an eye may fill."""
    labels = label_columns(scans)
    for conversion, end in product(filter(_CONVERSION.search, labels), filter(_FOLLOW_UP.search, labels)):
        times = pd.DataFrame({"converts": _as_times(scans[conversion]), "ends": _as_times(scans[end])})
        flags = [
            column.dropna().isin([0, 1]).all() for _, column in times.items() if column.dtype.kind == "f"
        ]
        if any(flags) or len(flags) == 1:
            continue
        eyes = times.groupby([scans["patient_id"], scans["eye"].fillna("unknown")]).max()
        if late := [f"eye {eye} of {id_!r}" for id_, eye in eyes.index[eyes["converts"] > eyes["ends"]]]:
            yield (
                f'In {len(late):,} of {eyes["converts"].count():,} eyes that convert, "{conversion}" lies '
                f'after the end of follow-up, "{end}": {some(late)}. They still count as converting. '
                "Check both times."
            )


def _as_times(label: pd.Series) -> pd.Series:
    """Returns dates or numbers, and NaN for a column that holds neither."""
    if pd.api.types.is_numeric_dtype(label):
        return label.astype(float)
    dates = pd.to_datetime(label, format="%Y-%m-%d", errors="coerce")
    return dates if dates.notna().any() else pd.to_numeric(label, errors="coerce").astype(float)
