from octjax.evaluation.probes.inputs import COVARIATES, combined_name  # noqa: F401

NAME = COVARIATES
