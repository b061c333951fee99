"""Numbers, names and lists as sentences and tables give them."""

import math
from collections.abc import Iterable, Sequence


def with_interval(value: float, low: float, high: float, sign: str = "", decimals: int = 0) -> str:
    """Returns "0.812 (0.700 to 0.904)". By default, numbers beyond ±1 have two decimals and others three."""
    if math.isnan(value):
        return "undefined"
    form = f"{sign}.{decimals or (3 if max(abs(value), abs(low), abs(high)) <= 1 else 2)}f"
    return f"{value:{form}}" + f" ({low:{form}} to {high:{form}})" * (not math.isnan(low + high))


def number(value: float, sign: str = "", decimals: int = 0) -> str:
    return with_interval(value, math.nan, math.nan, sign, decimals)


def risk_text(risk: float) -> str:
    """Keeps enough digits that a threshold near 0 or 1 is not printed as 0 or 1."""
    nearest = max(min(risk, 1 - risk), 1e-9)
    return f"{risk:.{max(3, 1 - math.floor(math.log10(nearest)))}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def with_article(title: str) -> str:
    """Chooses "a" or "an" for a noun such as a metric's title. Capitals are read as letters."""
    return f"{'an' if title[0] in 'aeiouAEFHILMNORSX' else 'a'} {title}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def quoted(name: str) -> str:
    return f"“{name}”"


def paragraph(sentences: Iterable[str]) -> str:
    """Joins the sentences that are not empty."""
    return " ".join(filter(None, sentences))
