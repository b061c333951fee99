"""`main` has moved to `octjax.__main__`."""

from octjax.__main__ import main

__all__ = ["main"]
