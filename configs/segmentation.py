"""Lesions, or any other classes of pixels, learnt from the masks in a store's `mask_path`.

octjax train --config segmentation:small --data STORE --workdir RUN --config.classes=cyst,drusen
"""

from ml_collections import ConfigDict

from octjax.configs._outlines import outlines


def get_config(size: str = "paper") -> ConfigDict:
    config = outlines(size, "segmentation")
    config.classes = ()  # the names of the values 1, 2, ...; 0 is the background
    config.ignore_index = 255  # as `prepare --mask-ignore` stores it
    config.objective = {"dice_weight": 1.0}
    config.sampler = {"balanced": True}  # scans with a rare class are drawn as often as those with any other
    return config
