"""Lesions, or any other classes of pixels, learnt from the masks in a store's `mask_path`.

octjax train --config segmentation:small --data STORE --workdir RUN --config.classes=cyst,drusen
"""

from ml_collections import ConfigDict

from octjax.configs._segmentation import segmentation


def get_config(size: str = "paper") -> ConfigDict:
    config = segmentation(size, "segmentation")
    config.classes = ()  # the names of the values 1, 2, ...; 0 is the background
    config.ignore_index = 255  # as `prepare --mask-ignore` stores it
    config.objective = {"dice_weight": 2.0}
    config.sampler = {"balanced": True}  # scans with a rare class are drawn more often
    # A lesion is known by its shape, which strong warps would blur.
    config.views.update(shift=0.05, tilt=0.15, bend=0.15, swell=0.15, gamma=0.25, noise=0.04)
    if size == "paper":
        config.views.size = (256, 256)
    if size == "small":
        config.update(steps=6_000, batch_size=8, validate_every=500, checkpoint_every=2_000, log_every=100)
        config.optimizer.learning_rate = 3e-3
        config.views.size = (96, 96)
    return config
