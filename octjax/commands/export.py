"""`export`: an encoder or a store in a form that other tools read, or a whole model as one file."""

import logging
from pathlib import Path

from octjax.common.extras import require
from octjax.common.files import Location, local_path, write_whole
from octjax.errors import BadOption, InputError
from octjax.inference.encoder import Encoder
from octjax.inference.exports.pytorch import export_encoder
from octjax.inference.files import check_replaceable, save_models
from octjax.inference.load import load_encoder, load_model, load_models
from octjax.inference.sources import Source
from octjax.ingest.staging import staged_folder
from octjax.ingest.tables.tfds import write_dataset
from octjax.reporting.model_card import is_model_card, model_card
from octjax.storage.outputs import check_output
from octjax.storage.store import Store, is_store, open_store

logger = logging.getLogger(__name__)


def export(
    source: Location | Store | Encoder,
    out: Location,
    *,
    overwrite: bool = False,
    model: bool = False,
    backbone: bool = False,
    encoder: str | None = None,
    task: str | None = None,
) -> Path:
    """Writes a model file, an encoder for PyTorch, or a store for TFDS.

    An encoder is written in the layout that it came in. A store becomes a dataset of ArrayRecord files, which
    `tfds.builder_from_directory` and Grain read.

    Args:
        source (RUN|STORE): What to export. In Python, it may also be an encoder.
        out (--out PATH): `FILE.safetensors`; for a model also `FILE.onnx`, which runs without JAX; for an
            encoder also `FILE.pth`, or a folder if it came from
            Transformers or timm; a folder for a store.
        model (--model): Writes all that `predict`, `validate` and `explain` need as one file that names
            nobody, and a model card beside it.
        backbone (--backbone): Of an adapted encoder, writes what PyTorch loads as a stock network. Its own
            features are not the adapted ones.
        encoder (--encoder NAME): With `--model`, which row of the report, such as an encoder's name,
            `covariates` or `'NAME + covariates'`. By default, it is the best on validation.
        task (--task NAME): With `--model`, the one task to keep. By default, the file has all of them, but
            an ONNX file holds only one.

    Returns:
        The path written.
    """
    out = local_path(out)
    if model and backbone:
        raise BadOption("--backbone is for an encoder, and --model for a whole model. Give one of them.")
    if model:
        _export_model(source, out, overwrite, encoder, task)
    elif encoder is not None or task is not None:
        raise BadOption("--encoder and --task choose what goes in a model file, so they need --model.")
    elif isinstance(source, Store) or (not isinstance(source, Encoder) and is_store(source)):
        store = open_store(source)
        with staged_folder(out, "dataset", _holds_only_a_dataset, overwrite) as folder:
            write_dataset(store, folder)
    else:
        export_encoder(
            load_encoder(source), out, [source, Source.parse(str(source)).place], overwrite, backbone
        )
    return out


def _export_model(
    source: Location | Store | Encoder, out: Path, overwrite: bool, encoder: str | None, task: str | None
) -> None:
    if isinstance(source, Store | Encoder) or is_store(source):
        raise InputError(
            "A model file holds an encoder and its head, so give a run of `train` or `evaluate`.", "no-model"
        )
    if out.suffix not in (".safetensors", ".onnx"):
        raise InputError(
            f"A model goes in one file, so --out must end in .safetensors or .onnx, unlike {out}.",
            "out-suffix",
        )
    if portable := out.suffix == ".onnx":
        onnx_file = require("octjax.inference.exports.onnx_file", "onnx", "An ONNX file")
        onnx_file.check_replaceable(out)
    else:
        check_replaceable(out, overwrite)
    if (card := out.with_suffix(".onnx.md" if portable else ".md")).exists() and not is_model_card(card):
        raise InputError(
            f"The model card would replace {card}, which is not one. Choose another --out.", "out-taken"
        )
    for path in out, card:
        check_output(path, [source], overwrite)
    earlier = card.read_text("utf-8", errors="replace") if card.exists() else ""
    models = [load_model(source, encoder, task)] if portable else load_models(source, encoder, task)
    out.parent.mkdir(parents=True, exist_ok=True)
    if portable:
        onnx_file.write_onnx(models[0], out)
    else:
        save_models(models, out)
    write_whole(card, model_card(models, out, earlier).encode())
    logger.info(f"The model card is {card}. Fill in its last section before you share the model.")


def _holds_only_a_dataset(folder: Path) -> bool:
    described = {"dataset_info.json", "features.json", "metadata.json"}
    others = {file.name for file in folder.iterdir() if not file.match("octjax*.array_record-*")}
    return others == described and any(folder.glob("octjax*.array_record-*"))
