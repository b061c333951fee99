"""Decides which ids mean the same patient, and which spellings the same site or class.

Where each image is to be its own patient, it also looks for ids in the names of files and folders.
"""

import re
import shlex
from collections import defaultdict
from pathlib import PurePosixPath

import pandas as pd

from octjax.common.text import id_keys
from octjax.errors import InputError, some, warn
from octjax.ingest.options import Options

MOST_SPELLINGS = 200
"""A label with more values than this holds notes or names, and no classes."""

FEW_NUMBERS = 10
"""Up to so many numbers of one or two digits may be classes or batches."""
LEAST_SHARE = 0.1
"""Of the files, at least this share must repeat an id. Fewer may be stray copies."""

_PATIENT = re.compile(r"(?i)(?<![a-z])(?:p|pt|pat|pid|patient|sub|subj|subject|participant|case|id)[\W_]*\d")
_NO_PATIENT = re.compile(r"(?i)class|grade|stage|level|label|batch|part(?!i)|fold|set|site|images")
_SEPARATOR = re.compile(r"([-_. ]+)")
_EYE = re.compile(r"(?i)(?<![a-z])(?:left|right|o[ds]|[lr])(?![a-z])")
_WITH_EYE = re.compile(r"(?i)(?<=\d)(?:o[ds]|[lr])$")
_LAST_EYE = re.compile(r"(?i)(?<=\d)([-_. ]?)(?:left|right|o[ds]|[lr])$")
_YEAR, _PART = r"(?:19|20)\d\d", r"[-_.]?[0-3]\d"
_NO_ID = re.compile(
    rf"(?<!\d)(?:(?:{_YEAR}{_PART}{_PART}|[0-3]\d{_PART}[-_.]?{_YEAR})(?:[-_ T]?\d\d[-_.]?\d\d[-_.]?\d\d)?"
    r"|\d+x\d+)(?!\d)"
)
"""Dates, with any time of day, and sizes such as 512x496."""


def _unify_similar(ids: pd.Series, origins: pd.Series, similar_ids: str | None) -> pd.Series:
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
            "leading zeros, spaces or case mean the same, or --similar-ids different.",
            "similar-ids",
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
        warn(
            f'"{label.name}" has values that differ only in case, and are one class: {some(changes)}.',
            "class-case",
        )
    return label.map(respelt).astype("str")


def unified_ids(table: pd.DataFrame, role: str, options: Options) -> pd.Series:
    """Returns one spelling of each id. Ids per site are like "north/007", and compared only within a site."""
    ids, origins = table[role], table["_origin"]
    if options.patient_ids != "per-site":
        return _unify_similar(ids, origins, options.similar_ids)
    by_site = ids.groupby(table["site"], dropna=False)
    ids = pd.concat(_unify_similar(x.rename(role), origins, options.similar_ids) for _, x in by_site)
    return (table["site"] + "/" + ids).fillna(ids).reindex(table.index)


def resolve_patients(scans: pd.DataFrame, options: Options) -> pd.DataFrame:
    """Makes `patient_id` and `group_id` mean one patient and one group throughout the table."""
    scans = scans.assign(site=_unify_similar(scans["site"], scans["_origin"], options.similar_ids))
    scans = scans.assign(**{role: unified_ids(scans, role, options) for role in ("patient_id", "group_id")})

    sited = scans.dropna(subset=["patient_id", "site"]).drop_duplicates(["patient_id", "site"])
    shared = sited[sited.duplicated("patient_id", keep=False)].sort_values("patient_id", kind="stable")
    if options.patient_ids is None and len(shared):
        one, other = shared.iloc[0], shared.iloc[1]
        raise InputError(
            f"The patient_id {one['patient_id']!r} occurs at the sites {one['site']!r} ({one['_origin']}) "
            f"and {other['site']!r} ({other['_origin']}). Pass --patient-ids global if an id is one person "
            "at every site, or --patient-ids per-site if each site numbers its own patients.",
            "ids-per-site",
        )
    return scans


def refuse_ids_in_names(scans: pd.DataFrame, options: Options) -> None:
    """Stops if these scans' paths repeat an id, as CNV-103044-1 and CNV-103044-2 do, or P001/1 and P001/2."""
    paths = [PurePosixPath(path) for path in scans["path"].dropna().unique()]
    if not (found := _id_in_folders(paths) or _id_in_names(paths)):
        return
    pattern, one, other = found
    # With a pattern, the class folders give no label unless it names them.
    by_class = "label" in scans and scans["label"].eq(scans["path"].str.split("/").str[-2]).all()
    if by_class and "/" not in pattern:
        pattern = f"{{label}}/{pattern}"
    options.stop_unless_accepted(
        "patient-ids",
        f"The files' names repeat an id, as in {str(one)!r} and {str(other)!r}. If each image counted as a "
        f"patient, people would be in both train and test. Pass --pattern {shlex.quote(pattern)}.",
        "that number is no patient's",
    )


def _are_ids(values: set[str]) -> bool:
    """Whether numbered names are too many or too long for classes, or call themselves patients."""
    return len(values) > FEW_NUMBERS or any(re.search(r"\d{3}", x) or _PATIENT.search(x) for x in values)


def _id_in_folders(paths: list[PurePosixPath]) -> tuple[str, PurePosixPath, PurePosixPath] | None:
    """Returns a pattern for the outermost folders that are numbered like patients, and two files of one."""
    for depth in range(max((len(path.parts) for path in paths), default=0), 1, -1):
        folders = defaultdict(list)
        for path in paths:
            if len(path.parts) >= depth:
                folders[path.parts[-depth]].append(path)
        # Patients' folders differ only in their numbers, unlike the classes 01_normal and 02_drusen.
        forms = defaultdict(set)
        for name in folders:
            if re.search(r"\d", _NO_ID.sub("", name)) and not re.fullmatch(_YEAR, name):
                forms[re.sub(r"\d+", "0", _EYE.sub("", name))].add(name)
        names = {name for alike in forms.values() if len(alike) > 1 for name in alike}
        names = {name for name in names if not _NO_PATIENT.search(name)}
        repeated = [folders[name] for name in sorted(names) if len(folders[name]) > 1]
        if repeated and sum(map(len, repeated)) >= LEAST_SHARE * len(paths) and _are_ids(names):
            one, other, *_ = repeated[0]
            side = _LAST_EYE.search(one.parts[-depth])
            return "{patient_id}" + (f"{side[1]}{{eye}}" if side else "") + "/*" * (depth - 1), one, other
    return None


def _id_in_names(paths: list[PurePosixPath]) -> tuple[str, PurePosixPath, PurePosixPath] | None:
    """Returns a pattern that reads the first field which repeats like an id, and two files that share it."""
    # By the field's place, then by the name up to it: the files that differ in a later number or an eye.
    fields: dict[int, dict[tuple[str, str], dict[tuple[str, ...], PurePosixPath]]] = defaultdict(dict)
    for path in paths:
        parts = _SEPARATOR.split(path.stem)
        masked = _SEPARATOR.split(_NO_ID.sub(lambda date: re.sub(r"\d", "#", date[0]), path.stem))
        for place in range(0, len(parts), 2):
            if re.search(r"\d", masked[place]):
                before, value = "".join(parts[:place]), _WITH_EYE.sub("", parts[place])
                rest = path.stem[len(before + value) :]
                later = (*re.findall(r"\d+", rest), *_EYE.findall(rest))
                fields[place].setdefault((before, value), {}).setdefault(later, path)

    for place in sorted(fields):
        repeated = {key: files for key, files in fields[place].items() if len(files) > 1}
        values = {value for _, value in repeated if not re.fullmatch(_YEAR, value)}
        if len(values) < 2 or sum(map(len, repeated.values())) < LEAST_SHARE * len(paths):
            continue
        one, other, *_ = next(iter(repeated.values())).values()
        named = any(re.search(f"{_PATIENT.pattern}+$", before + value) for before, value in repeated)
        if named or _are_ids(values) or _EYE.findall(one.stem) != _EYE.findall(other.stem):
            parts = _SEPARATOR.split(one.stem)
            pattern = [part if number % 2 else "*" for number, part in enumerate(parts)]
            pattern[place] = "{patient_id}" + "{eye}" * bool(_WITH_EYE.search(parts[place]))
            return "".join(pattern), one, other
    return None
