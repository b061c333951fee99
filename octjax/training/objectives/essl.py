"""ESSL as Emre et al. adapt it: the gap is told from two visits, and VIC on two more views of the first."""

from octjax.training.objectives.augself import AugSelf


class ESSL(AugSelf):
    view_rows = (0, 1, 0, 0)
