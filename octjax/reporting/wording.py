"""Metrics as the report's sentences and tables give them."""

from octjax.common.wording import counted, listed, number, quoted, risk_text, with_article, with_interval
from octjax.targets.kinds import find_metric

__all__ = ["counted", "listed", "number", "quoted", "risk_text", "with_article", "with_interval"]


def metric_name(metric: str, unit: str) -> str:
    return find_metric(metric).title.format(unit=unit)


def direction(metric: str, low: float, high: float) -> int:
    """Returns 1 if the interval of a difference shows a gain, -1 if it shows a loss, and otherwise 0."""
    sign = 1 if find_metric(metric).greater_is_better else -1
    return sign if low > 0 else -sign if high < 0 else 0
