"""These are in `octjax.common.wording`."""

from octjax.common.wording import counted, number, risk_text, with_interval

__all__ = ["counted", "number", "risk_text", "with_interval"]
