"""Turns what a user gives as `--model`, a run or a model file, into the models that it holds."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from octjax.common.files import Location, local_path
from octjax.errors import InputError, warn
from octjax.evaluation.candidate import Candidate, candidate_of
from octjax.evaluation.leakage.checks import PROBES, WHOSE
from octjax.evaluation.model_file import Model, Provenance, read_model_file
from octjax.evaluation.probes.protocol import INSIDE
from octjax.inference.load import split_prefixes
from octjax.inference.outliner_file import describe_outliner
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.training.tasks.predictor import Predictor, preparation, read_predictors
from octjax.training.tasks.reference import Inside

logger = logging.getLogger(__name__)

_DRAWS = "draws surfaces, masks or vessel maps. `predict` and `validate` take it"
_WITHOUT_A_HEAD = {
    "pretraining": "is a pretraining run, whose encoder has no head. Fit one with `evaluate` or `train`",
    "study": f"is a study. Give one of the runs in its folder {Run.MODELS}",
    "validation": "holds the results of `validate`. Give the run or the model file that it tested",
    "segmentation": _DRAWS,
}


def load_models(
    source: Location, encoder: str | None = None, task: str | None = None, precision: str = "float32"
) -> list[Model]:
    """Returns a model for each task, or for the one named, with the `encoder` named or else the best."""
    if describe_outliner(path := local_path(source)):
        raise InputError(f"{path} has nothing that predicts a label: it {_DRAWS}.")
    if path.is_file():
        models = {model.predictor: model for model in read_model_file(path, precision)}
        return [models[predictor] for predictor in _choose(list(models), encoder, task)]
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a run of `train` or `evaluate`, or a model file.")
    if (kind := (run := Run(path)).info.kind) in _WITHOUT_A_HEAD:
        raise InputError(f"{path} has nothing that predicts a label: it {_WITHOUT_A_HEAD[kind]}.")
    predictors = _choose(read_predictors(path), encoder, task)
    by_digest = {(predictor.source, predictor.digest): predictor for predictor in predictors}
    candidates = {key: candidate_of(predictor, run, precision) for key, predictor in by_digest.items()}
    return [_of_run(run, one, candidates[one.source, one.digest]) for one in predictors]


def load_model(
    source: Location, encoder: str | None, task: str | None, label: str, precision: str = "float32"
) -> Model:
    """Returns one model. Of several, it is the `task` named, or the only one that predicts `label`."""
    models = load_models(source, encoder, task, precision)
    named = [model for model in models if model.predictor.name == label]
    fitting = named or [model for model in models if model.predictor.task.label == label] or models
    if len(fitting) > 1:
        names = ", ".join(model.predictor.name for model in fitting)
        raise InputError(f"{source} predicts several tasks ({names}). Choose one with --task.")
    return fitting[0]


def warn_of_preparation(learnt: dict[str, Any], store: Store) -> str:
    """Warns if the store's scans were prepared unlike the training scans, and returns the warning or ""."""
    differing = [
        name for name, value in preparation(store).items() if not np.array_equal(value, learnt[name])
    ]
    if not differing:
        return ""
    settings = ", ".join(f"{name} {learnt[name]}" for name in differing)
    warn(
        text
        := f"The model learnt from scans prepared with {settings}, unlike these. It may do worse on them."
    )
    return text


def _choose(predictors: Sequence[Predictor], encoder: str | None, task: str | None) -> list[Predictor]:
    tasks = list(dict.fromkeys(predictor.name for predictor in predictors))
    if task is not None and task not in tasks:
        raise InputError(f"This model has no task {task!r}. It has {', '.join(tasks)}.")
    predictors = [predictor for predictor in predictors if task in (None, predictor.name)]
    names = list(dict.fromkeys(predictor.encoder for predictor in predictors))
    if encoder is not None and encoder not in names:
        raise InputError(f"This model has no encoder {encoder!r}. It has {', '.join(names)}.")
    by_task = defaultdict(list)
    for predictor in predictors:
        if encoder in (None, predictor.encoder):
            by_task[predictor.name].append(predictor)
    chosen = []
    for group in by_task.values():
        # Features from a file cannot be had for new scans.
        chosen.append(best := max(group, key=lambda one: (bool(one.digest), one.score.signed)))
        if len(group) > 1:
            logger.info(f"{best.name}: using {best.encoder}, the best on validation.")
    return chosen


def _of_run(run: Run, predictor: Predictor, candidate: Candidate) -> Model:
    assert candidate.encoder is not None
    runs, path = tuple(dict.fromkeys(filter(None, [run, candidate.run]))), run.path / Run.SUMMARY
    summary = json.loads(path.read_bytes()) if path.exists() else {}  # only an evaluation has one
    tested = summary.get("models", {}).get("test", {}).get(predictor.name, {}).get(predictor.encoder, {})
    if inside := tested.get("inside"):
        predictor = replace(predictor, inside=Inside(**inside))
    source = split_prefixes(candidate.source or "")[1]
    provenance = Provenance(
        _training(predictor, candidate),
        f"{source}, " * source.startswith("hf:") + candidate.describe()["kind"],
        any(one.info.store.simulated for one in runs),
        candidate.has_unknown_past,
        _cautions(summary, predictor.encoder.removesuffix("-syn" * (predictor.synthesis_days is not None))),
    )
    return Model(candidate.encoder, predictor, provenance, runs)


def _training(predictor: Predictor, candidate: Candidate) -> str:
    """A `train` run's encoder may serve with its own head, or be frozen under an evaluation's probe."""
    run = candidate.run
    heads = [own.head for own in read_predictors(run.path)] if run and run.info.kind == "supervised" else []
    if run and any(np.array_equal(head.probe.weights, predictor.head.probe.weights) for head in heads):
        how = "fine-tuned" if run.info.start_from else "trained from scratch"
        return f"{how}, federated {run.federation}" if run.federation else how
    days = predictor.synthesis_days
    forecast = "" if days is None else f", with features averaged with their forecast for {days:g} days later"
    return f"a linear probe on a frozen encoder{forecast}"


def _cautions(summary: dict[str, Any], encoder: str) -> list[str]:
    """Returns what an evaluation said of overlap between its test patients and this model's."""
    # The other verdicts name outside cohorts, which a model file must not.
    inside = [one for one in summary.get("leakage", ()) if one["whose"] == WHOSE[INSIDE]]
    verdicts = [one for one in inside if one["who"] in (encoder, PROBES)]
    grave = [one["caution"] for one in verdicts if one["status"] in ("found", "doubt")]
    return grave if "leakage" in summary else list(summary.get("overlaps", ()))
