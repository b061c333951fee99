"""Temporary."""

from octjax.training.devices import activation_dtype
from octjax.workflows import segment
from octjax.workflows.lessons import ObjectiveLesson


class Segmenting(ObjectiveLesson):
    @classmethod
    def plan(cls, config, store):
        return cls(config, store, segment.build_model(config, activation_dtype(config.precision)))

    def rows(self, split):
        return segment.masked_rows(self.store, split)

    def save(self, run, weights, step, steps, samplers, found):
        segment.save(self.model, weights, self.store, run, step, steps)
