"""New scans as a store, prepared like those that a model learnt from."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from octjax.errors import OctjaxWarning
from octjax.inference.model import Model, preparation
from octjax.ingest.options import FOR_PREDICTING, Options
from octjax.ingest.staging import temporary_folder
from octjax.ingest.tables.opening import Sources, as_store
from octjax.ingest.update.add import make_store
from octjax.storage.roles import given_roles
from octjax.storage.store import Store

IDENTIFYING = ["path", "patient_id", "eye", "day", "slice"]


@contextmanager
def scans_for(model: Model, source: Sources | Store, options: dict[str, Any]) -> Iterator[Store]:
    """Yields a store as it is, or a source as a temporary store of scans like those that were learnt from."""
    with temporary_folder() as scratch:
        if (store := as_store(source, options.keys() - {"accept"})) is None:
            # Nothing is learnt here, so neither patients nor splits are needed.
            defaults: dict[str, Any] = FOR_PREDICTING | {"split": "0/0/100"}
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "No scan is in|The label .* is confounded", OctjaxWarning)
                store = make_store(
                    source, scratch / "store", Options(**model.preparation | defaults | options)
                )
            # The memory map outlives its file, so from here on a kill leaves no scan behind.
            shutil.rmtree(store.path, ignore_errors=True)
        else:
            _check_spacing(model.preparation, store, Options(**options))
        model.warn_of_preparation(store)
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
