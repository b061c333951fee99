"""Numbers, names and lists as the report's sentences and tables give them."""

import math
from collections.abc import Sequence

from octjax.targets.kinds import find_metric


def metric_name(metric: str, unit: str) -> str:
    return find_metric(metric).title.format(unit=unit)


def with_interval(value: float, low: float, high: float, sign: str = "", within: bool = False) -> str:
    """With `within`, the text is to stand within brackets, and so has none of its own."""
    if math.isnan(value):
        return "undefined"
    form = f"{sign}.{3 if max(abs(value), abs(low), abs(high)) <= 1 else 2}f"
    interval = f"{low:{form}} to {high:{form}}"
    if math.isnan(low) or math.isnan(high):
        return f"{value:{form}}"
    return f"{value:{form}}, {interval}" if within else f"{value:{form}} ({interval})"


def number(value: float, sign: str = "") -> str:
    return with_interval(value, math.nan, math.nan, sign)


def risk_text(risk: float) -> str:
    """Keeps enough digits that a threshold near 0 or 1 is not printed as 0 or 1."""
    nearest = max(min(risk, 1 - risk), 1e-9)
    return f"{risk:.{max(3, 1 - math.floor(math.log10(nearest)))}f}"


def direction(metric: str, low: float, high: float) -> int:
    """Returns 1 if the interval of a difference shows a gain, -1 if it shows a loss, and otherwise 0."""
    sign = 1 if find_metric(metric).greater_is_better else -1
    return sign if low > 0 else -sign if high < 0 else 0


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def with_article(title: str) -> str:
    """Chooses "a" or "an" for a noun such as a metric's title. Capitals are read as letters."""
    return f"{'an' if title[0] in 'aeiouAEFHILMNORSX' else 'a'} {title}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def quoted(name: str) -> str:
    return f"“{name}”"
