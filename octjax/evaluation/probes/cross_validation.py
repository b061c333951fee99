from octjax.evaluation.probes.protocol import VALIDATION_FOLDS  # noqa: F401
