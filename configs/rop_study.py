"""Lu et al.'s study: federated against central against local training, on clinical and reference labels.

octjax federate --config rop_study --data STORE --workdir RUN

For other columns, add --label REFERENCE CLINICAL, or --label COLUMN where there is only one. The paper splits
its infants with `octjax prepare --split 22/27/51 --stratify site,reference`.
"""

from ml_collections import ConfigDict

from octjax.configs import supervised


def get_config(size: str = "paper") -> ConfigDict:
    config = supervised.get_config(size)
    del config.steps, config.epochs, config.patience, config.validate_every, config.log_every, config.views
    config.kind, config.task.label = "study", "reference"
    config.study = {
        "clinical_label": "clinical",
        "grades": ("no plus", "pre-plus", "plus"),
        "seeds": 10,
        "resamples": 2_000,
        "margin": 0.05,
        "epsilons": (),
    }
    config.allow_overlap = False
    config.shared_ids = "unknown"

    config.rounds = 10
    config.federation.update(local_epochs=10, send="best", weighting="equal")
    config.batch_size = 8
    config.sampler.balanced = True
    config.optimizer.update(learning_rate=1e-4, weight_decay=0.0, warmup=0.0, cosine=False)
    config.from_scratch.embedding_crop = (1.0, 1.0)
    config.views = {
        "rotation_degrees": 30.0,
        "flip_probability": 0.5,
        "vertical_flip_probability": 0.5,
        "shift": 10 / 480,
        "zoom": 0.1,
        "shear": 0.1,
    }

    if size == "paper":
        config.update(start_from="hf:timm/resnet18.a1_in1k", input_size=(480, 640), checkpoint_every=1_000)
        config.encoder.architecture = "resnet18"
    if size == "small":
        config.update(rounds=10, input_size=(72, 96), checkpoint_every=1_000)
        config.study.update(seeds=3, resamples=1_000)
        config.federation.local_epochs = 2
        config.optimizer.learning_rate = 1e-3
    if size == "smoke":
        config.update(rounds=2, input_size=(16, 16))
        config.study.update(seeds=2, resamples=100)
        config.federation.local_epochs = 1
    return config
