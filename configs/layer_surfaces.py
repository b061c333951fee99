"""Retinal layer surfaces, learnt from the tracings in a store's `layers_path`.

octjax train --config layer_surfaces:small --data STORE --workdir RUN

The network gives each surface a distribution over the rows of each column, as He et al. do. The settings
are ours.
"""

from ml_collections import ConfigDict

from octjax.configs._segmentation import segmentation


def get_config(size: str = "paper") -> ConfigDict:
    config = segmentation(size, "layer_surfaces")
    config.surfaces = ()  # their names, from the top down
    config.objective = {"distance_weight": 0.2}  # of the error in rows, beside the cross-entropy
    config.sampler = {}
    return config
