"""Finds a table's header, which may lie under a title or span several rows, and names each column once."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest

from octjax.errors import InputError, some
from octjax.storage.roles import ROLES, column_name

logger = logging.getLogger(__name__)

HEADER_WITHIN_ROWS = 50
DEEPEST_HEADER = 3

_UNIT = re.compile(
    r"\(.*[^\W\d].*\)|\[.*[^\W\d].*\]|mm ?hg|[µμumcn]m[23²³]?|microns?|db|%|°|deg(?:rees)?"
    r"|dpt|diopt(?:re|er)s|logmar|snellen|(?:etdrs )?letters|years|yrs|months|weeks|days"
    r"|[-–—]|kg|mg|ml|ms|(?:mmol|[µμu]mol|m?g|kg)/\w+",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Header:
    names: list[str]
    rows: range
    """The rows that it takes up, counted from 0."""
    rank: tuple[bool, int, int]
    """Whether it names a path or a patient, how many roles it names, and how many columns."""


def find_header(rows: Iterable[Sequence[str]], known: Collection[str]) -> Header:
    """Returns the first header of the highest rank. `known` has the names of the roles' headers."""
    top = list(islice(rows, HEADER_WITHIN_ROWS)) or [[]]
    identifying = {"path", "patient_id"} | (set(known) - set(ROLES))

    def header_at(start: int) -> Header:
        levels = _levels(top[start : start + DEEPEST_HEADER], known)
        names = _joined(levels) if len(levels) > 1 else list(levels[0])
        found = set(map(column_name, names)) - {""}
        rank = bool(found & identifying), len(found & set(known)), len(found)
        return Header(names, range(start, start + len(levels)), rank)

    best = max(map(header_at, range(len(top))), key=lambda header: header.rank)
    above = top[best.rows.start - 1] if best.rows.start else []
    return Header(_told_apart(best.names, above, known), best.rows, best.rank)


def _levels(rows: Sequence[Sequence[str]], known: Collection[str]) -> list[Sequence[str]]:
    """Returns the first row, and the rows below it that divide its names into parts or give their units.

    Such a row is blank under the roles, so it cannot be a scan. It names the first part of a group under the
    group's own name, and the next under the blank that a merged cell leaves.
    """
    names = [column_name(cell) for cell in rows[0]]
    named = [number for number, name in enumerate(names) if name]
    keys = {number for number in named if names[number] in known} or set(named[:1])
    levels, covered = [rows[0]], set(named)
    for row in rows[1:]:
        filled = {number for number, cell in enumerate(row) if column_name(cell)}
        groups = {max((left for left in covered if left < part), default=-1) for part in filled - covered}
        written = [cell.strip() for cell in row if cell.strip()]
        units = written and all(map(_UNIT.fullmatch, written))
        if filled & keys or not (groups & filled or units):
            break
        levels.append(row)
        covered |= filled
    return levels


def _joined(levels: Sequence[Sequence[str]]) -> list[str]:
    """Puts each group's name before those of its parts, as in "RNFL Mean" and "RNFL S"."""
    names, groups = [], [""] * len(levels)
    for column in zip_longest(*levels, fillvalue=""):
        words = [cell.strip() for cell in column]
        first = next((level for level, word in enumerate(words) if word), 0)
        words[:first] = groups[:first]
        names.append(" ".join(dict.fromkeys(filter(None, words))))
        groups = [word if any(words[level + 1 :]) else "" for level, word in enumerate(words)]
    return names


def _told_apart(names: list[str], above: Sequence[str], known: Collection[str]) -> list[str]:
    """Gives repeated names, such as the OD under "VA" and that under "IOP", the names of their groups."""
    counts = Counter(map(column_name, names))
    grouped, group = [], ""
    for name, cell in zip(names, [*above, *[""] * len(names)], strict=False):
        group = cell.strip() or group
        repeated = column_name(name) not in ("", *known) and counts[column_name(name)] > 1
        grouped.append(f"{group} {name}".strip() if repeated else name)
    return grouped if len(set(map(column_name, grouped))) > len(counts) else names


def distinct_headers(table: str, headers: Sequence[str], known: Collection[str]) -> list[str]:
    """Numbers the headers that are blank or repeated. A role's header may not repeat."""
    headers = [header if column_name(header) else f"column {n}" for n, header in enumerate(headers, 1)]
    taken = set(map(column_name, headers))
    distinct: list[str] = []
    first: dict[str, str] = {}
    last_number: Counter[str] = Counter()
    for header in headers:
        name = column_name(header)
        if name not in first:
            first[name], last_number[name] = header, 1
            distinct.append(header)
            continue
        if name in known:
            raise InputError(
                f'{table} has two columns of one name, "{first[name]}" and "{header}". Rename one.'
            )
        last_number[name] += 1
        while f"{name}_{last_number[name]}" in taken:
            last_number[name] += 1
        distinct.append(f"{header} {last_number[name]}")
    if numbered := [column_name(new) for old, new in zip(headers, distinct, strict=True) if old != new]:
        logger.info(f"{table} repeats some headers, so the later ones are numbered: {some(numbered)}.")
    return distinct
