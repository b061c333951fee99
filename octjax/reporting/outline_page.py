"""This is `text_answer` in `text.py`."""

from octjax.reporting.text import text_answer as outline_answer

__all__ = ["outline_answer"]
