"""SimCLR-ME (Holland et al.): visits of one eye within a year are positive, and other patients negative.

octjax pretrain --config simclr_me --data STORE --workdir RUN

On a store without eye or time, add --config.pairs.rule=same_patient.
"""

from ml_collections import ConfigDict

from octjax.configs import simclr


def get_config(size: str = "paper") -> ConfigDict:
    config = simclr.get_config(size)
    config.pairs.rule = "same_eye"
    config.objective.q = 20.0
    return config
