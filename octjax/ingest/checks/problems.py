"""Collects the errors of single rows and files, so that one pass can list them all."""

import re
from collections import Counter, defaultdict

import pandas as pd

from octjax.errors import EXAMPLES, InputError, some, warn

LINES_SHOWN = 20
LONGEST_CELL = 200


class Problems:
    """Error messages by origin: "visits.csv, row 7" for a table's row, or the path for a folder's file."""

    def __init__(self) -> None:
        self._messages: dict[str, list[str]] = defaultdict(list)

    def add(self, origin: str, message: str, column: str | None = None) -> None:
        line = f'{origin}, column "{column}": {message}' if column else f"{origin}: {message}"
        if line not in self._messages[origin]:
            self._messages[origin].append(line)

    def add_cells(self, cells: pd.Series, message: str) -> None:
        """Records the same error for each cell. `cells` is indexed by origin and named for its header."""
        for origin, cell in cells.items():
            self.add(str(origin), f"{shortened(repr(cell))} {message}", str(cells.name))

    def spoil(self, origins: pd.Series | pd.Index) -> pd.Series:
        """Returns a mask that is true for the origins that have an error."""
        return origins.isin(list(self._messages))

    def lines(self, origins: pd.Series | pd.Index) -> list[str]:
        return [line for origin in origins.unique() for line in self._messages.get(origin, ())]

    def settle(self, origins: pd.Series | pd.Index, skip: bool) -> list[str]:
        """Raises with some errors of each kind; or, with `skip` and good rows, warns and returns all."""
        lines = self.lines(origins)
        bad, total = origins[self.spoil(origins)].nunique(), origins.nunique()
        verdict = f"{bad:,} of {total:,} rows or files cannot be used."
        if lines and (bad == total or not skip):
            remedy = "" if bad == total else " Mend them, or leave them out with --skip-bad."
            raise InputError("\n".join([*_sample(lines), verdict + remedy]), "bad-rows")
        if lines:
            warn(f"{verdict} Left out: {some(lines, between=' ')}", "skipped-rows")
        return lines


def shortened(text: str) -> str:
    return text if len(text) <= LONGEST_CELL else f"{text[: LONGEST_CELL // 2]}…{text[-LONGEST_CELL // 4 :]}"


def _sample(lines: list[str]) -> list[str]:
    """Returns the first few errors of each kind, so that a common one does not hide a rare one."""
    if len(lines) <= LINES_SHOWN:
        return lines
    seen: Counter[str] = Counter()
    turns = []
    for line in lines:
        kind = re.sub(r"'.*'|\d+", "", line.partition(": ")[2])
        turns.append(seen[kind])
        seen[kind] += 1
    first = sorted(range(len(lines)), key=turns.__getitem__)[:LINES_SHOWN]
    shown = [lines[index] for index in sorted(first) if turns[index] < EXAMPLES]
    rest = f"… and {len(lines) - len(shown):,} more. `octjax inspect --skip-bad --json` lists a source's."
    return [*shown, rest]
