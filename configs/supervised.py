"""An encoder and a linear head trained on one label: Holland et al.'s unfrozen and from-scratch rows.

octjax train --config supervised --data STORE --workdir RUN --label COLUMN

To fine-tune, add --config.start_from=ENCODER. To use fewer labels, add --config.label_count=100. To learn
from whole volumes, add --unit visit. For differential privacy, start from a public ViT, and add
--config.trainable.blocks=1 --config.privacy.epsilon=8.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from octjax.configs._base import base
from octjax.configs._probes import WEAK_VIEWS, follow_up


def get_config(size: str = "paper", private: bool = False) -> ConfigDict:
    config = base(size, "supervised")
    del config.monitor
    config.method = "supervised"
    config.task = {
        "label": "",
        "kind": "auto",
        "positive": (),
        "negative": (),
        "classes": (),
        "width_share": 192 / 256,
        "window_days": placeholder(float),
        **follow_up(),
        "horizons_days": placeholder(tuple),
    }
    config.label_count = placeholder(int)
    config.validation_share = 0.0
    config.update(unit="scan", pooling="attention", slices_per_unit=placeholder(int))
    config.trainable = {"blocks": placeholder(int), "lora_rank": placeholder(int)}

    config.batch_size = 384
    config.optimizer.update(weight_decay=1.5e-6, warmup=50 / 3_000)
    config.sampler = {"balanced": False}
    config.positive_weight = 1.0
    config.views = WEAK_VIEWS
    config.from_scratch = {"size": (192, 192), "embedding_crop": (192 / 208, 192 / 256)}
    config.input_size = placeholder(tuple)
    config.validate_every = 20
    config.patience = 600

    if size == "paper":
        config.epochs = 3_000
    if size == "small":
        config.update(steps=600, batch_size=64, patience=200)
        config.optimizer.update(learning_rate=1e-3, warmup=0.05)
        config.from_scratch.size = (80, 80)
    if size == "smoke":
        config.update(batch_size=8, validate_every=2)
        config.from_scratch.size = (16, 16)
    if private:  # Each round is one step. The head starts from nothing, and noise would undo the blocks.
        config.optimizer.update(learning_rate=2e-3, layer_decay=0.3, warmup=0.0)
        config.rounds = 2 if size == "smoke" else 30
    return config
