"""`octjax predict`: a trained model or fitted probes applied to new scans, as a row or a map per scan."""

import logging
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from octjax.commands.predict_outlines import predict_outlines
from octjax.commands.prepare import prepare
from octjax.common.files import Location, local_path, tidy_on_sigterm, write_whole
from octjax.common.spreadsheets import as_csv
from octjax.errors import InputError, OctjaxWarning, warn
from octjax.evaluation.model_file import Model
from octjax.evaluation.model_loading import load_models, warn_of_preparation
from octjax.inference.outliner_file import draws_outlines, is_vessel_run, load_outliner
from octjax.ingest.options import FOR_PREDICTING, Options
from octjax.ingest.staging import temporary_folder
from octjax.ingest.tables.opening import Sources, as_store
from octjax.reporting.wording import risk_text
from octjax.runtime.compilations import keep_compilations
from octjax.storage.outputs import check_output
from octjax.storage.roles import given_roles
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.storage.task import checked_horizons
from octjax.targets.segmentation.maps import Raster
from octjax.targets.survival.conversion import crossings
from octjax.training.tasks.predictor import Predictor, preparation
from octjax.training.tasks.vessel_maps import predict_maps

logger = logging.getLogger(__name__)

IDENTIFYING = ["path", "patient_id", "eye", "day", "slice"]
_NO_HORIZONS = "--horizon needs a model of the time to an event. Fit one with --label COLUMN@time."


@tidy_on_sigterm()
def predict(
    model: Location,
    source: Sources | Store,
    out: Location | None = None,
    *,
    encoder: str | None = None,
    overwrite: bool = False,
    precision: str = "float32",
    horizon: float | Sequence[float] = (),
    slice_spacing_um: float | None = None,
    first_slice: str | None = None,
    macular_raster: bool = False,
    volume_slices: int | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Applies a trained model or fitted probes to new scans.

    It writes a row for each scan. A source is read as `prepare` reads it, into scans like those that the
    model learnt from. A vessel U-Net writes a folder instead: a map for each photograph, at its own size,
    and a manifest.csv that `prepare` takes. So does a model of surfaces or masks, with outlines for each
    scan and tables of thicknesses or lesion areas.

    Args:
        out (--out FILE.csv|FOLDER): Where the result goes.
        horizon (--horizon DAYS...): A model of `COLUMN@time` also gives the risk by each of these days.

    Volumes, for a model of surfaces or masks:
        slice_spacing_um (--slice-spacing-um UM): Between B-scans, where the files do not say.
        first_slice (--first-slice {superior,inferior}): Where a volume starts, if it does not say.
        macular_raster (--macular-raster): They are rasters centred on the macula, unless a header or a
            protocol says otherwise.
        volume_slices (--volume-slices N): The B-scans in a whole volume, where the files do not say.

    Returns:
        A DataFrame with a row for each scan. The other keywords are those of `prepare`.
    """
    path, out = local_path(model), None if out is None else local_path(out)
    horizons = checked_horizons(horizon)
    raster = Raster(slice_spacing_um, first_slice, macular_raster, volume_slices)
    outlines = draws_outlines(path)
    if raster != Raster() and (not outlines or is_vessel_run(path)):
        raise InputError(
            "--macular-raster, --volume-slices, --slice-spacing-um and --first-slice are for a model of "
            "surfaces or masks."
        )
    if outlines:
        if encoder is not None:
            raise InputError("A U-Net has no encoders to choose from. Leave out --encoder.")
        if horizons:
            raise InputError(_NO_HORIZONS)
        if is_vessel_run(path):
            return predict_maps(Run(path), source, out, overwrite, precision, options)
        keep_compilations()
        return predict_outlines(load_outliner(path, precision), source, out, overwrite, raster, options)
    if out is not None:
        if out.suffix != ".csv":
            raise InputError(f"Predictions go in a table, so --out must end in .csv, unlike {out}.")
        check_output(out, [source, options.get("labels")], overwrite)
    keep_compilations()
    models = load_models(path, encoder, precision=precision)
    if horizons and not any(one.predictor.task.horizons_days for one in models):
        raise InputError(_NO_HORIZONS)

    with scans_for(models[0].predictor, source, options) as store:
        features = {one: one.embed(store.images) for one in dict.fromkeys(one.encoder for one in models)}
    columns = identifying_columns(store)
    for one in models:
        name = one.predictor.name
        _say_how_it_decides(one)
        predicted = one.predictor.columns(one.inputs(features[one.encoder]), horizons)
        columns |= {f"{name} {column}": values for column, values in predicted.items()}
    table = pd.DataFrame(columns)
    windows = [one.predictor for one in models if one.predictor.task.window_days]
    for text in crossings([(one.task, table[f"{one.name} risk"]) for one in windows]):
        warn(text)
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, as_csv(table))
    return table


def run_predict(out: Location, **arguments: Any) -> None:
    predict(out=out, **arguments)
    print(out)


def _say_how_it_decides(model: Model) -> None:
    name, decisions = model.predictor.name, model.target.decisions(model.predictor.head.calibration)
    if positive := model.target.positive_class:
        logger.info(f"{name}: the positive class, whose risk is given, is {positive!r}.")
    if (threshold := decisions["threshold"]) is not None:
        logger.info(f"{name}: a scan is called positive at a risk of {risk_text(threshold)} or more.")
    if model.caution:
        warn(f"{name}: {model.caution}")


@contextmanager
def scans_for(predictor: Predictor, source: Sources | Store, options: dict[str, Any]) -> Iterator[Store]:
    """Yields a store as it is, or a source as a temporary store of scans like those that were learnt from."""
    with temporary_folder() as scratch:
        if (store := as_store(source, options.keys() - {"accept"})) is None:
            # Nothing is learnt here, so neither patients nor splits are needed.
            defaults: dict[str, Any] = FOR_PREDICTING | {"split": "0/0/100"}
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "No scan is in|The label .* is confounded", OctjaxWarning)
                store = prepare(source, scratch / "store", **(predictor.preparation | defaults | options))
            # The memory map outlives its file, so from here on a kill leaves no scan behind.
            shutil.rmtree(store.path, ignore_errors=True)
        else:
            _check_spacing(predictor.preparation, store, Options(**options))
        warn_of_preparation(predictor.preparation, store)
        yield store


def _check_spacing(learnt: dict[str, Any], store: Store, options: Options) -> None:
    """A scan of another size is resized, but one at another spacing shows another part of the retina."""

    def field_um(prepared: dict[str, Any]) -> str:
        if prepared["spacing_um"] is None:
            return "the whole scan"
        return "×".join(f"{x:,.0f}" for x in np.multiply(prepared["spacing_um"], prepared["size"])) + " µm"

    if (ours := field_um(learnt)) != (theirs := field_um(preparation(store))):
        fault = (
            f"The model learnt from scans that show {ours}, and those of {store.path} show {theirs}. Give "
            "--data the store's source, which is then prepared as the model needs."
        )
        options.stop_unless_accepted("spacing", fault, "they show the same part of the retina")


def identifying_columns(store: Store) -> dict[str, pd.Series]:
    """Returns the columns that tell a table's reader which scan a row is of."""
    columns = given_roles(store.scans, IDENTIFYING, store.recorded.time)
    if store.scans["patient_id"].equals(store.scans["path"]):
        del columns["patient_id"]
    return columns
