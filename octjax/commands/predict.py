"""`octjax predict`: a trained model or fitted probes applied to new scans, as a row or a map per scan."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from octjax.common.files import Location, local_path, tidy_on_sigterm
from octjax.inference.load import load_models
from octjax.inference.model import Request
from octjax.ingest.tables.opening import Sources
from octjax.reporting.segmentation_pages import write_measurements
from octjax.runtime.compilations import keep_compilations
from octjax.storage.store import Store
from octjax.storage.task import checked_horizons
from octjax.targets.segmentation.maps import Raster


@tidy_on_sigterm()
def predict(
    model: Location,
    source: Sources | Store,
    out: Location | None = None,
    *,
    encoder: str | None = None,
    overwrite: bool = False,
    precision: str = "float32",
    skip_input_check: bool = False,
    horizon: float | Sequence[float] = (),
    slice_spacing_um: float | None = None,
    first_slice: str | None = None,
    macular_raster: bool = False,
    volume_slices: int | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Applies a trained model or fitted probes to new scans.

    It writes a row for each scan or, for a model that was made with `--unit`, for each such unit. A source is
    read as `prepare` reads it, into scans like those that the model learnt from. A vessel U-Net writes a
    folder instead: a map for each photograph, at its own size, and a manifest.csv that `prepare` takes. So
    does a model of surfaces or masks, with outlines for each scan and tables of thicknesses or lesion areas.

    Args:
        out (--out FILE.csv|FOLDER): Where the result goes.
        skip_input_check (--skip-input-check): Answers for every picture, even one that would be rejected.
        horizon (--horizon DAYS...): A model of `COLUMN@time` also gives the risk by each of these days.

    Volumes, for a model of surfaces or masks:
        slice_spacing_um (--slice-spacing-um UM): Between B-scans, where the files do not say.
        first_slice (--first-slice {superior,inferior}): Where a volume starts, if it does not say.
        macular_raster (--macular-raster): They are rasters centred on the macula, unless a header or a
            protocol says otherwise.
        volume_slices (--volume-slices N): The B-scans in a whole volume, where the files do not say.

    Returns:
        A DataFrame with a row for each scan or unit. The other keywords say how `prepare` reads a source.
    """
    raster = Raster(slice_spacing_um, first_slice, macular_raster, volume_slices)
    asked = None if out is None else local_path(out), overwrite, checked_horizons(horizon), raster
    request = Request(source, options, *asked, write_measurements)
    keep_compilations()
    models = load_models(model, encoder, precision=precision)
    models = [replace(one, check=None) for one in models] if skip_input_check else models
    models[0].check_flags(
        {"--horizon": request.horizons_days, "--macular-raster": macular_raster, "--first-slice": first_slice}
        | {"--slice-spacing-um": slice_spacing_um, "--volume-slices": volume_slices}
    )
    return models[0].predict(models, request)


def run_predict(out: Location, **arguments: Any) -> None:
    predict(out=out, **arguments)
    print(out)
