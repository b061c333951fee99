"""What privacy costs: `private_head` at each ε, against the same head without noise and at each site alone.

octjax federate --config privacy_study --data STORE --workdir RUN --label COLUMN --config.start_from=ENCODER

Add --config.privacy.public_data=STORE with public scans, and --config.study.epsilons=0.5,2 for other ε.
"""

from ml_collections import ConfigDict

from octjax.configs import private_head, rop_study


def get_config(size: str = "paper") -> ConfigDict:
    config, study = private_head.get_config(size), rop_study.get_config(size)
    del config.steps, config.epochs, config.patience, config.validate_every, config.log_every
    config.update({key: study[key] for key in ("kind", "study", "allow_overlap", "shared_ids")})
    config.study.update(
        clinical_label="", grades=(), epsilons=(1.0, 3.0, 8.0), seeds=2 if size == "smoke" else 5
    )
    config.privacy.epsilon = None
    return config
