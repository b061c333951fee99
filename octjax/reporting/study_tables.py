"""This is in `text.py`."""

from octjax.reporting.text import text_table

__all__ = ["text_table"]
