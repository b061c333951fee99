"""Forecasting conversion to late AMD within 6 and 12 months (Emre et al.), in four folds, with TC-syn.

octjax evaluate --config conversion --data STORE --workdir RUN --encoder NAME=ENCODER...

Name your columns with --config.outcome.label=COLUMN and so on. For the paper's own protocol and optimiser,
add --config.outcome.protocol=emre --config.probe=paper.
For one model of all horizons, add --label conversion_date@time.
"""

from ml_collections import ConfigDict

from octjax.configs._probes import probes, settings


def get_config(size: str = "paper") -> ConfigDict:
    config = probes(size)
    # at_risk=() is every scan before conversion.
    config.outcome.update(label="conversion_date", at_risk_label="stage", at_risk=("intermediate",))
    outcome = {name: config.outcome.get_ref(name) for name in config.outcome}
    config.tasks = {
        "within_6_months": {**outcome, "window_days": 365.25 / 2},
        "within_12_months": {**outcome, "window_days": 365.25},
    }
    config.subsets.update(sizes=(), seeds=1, folds=4)
    config.synthesis_days = 180.0  # six of the months that TC is trained with
    config.probes.standard.positive_weight = 5.0
    config.probes.paper = settings(
        learning_rate=1e-4,
        batch_size=128,
        epochs=50,
        cosine=False,
        positive_weight=5.0,
        validate_epochs=((0, 1),),
    )
    return config
