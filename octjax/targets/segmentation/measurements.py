"""Earlier names, until their callers are ported."""

from octjax.targets.segmentation.base import measure_name

__all__ = ["measure_name"]
