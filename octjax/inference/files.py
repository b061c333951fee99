"""Encoders and models as safetensors files, with all else that defines them as JSON in the metadata.

An encoder's file has its variables, `encoder/…` and any `forecaster/…`, and their description.
A model file has any number of models and encoders: `0/…` are the first model's arrays, `check0/…` its input
check, and `encoder0/…` the first encoder's variables. An export holds all that its models need, and names no
patient and no path. A run's heads instead say where their encoders are, as a copy of each would be large.
"""

import base64
import binascii
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from octjax import __version__
from octjax.augment import Preprocessing
from octjax.common.hosts import leader_only
from octjax.common.registry import implementations
from octjax.errors import InputError, warn
from octjax.inference.encoder import Encoder
from octjax.inference.input_check import InputCheck
from octjax.inference.model import Model, Provenance
from octjax.networks.architectures import build_network
from octjax.networks.heads import Forecaster
from octjax.networks.precision import activation_dtype
from octjax.networks.pretrained.family import family_of
from octjax.networks.pretrained.shapes import check_shapes, expected_variables
from octjax.networks.pretrained.tensor_files import TensorFile, read_metadata, read_tensors, write_tensors
from octjax.storage.migrations.model import from_format_1, from_format_2, is_format_1
from octjax.storage.summary import InternalResults

ENCODER_FORMAT, MODEL_FORMAT = 1, 3
ENCODER_KEY, MODEL_KEY = "octjax", "octjax_model"
PREDICTORS = "predictors.safetensors"
"""The file of a run's heads."""
READOUT_KEY = "readout"
"""An export's readout, in its metadata, as PyTorch's strict loading refuses any further tensor."""
READOUT_MARK = "these_features_need_octjax_or_export_with_backbone"
"""A tensor by which that loading fails, unless the backbone was asked for."""
_PLAIN_FIELDS = ("name", "task_name", "preparation", "source", "digest")

Tensors = dict[str, np.ndarray]


@leader_only
def save_encoder(encoder: Encoder, path: Path, step: int, steps: int) -> None:
    """Writes the encoder as it is after `step` of a run's `steps`."""
    description = describe_encoder(encoder) | {"step": step, "steps": steps}
    _write(path, encoder.variables, ENCODER_KEY, description)


@leader_only
def save_models(
    models: Sequence[Model], path: Path, step: int | None = None, steps: int | None = None
) -> None:
    """Writes the models, with each `encoder` that they hold. A run's are as after `step` of its `steps`."""
    encoders = list(dict.fromkeys(model.encoder for model in models if model.encoder))
    arrays, entries = {f"encoder{n}": encoder.variables for n, encoder in enumerate(encoders)}, []
    for number, model in enumerate(models):
        settings, arrays[str(number)] = model.pack()
        arrays |= {f"check{number}": asdict(model.check)} if model.check else {}
        entry = {name: getattr(model, name) for name in ("kind", *_PLAIN_FIELDS)} | {"settings": settings}
        entry |= {"provenance": asdict(model.provenance)}
        entry |= {"internal": model.internal and model.internal.model_dump()}
        held = {"encoder": encoders.index(model.encoder), "source": None} if model.encoder else {}
        entries.append(entry | {"encoder": None} | held)
    # An encoder's `source` copies parts of its makers' config, which only an export for PyTorch needs.
    described = [describe_encoder(replace(encoder, source=None)) for encoder in encoders]
    about = {"format_version": MODEL_FORMAT, "octjax_version": __version__, "step": step, "steps": steps}
    _write(path, arrays, MODEL_KEY, about | {"encoders": described, "models": entries})


def read_encoder(file: TensorFile, dtype: DTypeLike) -> Encoder:
    """Reads a run's file, or an export, whose weights have PyTorch's names."""
    with _refusing_damage(file.path):
        tensors = {name: x for name, x in file.tensors.items() if name != READOUT_MARK}
        encoder = _restore(file.path, json.loads(file.metadata[ENCODER_KEY]), tensors, dtype)
        if encoded := file.metadata.get(READOUT_KEY):
            return encoder.with_readout(safetensors.numpy.load(base64.b64decode(encoded)))
    return encoder


def read_models(path: Path, precision: str = "float32") -> list[Model]:
    """Reads a model file of any release. A head whose encoder lies elsewhere comes without it."""
    path.open("rb").close()  # so that a file that may not be read is not called damaged
    if not holds_models(read_metadata(path)):
        raise InputError(
            f"{path} is not a model file, or is damaged. Give a run of `train` or `evaluate`, or the file "
            "that `octjax export RUN --model` writes. An encoder alone has no head to predict with.",
            "damaged-model",
        )
    file, dtype = read_tensors(path), activation_dtype(precision)
    kinds = {kind.kind: kind for kind in implementations("octjax.inference", Model)}
    with _refusing_damage(path):
        about, tensors = _description(file.metadata), file.tensors
        if is_format_1(about):
            about, tensors = from_format_1(about, tensors)
        if about["format_version"] == 2:
            about = from_format_2(about)
        _check(path, about, "model", MODEL_FORMAT)
        encoders, models = [], []
        for number, description in enumerate(about["encoders"]):
            encoder = _restore(path, description, _under(f"encoder{number}/", tensors), dtype)
            encoders.append(replace(encoder, network=encoder.network.with_variants(None)))
        for number, entry in enumerate(about["models"]):
            kind, arrays = kinds[entry["kind"]], unflatten_dict(_under(f"{number}/", tensors), sep="/")
            fields = {name: entry.get(name) for name in _PLAIN_FIELDS}
            fields["encoder"] = None if entry["encoder"] is None else encoders[entry["encoder"]]
            fields["provenance"] = Provenance(**entry["provenance"])
            fields["internal"] = entry["internal"] and InternalResults(**entry["internal"])
            fields["check"] = InputCheck(**check) if (check := _under(f"check{number}/", tensors)) else None
            models.append(kind(**fields | kind.unpack(entry["settings"], arrays, dtype)))
    return models


def holds_models(metadata: dict[str, str]) -> bool:
    return MODEL_KEY in metadata or is_format_1(_description(metadata))


def is_export(path: Path) -> bool:
    """Whether `octjax export` wrote the file, for PyTorch or as a model file."""
    about = _description(metadata := read_metadata(path))
    return "names" in about or (MODEL_KEY in metadata and not about.get("steps"))


def check_replaceable(out: Path, overwrite: bool) -> None:
    """Lets an export replace only an earlier one."""
    if out.exists() and not is_export(out):
        raise InputError(
            f"{out} exists and was not written by `octjax export`. Choose another --out.", "out-taken"
        )
    if out.exists() and not overwrite:
        raise InputError(
            f"{out} holds an export already. Choose another --out, or pass --overwrite.", "out-exists"
        )


def header(path: Path) -> dict[str, Any]:
    """Returns what a file says beside its weights, such as its `step`. It is empty if there is no file."""
    return _description(read_metadata(path))


def is_saved(path: Path, steps: int) -> bool:
    """Whether the file holds the result of a finished run of so many steps."""
    return (about := header(path)).get("step") == about.get("steps") == steps


@leader_only
def mark_finished(path: Path) -> None:
    """Says in the file that its step is the last, for a run whose result is its best step."""
    _, tensors, metadata = read_tensors(path)
    about, key = _description(metadata), MODEL_KEY if MODEL_KEY in metadata else ENCODER_KEY
    _write(path, tensors, key, about | {"steps": about["step"]})


def describe_encoder(encoder: Encoder) -> dict[str, Any]:
    gaps = encoder.trained_gaps_days if encoder.forecaster else None
    past: dict[str, Any] = {"origin": encoder.origin, "trained_gaps_days": gaps}
    past |= {"source": encoder.source} if encoder.source else {}
    return {"format_version": ENCODER_FORMAT, **encoder.describe(), **past}


def _restore(path: Path, description: dict[str, Any], tensors: Tensors, dtype: DTypeLike) -> Encoder:
    _check(path, about := _with_tuples(description), "encoder", ENCODER_FORMAT)
    network = build_network(**about["network"], dtype=dtype)
    preprocessing, channels = Preprocessing(**about["preprocessing"]), about["channels"]
    forecaster = about["forecaster"] and Forecaster(**about["forecaster"])
    expected = expected_variables(network, (*preprocessing.size, channels), forecaster)
    complaint = f"The weights in {path} do not fit its architecture, {network.architecture}"
    if about.get("names") == "pytorch":
        family = family_of(network, about.get("source"))
        variables = {"encoder": family.load(tensors, expected["encoder"], complaint)}
    else:
        check_shapes(flatten_dict(expected, sep="/"), tensors, complaint)
        variables = unflatten_dict(tensors, sep="/")
    optional = {name: about.get(name) for name in ("origin", "trained_gaps_days", "shape_multiple", "source")}
    return Encoder(network, preprocessing, channels, variables, forecaster, **optional)


def _check(path: Path, about: dict[str, Any], what: str, newest: int) -> None:
    if (version := about["format_version"]) > newest:
        raise InputError(
            f"{path} has {what} format {version}, but this octjax reads formats up to {newest}. Upgrade "
            "octjax to open it.",
            "later-format",
        )
    if (step := about.get("step")) != (steps := about.get("steps")):
        warn(f"{path} is from step {step:,} of an unfinished run of {steps:,}.", "unfinished-run")


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (json.JSONDecodeError, binascii.Error, safetensors.SafetensorError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged, or is from a later octjax: its description cannot be read ({error}). "
            "Restore it from a copy, or upgrade octjax.",
            "damaged-model",
        ) from error


def _write(path: Path, arrays: dict[str, Any], key: str, description: dict[str, Any]) -> None:
    write_tensors(path, flatten_dict(jax.device_get(arrays), sep="/"), {key: json.dumps(description)})


def _description(metadata: dict[str, str]) -> Any:
    try:
        found = json.loads(metadata.get(MODEL_KEY) or metadata[ENCODER_KEY])
    except (KeyError, ValueError):
        return {}
    return found if isinstance(found, dict | list) else {}


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _with_tuples(value: Any) -> Any:
    """JSON has no tuples, and a network's fields must be hashable."""
    if isinstance(value, dict):
        return {name: _with_tuples(part) for name, part in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
