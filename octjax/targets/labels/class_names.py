"""What the names of classes say: which one is the absence of disease, and which findings a cell lists."""

import re
from collections.abc import Sequence

_NORMAL = re.compile(r"normal|healthy|controls?|ctrl|benign|wnl|unaffected")
_NO = re.compile(r"0|n|no|none|nil|false|neg(?:ative)?|absent|inactive|(?:no|non|not|without)[ _-].+")
_YES = re.compile(r"1|y|yes|true|pos(?:itive)?|present")
_SEPARATOR = re.compile(r"[|;,+&/]| and ")


def is_normal(classes: Sequence[str], column: str) -> bool:
    """Whether any of these classes says that nothing was found, as `healthy` and `no fluid` do.

    In a column that is itself called `healthy`, it is the class `yes` that says so.
    """
    of_health = any(map(_NORMAL.fullmatch, column.split("_")))
    names = [name.lower() for name in classes]
    return any(_NORMAL.fullmatch(name) or (_YES if of_health else _NO).fullmatch(name) for name in names)


def is_yes(name: str) -> bool:
    return bool(_YES.fullmatch(name.lower()))


def findings(value: str) -> frozenset[str]:
    """Returns the findings in a cell such as `IRF|SRF`, whatever their order and case."""
    parts = [part.strip() for part in _SEPARATOR.split(value.lower())]
    return frozenset(parts if all(parts) else [value.lower()])


def having(named: Sequence[str], values: Sequence[str]) -> list[str]:
    """Returns the values that list any of the `named` classes."""
    return [value for value in values if any(findings(name) <= findings(value) for name in named)]
