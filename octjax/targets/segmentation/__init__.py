"""What a grader draws on a scan: layer surfaces, or masks of classes. A file for each."""

from octjax.targets.segmentation.base import Segmentation
from octjax.targets.segmentation.masks import Masks, Vessels
from octjax.targets.segmentation.surfaces import Surfaces

KINDS: dict[str, type[Segmentation]] = {"layer_surfaces": Surfaces, "segmentation": Masks, "vessels": Vessels}
