"""Before the first round, each site describes its scans and its label, and the coordinator finds one task."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import InputError, some, warn
from octjax.evaluation.scoring.subgroups import names_patients
from octjax.federation.network.jobs import Job
from octjax.federation.network.wire import Refusal, printable
from octjax.inference.load import load_encoder
from octjax.reporting.wording import counted
from octjax.storage.options import StoreOptions
from octjax.storage.store import Store
from octjax.storage.store_record import StoreRecord
from octjax.storage.task import Task, label_column
from octjax.targets.base import Target
from octjax.targets.codes import decoded
from octjax.targets.kinds import Labels, check_label, choose_kind, read_labels, resolve, target_class
from octjax.targets.labels.classification import MOST_CLASSES
from octjax.training.config.specs import OutlineSpec, PretrainingSpec, SupervisedSpec, VesselSpec
from octjax.training.tasks.base import TrainingTask
from octjax.training.tasks.initial_weights import InitialWeights
from octjax.training.tasks.outlined_scans import declared_outlines, outlined_rows, scanner_layers, survey
from octjax.training.tasks.outlines import OutlineTask, fit_outlines
from octjax.training.tasks.predictor import preparation
from octjax.training.tasks.pretraining import PretrainingTask
from octjax.training.tasks.subsets import Subset
from octjax.training.tasks.supervised import SupervisedTask, TargetScaler, declared_task
from octjax.training.tasks.vessels import VesselTask

Offer = dict[str, Any]
_MUST_AGREE = {
    "size": "the size of their scans. Prepare every store with the same --size",
    "channels": "the channels of their scans. Prepare every store with the same --channels",
    "kind": "the kind of label. Set config.task.kind, or record it alike",
    "geometry": "what is predicted. Prepare every store with the same surfaces",
}


def columns_of(task: Task) -> list[str]:
    """Returns every label column that the task reads."""
    return task.columns


def describe_store(store: Store, task: Task | None, min_patients: int) -> Offer:
    """Returns what a site tells of its store. Of a label, that is its kind and its common classes."""
    _, height, width, channels = store.images.shape
    offer: Offer = {"size": [height, width], "channels": channels, "simulated": bool(store.simulated)}
    offer |= {"preparation": json.dumps(preparation(store)), "surfaces": store.surfaces}
    if task is None:
        return offer
    try:
        check_label(task, store := decoded(store, task.codes))
    except InputError as error:
        if task.label not in store.scans:
            raise
        warn(str(error))
        raise Refusal(
            "its label seems to hold codes, which its log names. Settle them with --codes"
        ) from None
    target = target_class(kind := choose_kind(task, store))(replace(task, kind=kind))
    offer |= {"kind": kind, "geometry": target.geometry((height, width), store.surfaces), "classes": []}
    if target.continuous:
        offer["moments"] = _moments(read_labels(target.task, store), store, min_patients)
    if name := _class_column(target):
        column = label_column(store, name)
        if column.nunique() > MOST_CLASSES or names_patients(column, store.scans["patient_id"]):
            raise Refusal(f"most values of {column.name!r} are those of one patient, so they are not classes")
        # A value that few patients share may be a measurement, a date or a note of theirs.
        common = store.scans["patient_id"].groupby(column).transform("nunique") >= min_patients
        offer["classes"] = [as_text(value) for value in sorted(column[common].unique())]
        offer["rare_scans"] = int((column.notna() & ~common).sum())
        offer["numbered"] = pd.api.types.is_any_real_numeric_dtype(column)
    return offer


def describe_outlines(store: Store, job: Job, min_patients: int) -> Offer:
    """Returns what a site adds for a job of surfaces or masks: sums over its training scans."""
    if not isinstance(spec := job.spec(), OutlineSpec):
        return {}
    outlines = declared_outlines(spec, store)
    return {
        "geometry": ", ".join(outlines.names),
        "scanner_layers": ",".join(scanner_layers(store)),
        "survey": survey(outlines, store, outlined_rows(store, outlines, "train"), min_patients),
    }


def agree(
    offers: Mapping[str, Offer], task: Task | None, allow_missing: bool
) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """Returns the terms of the job, and notes on how the sites differ. It refuses differences that matter."""
    for key, advice in _MUST_AGREE.items():
        if len({str(offer.get(key)) for offer in offers.values()}) > 1:
            found = "; ".join(f"{name} has {printable(offer.get(key))}" for name, offer in offers.items())
            raise InputError(f"The sites differ in {advice}: {found}.")
    first = next(iter(offers.values()))
    terms = {key: first[key] for key in ("size", "channels", "preparation", "surfaces")}
    terms["simulated"], notes = any(offer["simulated"] for offer in offers.values()), []
    if len({offer["preparation"] for offer in offers.values()}) > 1:
        found = "; ".join(f"{name}, {printable(offer['preparation'])}" for name, offer in offers.items())
        notes.append(
            ("warning", f"The stores were prepared differently ({found}). The model has the first's way.")
        )
    if "survey" in first:
        terms["survey"] = np.sum([offer["survey"] for offer in offers.values()], axis=0).tolist()
        terms["scanner_layers"] = first["scanner_layers"]
    if task is None:
        return terms, notes
    task = replace(task, kind=first["kind"])
    target = target_class(task.kind)(task)
    classes = {name: list(map(printable, offer["classes"])) for name, offer in offers.items()}
    everyone = sorted({value for values in classes.values() for value in values})
    if column := _class_column(target):
        named = task.at_risk if column != task.label else task.positive + task.negative + task.classes
        rare = [
            f"Site {name} has {counted(int(offer['rare_scans']), 'scan')} in classes with too few patients "
            "to be named. Those count only if another site names their class."
            for name, offer in offers.items()
            if offer["rare_scans"]
        ]
        notes += [("warning", text) for text in rare]
        if missing := _missing(classes, named or everyone):
            if not allow_missing:
                raise InputError(
                    f"{' '.join([missing, *rare])} If a site only spells it otherwise, it should join with "
                    "--rename-class THEIRS=OURS. If it has few or none, submit with --allow-missing-classes."
                )
            notes.append(("warning", missing))
        found = "; ".join(f"{name} has {', '.join(values)}" for name, values in classes.items())
        notes.append(("info", f"Classes: {found}."))
    values = pd.Series(everyone, dtype=str)
    values = pd.to_numeric(values) if all(offer.get("numbered") for offer in offers.values()) else values
    table = pd.DataFrame({task.label: np.nan, column or task.label: values})
    terms["task"] = asdict(resolve(task, replace(empty_store(terms, ""), scans=table)))
    if target.continuous:
        terms["scaler"] = _scaler(np.sum([offer["moments"] for offer in offers.values()], axis=0))
    return terms, notes


@dataclass(frozen=True, eq=False, repr=False)
class _EmptyStore(Store):
    simulated: bool = False


def empty_store(terms: Mapping[str, Any], name: str) -> Store:
    """Returns a store with the agreed shape and no scans, from which the coordinator builds the networks."""
    scans = pd.DataFrame(columns=["path", "patient_id", "pixel_hash", "split"], dtype=str)
    named = tuple(terms["scanner_layers"].split(",")) if terms.get("scanner_layers") else None
    options = StoreOptions(**json.loads(terms["preparation"]), scanner_layers=named)
    record = StoreRecord(fingerprint=name, cohort="consortium", options=options)
    images = np.zeros((0, *terms["size"], terms["channels"]), np.uint8)
    layers = np.zeros((0, terms["surfaces"], images.shape[2]), np.float32) if terms["surfaces"] else None
    return _EmptyStore(Path("All sites"), scans, images, None, layers, record, simulated=terms["simulated"])


def declared(job: Job) -> Task | None:
    """Returns the label that a job is to learn, as the organiser wrote it."""
    return declared_task(spec.task, job.label) if isinstance(spec := job.spec(), SupervisedSpec) else None


def build_task(
    job: Job, terms: Mapping[str, Any], store: Store, folder: Path, targets: int = 0
) -> TrainingTask:
    """Returns the agreed task on a site's store or, given the number of `targets`, on an empty one."""
    spec = job.spec()
    encoder = load_encoder(job.weights_file(folder), precision=spec.precision) if job.weights else None
    initial = InitialWeights(encoder, None, encoder.origin if encoder else None)
    if isinstance(spec, PretrainingSpec):
        return PretrainingTask.build(spec, store, initial)
    if isinstance(spec, OutlineSpec):
        outlines = fit_outlines(declared_outlines(spec, store), np.array(terms["survey"]))
        rows = {split: outlined_rows(store, outlines, split) for split in ("train", "val") if len(store)}
        return OutlineTask.build(spec, store, initial, outlines, rows)
    if isinstance(spec, VesselSpec):
        return VesselTask.plan(spec, store) if len(store) else VesselTask.build(spec, store, {})
    assert isinstance(spec, SupervisedSpec)
    task = Task.recorded(terms["task"])
    labels = (
        read_labels(task, store)
        if len(store)
        else Labels(target_class(task.kind)(task), np.zeros((0, targets)))
    )
    train, validation = (np.flatnonzero(labels.known & (store.scans["split"] == x)) for x in ("train", "val"))
    scaler = (
        TargetScaler(np.array(terms["scaler"][0], np.float32), terms["scaler"][1])
        if "scaler" in terms
        else TargetScaler()
    )
    subset = Subset(len(train), 0, train, validation)
    return SupervisedTask.build(spec, store, initial, labels, subset, scaler, job.label or task.label)


def _class_column(target: Target) -> str:
    """Returns the column whose classes the sites must spell alike, if there is one."""
    return target.class_column if target.source_classes or target.predicts_classes else ""


def _moments(labels: Labels, store: Store, min_patients: int) -> np.ndarray:
    """Returns the sums of the training targets' powers 0, 1 and 2, where enough patients have the target."""
    train = store.scans["split"].eq("train").to_numpy()
    targets = pd.DataFrame(labels.targets[train], dtype=float)
    enough = targets.notna().groupby(store.scans["patient_id"].to_numpy()[train]).any().sum() >= min_patients
    return np.array([targets.count(), targets.sum(), (targets**2).sum()]) * enough.to_numpy()


def _scaler(moments: np.ndarray) -> tuple[list[float], float]:
    """Returns what `TargetScaler.fit` would find in all sites' targets together."""
    counts, sums, squares = moments
    if not counts.any():
        raise InputError("No site has enough training patients with this label.")
    mean = np.where(counts > 0, sums / np.maximum(counts, 1), sums.sum() / counts.sum())
    return mean.tolist(), float(np.sqrt(max((squares - sums * mean).sum(), 0) / counts.sum())) or 1.0


def _missing(classes: Mapping[str, list[str]], wanted: Any) -> str:
    sentences = []
    for site, own in classes.items():
        for name in (name for name in wanted if name not in own):
            folded = {value.casefold(): value for value in own}
            close = difflib.get_close_matches(name.casefold(), folded, n=1)
            has = f"but has {folded[close[0]]!r}" if close else f"and has {some(own) or 'none'}"
            sentences.append(f"Site {site} lacks the class {name!r}, {has}.")
    return some(sentences, " ")
