"""An earlier name, until its caller is ported."""

from octjax.reporting.segmentation_pages import write_measurements

__all__ = ["write_measurements"]
