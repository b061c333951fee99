"""Earlier names for what `octjax.training.learner` holds."""

from octjax.training.learner import Learner as Model
from octjax.training.learner import RawBatch

__all__ = ["Model", "RawBatch"]
