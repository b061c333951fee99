"""What a grader draws on a scan: layer surfaces, or masks of classes. A file for each."""

from octjax.outlines.base import Outlines
from octjax.outlines.masks import Masks
from octjax.outlines.surfaces import Surfaces

KINDS: dict[str, type[Outlines]] = {kind.method: kind for kind in (Surfaces, Masks)}
