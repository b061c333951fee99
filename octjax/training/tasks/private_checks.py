"""Refuses a task whose ε would not hold. What a config alone decides is in its spec's `check`."""

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import BadConfig, InputError, some, warn
from octjax.networks.vit import ViT
from octjax.storage.learnt_from import has_no_patient, seen_by
from octjax.storage.overlap import patients_seen
from octjax.storage.task import Task, label_column
from octjax.training.learner import Learner
from octjax.training.tasks.base import TrainingTask

FEWEST_TO_NAME = 5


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
    elif run:
        warn(
            "Only its sites know whom the run in config.start_from learnt from. If this hospital was one of "
            "them, ε does not cover what it keeps of these patients.",
            "not-private",
        )
    if (public := task.initial.public) is not None:
        check_other_patients("The store in config.privacy.public_data has", public, task)


def check_label(task: Task) -> None:
    """Refuses a forecast whose reading of one eye's follow-up depends on other patients' visits."""
    exact = task.event_times == "own"
    if task.is_forecast and (
        not exact or task.last_free_label or task.competes or task.left_stage in ("event", "censored")
    ):
        raise BadConfig(
            "A private forecast takes each event's time as exact, and has no competing event. The other "
            "readings learn from all patients' visits, which ε would not cover. Leave config.task's "
            "event_times, last_free_label, left_stage and competing events unset.",
            "not-private",
        )


def check_classes(task: TrainingTask, declared: Task) -> None:
    """The model names its classes, so one that the user has not named must be too common to be a secret."""
    assert task.terms.label
    label, scans = task.terms.label, task.store.scans
    named = {*declared.positive, *declared.negative, *declared.classes, *declared.at_risk}
    if not (found := [name for name in label.source_classes if name not in named]):
        return
    patients = scans["patient_id"].groupby(label_column(task.store, label.label).map(as_text, "ignore"))
    if rare := [name for name in found if patients.nunique().get(name, 0) < FEWEST_TO_NAME]:
        raise InputError(
            f"Fewer than {FEWEST_TO_NAME} patients have the class {some(rare)}, so a model that names it "
            f"would tell of them. {name_the_classes(label.label)}",
            "not-private",
        )


def name_the_classes(column: str) -> str:
    return (
        f"Name the classes to learn, as in --label {column}=POSITIVE:NEGATIVE or --config.task.classes=A,B,C."
    )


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
