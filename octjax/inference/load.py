"""Turns whatever a user names as an encoder, or as a model, into one."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from octjax.augment import Preprocessing
from octjax.common.files import Location, local_path
from octjax.errors import BadOption, InputError
from octjax.inference.encoder import MOST_PIXELS, Encoder
from octjax.inference.files import ENCODER_KEY, PREDICTORS, holds_models, read_encoder, read_models
from octjax.inference.importing import LAYOUTS, import_encoder
from octjax.inference.model import Model, Provenance
from octjax.inference.sources import Source
from octjax.networks.architectures import build_network
from octjax.networks.precision import activation_dtype
from octjax.networks.pretrained import hub
from octjax.networks.pretrained.checkpoint import USUAL_FILES, read_whole, weights_among
from octjax.networks.pretrained.tensor_files import PICKLE_SUFFIXES
from octjax.storage.run import Run
from octjax.storage.summary import INSIDE, Summary, combined_name

if TYPE_CHECKING:
    from octjax.inference.labels import LabelModel

logger = logging.getLogger(__name__)

_WITHOUT_A_HEAD = {
    "pretraining": "is a pretraining run, whose encoder has no head. Fit one with `evaluate` or `train`",
    "study": f"is a study. Give one of the runs in its folder {Run.MODELS}",
    "validation": "holds the results of `validate`. Give the run or the model file that it tested",
}


def load_encoder(
    source: str | os.PathLike[str] | Encoder,
    *,
    precision: str = "float32",
    variants: Sequence[str] | None = None,
) -> Encoder:
    """A run, a weights file or folder, `hf:OWNER/NAME[/FILE]`, or `random:ARCHITECTURE` (untrained).

    Pretrained weights that do not say how pixels were scaled take a layout first, as in `simclr:FILE`:
    `imagenet`, `inception`, `simclr`, `radimagenet` or `retfound`. An encoder that takes scans of any size
    takes them at one that comes first, as in `112x252:hf:OWNER/NAME`. An `Encoder` is returned as it is.
    """
    if isinstance(source, Encoder):
        return source
    place, layout, size = Source.parse(source)
    encoder = _read_encoder(place, layout, activation_dtype(precision))
    if size:
        if not (multiple := encoder.shape_multiple):
            raise InputError(
                f"{place} takes scans at one size only. Leave out the size before it.", "fixed-size"
            )
        if size[0] % multiple or size[1] % multiple or not 0 < size[0] * size[1] <= MOST_PIXELS:
            raise InputError(
                f"{place} takes sides that are multiples of {multiple}, with 1 to {MOST_PIXELS:,} pixels in "
                f"all, unlike {size[0]}x{size[1]}.",
                "input-size",
            )
        encoder = encoder.at_size(size)
    return replace(encoder, network=encoder.network.with_variants(variants))


def load_models(
    source: Location,
    encoder: str | None = None,
    task: str | None = None,
    precision: str = "float32",
    image_alone: bool = False,
) -> list[Model]:
    """Returns a model for each task of a run or a model file, or for the `task` named.

    Of an evaluation, each has the `encoder` named, or else is the one that did best on validation. With
    `image_alone`, that choice leaves out those that take clinical columns.
    """
    if not (path := local_path(source)).exists():
        raise InputError(
            f"{path} does not exist. Give a run of `train` or `evaluate`, or a model file.", "no-model"
        )
    if path.is_file():
        models = _choose(read_models(path, precision), encoder, task, image_alone)
        if any((model.source or model.digest) and not model.encoder for model in models):
            raise InputError(
                f"{path} holds a run's heads, without their encoders. Give the run itself.", "heads-alone"
            )
        return models
    if (kind := (run := Run(path)).info.kind) in _WITHOUT_A_HEAD:
        raise InputError(f"{path} has nothing that predicts: it {_WITHOUT_A_HEAD[kind]}.", "no-model")
    if not (file := path / (Run.ENCODER if kind == "segmentation" else PREDICTORS)).exists():
        raise InputError(f"{path} has nothing that predicts yet. Run its command again to go on.", "no-model")
    summary = Summary.read(run) if kind == "evaluation" and (path / Run.SUMMARY).exists() else None
    load = cache(lambda place: load_encoder(str(place), precision=precision))  # Tasks share their encoders.
    models = []
    for model in _choose(read_models(file, precision), encoder, task, image_alone):
        model = replace(model, runs=(run,))
        model = _with_encoder(model, run, load) if model.source or model.digest else model
        if not model.takes_scans:
            how = Provenance("a linear model of clinical columns", simulated=run.info.store.simulated)
            model = replace(model, provenance=how)
        models.append(_as_tested(model, summary) if summary else model.with_results(run))
    return models


def load_model(
    source: Location,
    encoder: str | None = None,
    task: str | None = None,
    label: str = "",
    precision: str = "float32",
    image_alone: bool = False,
) -> Model:
    """Returns one model. Of several, it is the `task` named, or the only one that predicts `label`."""
    models = load_models(source, encoder, task, precision, image_alone)
    named = [model for model in models if model.task_name == label]
    fitting = named or [model for model in models if model.label == label] or models
    if len(fitting) > 1:
        names = ", ".join(model.task_name for model in fitting)
        raise InputError(
            f"{local_path(source)} predicts several tasks ({names}). Choose one with --task.", "which-task"
        )
    return fitting[0]


def best_on_validation(models: Sequence[Model]) -> Model:
    """In a tie, the first wins of those that take the fewest kinds of input."""
    return max(models, key=lambda x: (round(x.score.signed, 9), not (x.covariates and x.takes_scans)))


def _read_encoder(place: str, layout: str | None, dtype: DTypeLike) -> Encoder:
    if place.startswith("random:") and not layout:
        network = build_network(place.removeprefix("random:"), dtype=dtype)
        variables = jax.jit(network.init)(jax.random.key(0), jnp.zeros((1, 224, 224, 1)))
        return Encoder(network, Preprocessing((224, 224)), 1, {"encoder": variables})
    path = hub.download(place.removeprefix("hf:")) if place.startswith("hf:") else _find_file(place)
    if holds_models((file := read_whole(path)).metadata):
        raise InputError(
            f"{path} is a model file, not an encoder: it gives answers or maps and not features. Give it to "
            "`predict` or `validate`. To share a run's model, use `octjax export RUN --model`.",
            "not-an-encoder",
        )
    if ENCODER_KEY not in file.metadata:
        return import_encoder(file, layout, dtype)
    if layout:
        raise BadOption(f"octjax wrote {path}, so it records its own preprocessing. Leave out `{layout}:`.")
    return read_encoder(file, dtype)


def _find_file(place: str) -> Path:
    path = local_path(place)  # after `simclr:`, the shell leaves ~ alone
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Give a run, a weights file, hf:REPO or random:ARCHITECTURE. Before a "
            f"file or hf:REPO may come a layout: {', '.join(f'{layout}:' for layout in LAYOUTS)}",
            "not-found",
        )
    if not path.is_dir():
        return path
    names = weights_among(file.name for file in path.iterdir())
    if len(names) == 1 and (names[0] in USUAL_FILES or names[0].endswith(PICKLE_SUFFIXES)):
        return path / names[0]
    _ = Run(path).record  # refuses other folders and newer formats
    if not (path / Run.ENCODER).exists():
        raise InputError(
            f"{path} has no encoder yet. If it is a training run, run its command again.", "unfinished-run"
        )
    return path / Run.ENCODER


def _choose(models: Sequence[Model], encoder: str | None, task: str | None, image_alone: bool) -> list[Model]:
    for what, wanted, field in ("task", task, "task_name"), ("encoder", encoder, "name"):
        names = list(dict.fromkeys(getattr(model, field) for model in models))
        if wanted not in (None, *names):
            raise InputError(
                f"This model has no {what} {wanted!r}. It has {', '.join(names)}."
                + f" Leave out --{what}." * (len(names) == 1),
                "not-in-model",
            )
        models = [model for model in models if wanted in (None, getattr(model, field))]
    chosen = []
    for name in dict.fromkeys(model.task_name for model in models):
        if len(group := [model for model in models if model.task_name == name]) > 1:
            # Features from a file cannot be had for new scans.
            usable = [
                x for x in group if (x.digest or not x.takes_scans) and not (image_alone and x.covariates)
            ]
            group = [best_on_validation(usable or group)]
            logger.info(f"{name}: using {group[0].name}, the best on validation.")
        chosen += group
    return chosen


def _with_encoder(model: Model, run: Run, load: Callable[[Source], Encoder]) -> Model:
    """Finds the very encoder that a run's head was fitted to, and says how the two were made."""
    if model.digest is None:
        raise InputError(
            f"{model.name} was a file of features, so it cannot embed new scans.", "lost-encoder"
        )
    if model.source is None and not (run.path / Run.ENCODER).exists():
        raise InputError(
            f"{model.name} was passed to `evaluate` in memory, so it cannot be found again. Evaluate it by "
            "its run or file.",
            "lost-encoder",
        )
    faults = []
    for source in Source.parse(model.source).places(run) if model.source else [Source(str(run.path))]:
        try:
            if (encoder := load(source)).digest == model.digest:
                runs = tuple(dict.fromkeys(filter(None, [run, source.run])))
                provenance = Provenance(
                    _training(cast("LabelModel", model), source.run),
                    f"{source.place}, " * source.place.startswith("hf:") + source.history(encoder),
                    any(one.info.store.simulated for one in runs),
                    source.has_unknown_past(encoder),
                )
                return replace(model, encoder=encoder, provenance=provenance, runs=runs)
            faults.append(
                f"{source} is no longer the encoder that {run.path / PREDICTORS} was fitted to. Restore "
                "it, or run the command that made this run again."
            )
        except InputError as error:
            faults.append(str(error))
    lost = (
        f"The encoder {model.name} was at {model.source}, which does not exist, and it has not moved along "
        f"with {run.path}. Put it back, or run `octjax evaluate` again with its new path."
    )
    raise InputError([*faults, lost][0], "lost-encoder")


def _training(model: "LabelModel", run: Run | None) -> str:
    """A `train` run's encoder may serve with its own head, or be frozen under an evaluation's probe."""
    if run and run.info.kind == "supervised":
        own = cast("LabelModel", read_models(run.path / PREDICTORS)[0])
        if np.array_equal(own.head.probe.weights, model.head.probe.weights):
            how = "fine-tuned" if run.info.start_from else "trained from scratch"
            how = "a linear head on a frozen encoder" if run.info.method == "private_head" else how
            return f"{how}, federated {run.federation}" if run.federation else how
    days = model.synthesis_days
    forecast = "" if days is None else f", with features averaged with their forecast for {days:g} days later"
    added = ", added to a model of clinical columns" * bool(model.covariates)
    return f"a linear probe on a frozen encoder{forecast}{added}"


def _as_tested(model: Model, summary: Summary) -> Model:
    """Adds an evaluation's results on its test patients, and what it said of overlap with them."""
    saved = summary.models.get(INSIDE, {}).get(model.task_name, {}).get(model.name)
    name = model.name.removesuffix(combined_name("")) if model.covariates else model.name
    name = name if cast("LabelModel", model).synthesis_days is None else name.removesuffix("-syn")
    cautions = list(dict.fromkeys(x for one in summary.encoders if one.name == name for x in one.cautions))
    internal = (saved and saved.inside) or model.internal
    return replace(model, internal=internal, provenance=replace(model.provenance, cautions=cautions))
