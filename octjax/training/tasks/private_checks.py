"""Refuses a task whose ε would not hold. What a config alone decides is in its spec's `check`."""

import numpy as np
import pandas as pd

from octjax.errors import BadConfig, InputError, some
from octjax.networks.vit import ViT
from octjax.storage.learnt_from import has_no_patient, seen_by
from octjax.storage.overlap import patients_seen
from octjax.training.learner import Learner
from octjax.training.tasks.base import TrainingTask


def check_network(model: Learner) -> None:
    """Refuses to train privately anything but the last blocks or adapters of a ViT."""
    if not isinstance(model.encoder, ViT):
        raise BadConfig(
            f"{model.encoder.architecture} cannot be trained privately, as only a ViT's layers can. A "
            "BatchNorm that learns mixes patients, and keeps their statistics without noise. Use --config "
            "private_head, which freezes any encoder, or give config.start_from a ViT.",
            "not-private",
        )
    if not model.fixed:
        raise BadConfig(
            "Noise in all of a ViT's weights would drown what it learns. Give config.start_from a public "
            "one, and add --config.trainable.blocks=1 or --config.trainable.lora_rank=4.",
            "not-private",
        )


def check_patients(task: TrainingTask) -> None:
    """Refuses a store whose patients are unknown, or are in the list of the run that it starts from."""
    if has_no_patient(task.store.scans.iloc[_rows(task)]).any():
        raise InputError(
            f"{task.store.path} counts each image as a patient, so ε would not cover a person's other "
            "images. Prepare it from a manifest that has a column patient_id.",
            "not-private",
        )
    if (run := task.initial.run) and not run.at_sites:
        check_other_patients("The run in config.start_from learnt from", seen_by(run), task)


def check_other_patients(who_has: str, seen: pd.DataFrame, task: TrainingTask) -> None:
    """Refuses the task if any of its patients is among the scans `seen`, on which no ε was spent here."""
    if found := patients_seen(seen, task.store, _rows(task)):
        raise InputError(
            f"{who_has} {len(found):,} of this run's patients, such as {some(found)}. ε would not cover what "
            "it keeps of them. Use one that comes from other, public scans.",
            "not-private",
        )


def _rows(task: TrainingTask) -> np.ndarray:
    return np.concatenate([task.rows("train"), task.rows("val")])
