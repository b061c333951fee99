"""These are in `explanations.py`."""

from octjax.reporting.explanations import INDEX, holds_only_explanations, write_explanations

__all__ = ["INDEX", "holds_only_explanations", "write_explanations"]
