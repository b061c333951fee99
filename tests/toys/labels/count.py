"""A toy kind of label. In `octjax/targets/labels/`, this one file would be all that it needs."""

import jax.numpy as jnp
import numpy as np

from octjax.metrics import Metric, mean_absolute_error
from octjax.storage.task import label_column
from octjax.targets.base import Target


class Count(Target):
    kind = "count"
    metrics = (Metric("count_error", "error of the count", greater_is_better=False),)

    def read(self, store):
        column = label_column(store, self.task.label)
        return column.to_numpy(np.float32, na_value=np.nan)[:, None], {"no label": int(column.isna().sum())}

    @staticmethod
    def loss(outputs, targets, positive_weight):
        return jnp.exp(outputs) - targets * outputs

    def main_score(self, targets, outputs, weights, patients):
        return mean_absolute_error(targets, np.exp(outputs), weights)

    def columns(self, outputs, fit):
        return {"count": np.exp(outputs[:, 0])}
