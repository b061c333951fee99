"""What a grader draws on a scan: layer surfaces, or masks of classes. A file for each."""

from octjax.targets.segmentation.base import Outlines
from octjax.targets.segmentation.masks import Masks
from octjax.targets.segmentation.surfaces import Surfaces

KINDS: dict[str, type[Outlines]] = {kind.method: kind for kind in (Surfaces, Masks)}
