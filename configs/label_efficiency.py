"""Holland et al.'s linear evaluation, on tasks of your own: seven sizes of training set and five seeds.

octjax evaluate --config label_efficiency --data STORE --workdir RUN --label COLUMN --encoder NAME=ENCODER...

For the paper's own optimiser, add --config.probe=paper.
"""

from ml_collections import ConfigDict

from octjax.configs._probes import probes, settings


def get_config(size: str = "paper") -> ConfigDict:
    config = probes(size)
    config.probes.paper = settings(
        learning_rate=5e-4,
        weight_decay=1e-2,
        batch_size=1024,
        epochs=3_000,
        warmup=50 / 3_000,
        validate_every=4,
        validate_epochs=((100, 2), (500, 3), (1_000, 5)),
        patience=600,
    )
    if size == "paper":
        config.views.count = 4
    if size == "smoke":
        config.probes.paper.epochs = 30
    return config
