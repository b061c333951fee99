"""Finds a patient id in files' names, where the user has asked for each image to be its own patient."""

import re
import shlex
from collections import defaultdict
from pathlib import PurePosixPath

import pandas as pd

from octjax.ingest.options import Options

FEW_NUMBERS = 10
"""Up to so many numbers of one or two digits may be classes or batches."""
LEAST_SHARE = 0.1
"""Of the files, at least this share must repeat an id. Fewer may be stray copies."""

_SEPARATOR = re.compile(r"([-_. ]+)")
_EYE = re.compile(r"(?i)(?<![a-z])(?:left|right|o[ds]|[lr])(?![a-z])")
_WITH_EYE = re.compile(r"(?i)(?<=\d)(?:o[ds]|[lr])$")
_YEAR, _PART = r"(?:19|20)\d\d", r"[-_.]?[0-3]\d"
_NO_ID = re.compile(
    rf"(?<!\d)(?:(?:{_YEAR}{_PART}{_PART}|[0-3]\d{_PART}[-_.]?{_YEAR})(?:[-_ T]?\d\d[-_.]?\d\d[-_.]?\d\d)?"
    r"|\d+x\d+)(?!\d)"
)
"""Dates, with any time of day, and sizes such as 512x496."""


def refuse_ids_in_names(scans: pd.DataFrame, options: Options) -> None:
    """Stops if these scans' names repeat an id, as CNV-103044-1 and CNV-103044-2 do, but not neo_01."""
    paths = [PurePosixPath(path) for path in scans["path"].dropna().unique()]
    if not (found := _repeated_id(paths)):
        return
    pattern, one, other = found
    # With a pattern, the class folders give no label unless it names them.
    if "label" in scans and scans["label"].eq(scans["path"].str.split("/").str[-2]).all():
        pattern = f"{{label}}/{pattern}"
    options.stop_unless_accepted(
        "patient-ids",
        f"The files' names repeat an id, as in {one.name!r} and {other.name!r}. If each image counted as a "
        f"patient, people would be in both train and test. Pass --pattern {shlex.quote(pattern)}.",
        "that number is no patient's",
    )


def _repeated_id(paths: list[PurePosixPath]) -> tuple[str, PurePosixPath, PurePosixPath] | None:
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
        long = any(re.search(r"\d{3}", value) for value in values)
        if long or len(values) > FEW_NUMBERS or _EYE.findall(one.stem) != _EYE.findall(other.stem):
            parts = _SEPARATOR.split(one.stem)
            pattern = [part if number % 2 else "*" for number, part in enumerate(parts)]
            pattern[place] = "{patient_id}" + "{eye}" * bool(_WITH_EYE.search(parts[place]))
            return "".join(pattern), one, other
    return None
