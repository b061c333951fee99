"""Decides which of a table's columns has each role, and which are labels.

A label that probably holds a role is pointed out, and never assumed to be that role.
"""

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import pandas as pd

from octjax.common.text import half_width
from octjax.errors import InputError
from octjax.ingest.tables.cells import Table
from octjax.ingest.tables.dates import could_be_dates, day_numbers
from octjax.storage.roles import DAYS_PER_UNIT, NOT_LABELS, ROLES, column_name

TIMES = ("date", *DAYS_PER_UNIT)
_LAST_IN_CALENDAR = {"day": 366, "week": 53, "month": 12}
_YEAR_WORDS = {"year", "yr", "yyyy", "yy"}

EYES = {
    **dict.fromkeys(("l", "os", "left", "le", "lt", "left eye"), "L"),
    **dict.fromkeys(("r", "od", "right", "re", "rt", "right eye"), "R"),
}
BOTH_EYES = ("ou", "both", "b", "bilateral", "both eyes")
BIRTH = re.compile(r"birth|born|(?:^|_)dob(?:_|$)")
# These dates belong to a patient or an eye, and not to the visit at which a row was recorded.
_EVENT = re.compile(rf"{BIRTH.pattern}|death|conver(?:sion|t)|censor|follow_?up_end|(?:last|end_of)_follow")
# So do these, unless an eye has several: a row for each visit may have an `event_date` too.
_OUTCOME = re.compile(
    r"progress|onset|relapse|recurr|fail|surviv|died|outcome|endpoint|duration"
    r"|(?:^|_)(?:event|exit|last|final|end|to|until)(?:_|$|date)"
    r"|(?:follow_?up|(?:^|_)fu)_?(?:day|week|month|year|time|len)|(?:day|week|month|year)s_(?:of_)?f(?:ollow|u)"
)
_STATUS = re.compile(r"^status$|event|censor|conver[st]|progress|death|died|outcome")
_START = re.compile(r"baseline|start|index|enrol|randomi|first|follow_?up")
_NO_DATE_WORDS = {
    *("days", "hours", "minutes", "seconds", "age", "id", "no", "number", "code", "count", "cost"),
    *("area", "volume", "density", "length", "size", "pixels", "px", "score"),
}

_BEFORE = r"(?:(?:interval|visit|study|follow_?up|fu|elapsed|time|time_in)_)?"
_AFTER = r"(?:_(?:no|number|elapsed|(?:since|from|after)_(?:baseline|bl|first\w*|enrol\w*|randomi\w*)))?"
_NAMES = {
    "eye": r"(?:eye_|image_)?laterality|side|eyes|eye_side|od_os",
    "date": r"(?:visit|scan|exam|study|acquisition)_?date|date_of_(?:visit|scan|exam)|dates|date_?time",
    **{unit: f"{_BEFORE}{unit}s?{_AFTER}" for unit in ("day", "week", "month")},
    "year": f"(?!(?:visit_|study_)?year$){_BEFORE}years?{_AFTER}",
}
_MEANINGS = {"eye": "the eye", "date": "the date of the visit"}
_DATE_WORDS = {"date", "dates", "dt", "dte", "datetime", "time", "day"}
_SAMPLED = 200

_EYE_WORDS = {"eye", "eyes", "laterality", "side", "auge", "oeil", "œil", "ojo", "occhio", "olho", "oog"}
_WHICH_EYE = {
    *("study", "affected", "treated", "operated", "examined", "imaged", "scanned", "tested", "selected"),
    *("involved", "injected", "index", "which", "scan", "exam", "of", "code", "id", "no", "number"),
}
_OTHER_LIMBS = {"hand", "handed", "handedness", "arm", "leg", "foot", "ear"}
_SIDE = (
    "right|left|both|o[dsugi]|[rl][et]?|recht(?:s|es)|link(?:s|es)|beide|droite?|gauche|derech[oa]"
    "|izquierd[oa]|destro|sinistro|direito|esquerdo|[左右]眼?"
)
_SIDE_IN_WORDS = rf"(?:\W|\d|{'|'.join(sorted(_EYE_WORDS))})*(?:{_SIDE})(?:\W+(?:{_SIDE}|eyes?|auge))*\W*"

_CALENDAR_WORDS = {"date", "dt", "dte", "datetime", "timestamp", "datum", "fecha", "year", "yr", "month"}
_YEAR, _MONTH = r"(?:19|20)\d\d", "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_MONTH_OF_YEAR = (
    rf"{_YEAR}[-/](?:\d\d?|q\d)|\d\d?/{_YEAR}|{_MONTH}\W?(?:\d\d|{_YEAR})|(?:\d\d|{_YEAR})\W?{_MONTH}"
)


def check_headers(tables: Sequence[Table], columns: Mapping[str, str], flag: str) -> None:
    """Refuses a mapped header that none of the tables has. A typing error would otherwise go unseen."""
    for role, header in columns.items():
        if not any(table.header(header) for table in tables):
            has = next((f"{x.name} has {x.headers()}" for x in tables), "A folder or a scan has no headers")
            raise InputError(
                f'{mapping(flag, role, header)}: there is no column "{header}". {has}.', "unknown-column"
            )


def assign_roles(
    table: Table, columns: Mapping[str, str], flag: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the header of each role, and the header of each label. `flag` is the one that maps columns."""
    headers = {column_name(header): header for header in table.cells}
    chosen = {}
    for role, header in columns.items():
        if column_name(header) in headers:
            chosen[role] = headers[column_name(header)]
        elif role not in headers or role not in ROLES:  # One of several sources may use the role's own name.
            raise InputError(
                f'{table.name} has no column "{header}". It has {table.headers()}.', "unknown-column"
            )
    roles = {
        name: header for name, header in headers.items() if name in ROLES and header not in chosen.values()
    }
    roles |= chosen

    times = [role for role in TIMES if role in roles]
    filled = [role for role in times if table.is_filled(roles[role])]
    wanted = [role for role in times if role in chosen] or filled
    if "date" not in wanted:
        for role in reversed(wanted):
            if role not in chosen:
                _refuse_calendar(table, role, roles[role], flag)
        if len(wanted) > 1:
            raise InputError(
                f"{table.name} gives time as {' and '.join(wanted)}. Say which is the time since the "
                f"patient's baseline, like {mapping(flag, wanted[0], roles[wanted[0]])}.",
                "ambiguous-time",
            )
    roles = {role: header for role, header in roles.items() if role not in times or role in wanted[:1]}

    labels = {
        f"{name}_original" if name in NOT_LABELS else name: header
        for name, header in headers.items()
        if header not in roles.values() and (name not in times or name in filled)
    }
    return roles, labels


def _refuse_calendar(table: Table, role: str, header: str, flag: str) -> None:
    """Refuses a day, week or month that could be the calendar's, as a column of years stands beside it."""

    def numbers(name: str) -> pd.Series:
        return pd.to_numeric(table.cells[name], errors="coerce").dropna()

    def holds_years(other: str) -> bool:
        name = column_name(other)
        if name in _YEAR_WORDS:
            return len(numbers(other)) > 0
        named = bool(_YEAR_WORDS & set(name.split("_"))) and not BIRTH.search(name)
        return named and bool(numbers(other).between(1900, 2200).mean() > 0.5)

    # A few values may be a code for unknown, such as 0 or 99.
    if not numbers(header).between(1, _LAST_IN_CALENDAR[role]).mean() > 0.9:
        return
    for other in table.cells:
        if holds_years(other):
            raise InputError(
                f'{table.name}: "{header}" is ambiguous. Beside "{other}" it could be a {role} of the '
                f"calendar, or the {role}s since the patient's baseline. If it is the calendar's, join them "
                f"in a column named date, like 2021-04-01. Otherwise pass {mapping(flag, role, header)}.",
                "ambiguous-time",
            )


def role_by_name(header: str) -> str | None:
    return next((role for role, names in _NAMES.items() if re.fullmatch(names, column_name(header))), None)


def is_outcome(header: str) -> bool:
    """Whether a header names an event, such as a conversion, or the end of follow-up."""
    return any(pattern.search(name) for pattern in (_EVENT, _OUTCOME) for name in _names(header))


def times_no_visit(header: str, role: str, headers: Iterable[str]) -> bool:
    """Whether a time, of which each eye has one, is that of an outcome. `headers` are its table's labels.

    Beside a status, a bare duration is one too, and so is the baseline from which that counts.
    """
    has_status = any(_STATUS.search(column_name(other)) for other in headers)
    return is_outcome(header) or (has_status and (role != "date" or bool(_START.search(header.lower()))))


def holds_day_numbers(cells: pd.Series) -> bool:
    """Whether a column has dates as day numbers, such as Excel's 44289, by its header and its values."""
    name, distinct = _names(str(cells.name))[0], cells.dropna().drop_duplicates()
    # A header names its subject last, as final_visit does, unless it is like platelets_at_baseline.
    words = name.split("_at_")[0].split("_")
    named = _EVENT.search("_".join(words)) or any(each.search(words[-1]) for each in (_OUTCOME, _START))
    named = named or words[-1] in {*_CALENDAR_WORDS, "visit", "seen", "on", "at", "up", "fu"}
    if _NO_DATE_WORDS & set(words) or not (named or _DATE_WORDS & set(words) or name.endswith("date")):
        return False
    numbered = day_numbers(distinct).notna()
    return bool(numbered.any() and could_be_dates(distinct[~numbered]).all())


def _names(header: str) -> tuple[str, str]:
    """Returns a header's name with and without the words of its CamelCase parted."""
    return column_name(re.sub("(?<=[a-z])(?=[A-Z])", " ", header)), column_name(header)


def role_by_content(cells: pd.Series) -> str | None:
    """Returns the eye or the role of time that a column may hold, by its header and its values."""
    filled, names = cells.dropna(), _names(str(cells.name))
    if filled.empty or any(map(_EVENT.search, names)):
        return None
    if role := role_by_name(str(cells.name)):
        return role
    words = set(names[0].split("_"))
    if _holds_eyes(filled, words):
        return "eye"
    return _role_of_time(filled.iloc[:: len(filled) // _SAMPLED + 1], names[0], words)


def _holds_eyes(cells: pd.Series, header_words: set[str]) -> bool:
    if header_words & _OTHER_LIMBS:
        return False
    values = as_eye_words(cells)
    both = values.isin(BOTH_EYES)
    sides = values.str.fullmatch(_SIDE_IN_WORDS) & ~both
    # A lone R among other letters may as well mean "responder".
    share = (sides | both).mean()
    if sides.any() and (share == 1 or (share > 0.5 and (values[sides].str.len() > 1).any())):
        return True
    if not header_words & _EYE_WORDS or both.all():
        return False
    return bool(header_words <= _EYE_WORDS | _WHICH_EYE or sides.any() or cells.isin(["1", "2"]).all())


def _role_of_time(cells: pd.Series, name: str, header_words: set[str]) -> str | None:
    dates = could_be_dates(cells)
    if _DATE_WORDS & header_words or name.endswith("date"):
        dates |= day_numbers(cells).notna()

    def mostly(pattern: str) -> bool:
        return bool(cells.str.lower().str.fullmatch(pattern).mean() >= 0.5)

    if dates.mean() >= 0.5 or mostly(_MONTH_OF_YEAR) or ("date" in header_words and mostly(r".*\d\d.*")):
        return "date"
    # These are years, and counts of days or seconds, which only a header tells from other numbers.
    if mostly(rf"{_MONTH_OF_YEAR}|{_YEAR}(?:\.\d+)?|\d{{5,}}(?:\.\d+)?|\d\d?\.{_YEAR}") and (
        header_words & _CALENDAR_WORDS or name.endswith(("date", "dt", "time"))
    ):
        return "date"
    return "year" if re.fullmatch("(?:visit_|study_)?(?:year|yr)", name) else None


def as_eye_words(cells: pd.Series) -> pd.Series:
    return half_width(cells).str.lower().str.replace(".", "")


def meaning(role: str) -> str:
    return _MEANINGS.get(role, "the time since baseline")


def mapping(flag: str, role: str, header: str) -> str:
    """Returns the flag that gives a column its role, as it would be typed in a shell."""
    return f"{flag} {role}={shlex.quote(header)}"


def hints(headers: Iterable[str], roles: Collection[str] = ("eye", "time")) -> Iterator[str]:
    """Yields advice for each header that suggests one of the missing `roles`."""
    for header in headers:
        if (role := role_by_name(header)) and ("eye" if role == "eye" else "time") in roles:
            yield f'If "{header}" is {meaning(role)}, pass {mapping("--column", role, header)}.'
