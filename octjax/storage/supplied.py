"""`describe` has moved."""

from octjax.storage.differences import describe

__all__ = ["describe"]
