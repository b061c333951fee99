"""Earlier names, until their callers are ported."""

from octjax.inference.segmentation import SegmentationModel

Outliner = SegmentationModel
UNetOutliner = SegmentationModel
