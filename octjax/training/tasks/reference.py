"""Earlier names for what `octjax.inference.reference` holds."""

from octjax.inference.reference import PERCENTILES, Features, FeatureStatistics, as_interval
from octjax.inference.reference import InternalResults as Inside

__all__ = ["PERCENTILES", "FeatureStatistics", "Features", "Inside", "as_interval"]
