"""Earlier names, until their callers are ported."""

from typing import Any

from octjax.targets.segmentation import Segmentation
from octjax.training.tasks.segmentation import SegmentationTask

OutlineTask = SegmentationTask


def fit_outlines(target: Segmentation, surveyed: Any) -> Segmentation:
    return target.fitted(surveyed)
