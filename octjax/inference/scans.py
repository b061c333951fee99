"""New scans as a store, prepared like those that a model learnt from."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from operator import eq
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from octjax.errors import OctjaxWarning, warn
from octjax.inference.model import Model, preparation
from octjax.inference.pooling import Pooler
from octjax.ingest.options import FOR_PREDICTING, Options
from octjax.ingest.staging import temporary_folder
from octjax.ingest.tables.opening import Sources, as_store
from octjax.ingest.update.add import make_store
from octjax.storage.learnt_from import has_no_patient
from octjax.storage.roles import given_roles
from octjax.storage.store import Store
from octjax.targets.units import group_scans

IDENTIFYING = ["path", "patient_id", "eye", "day", "slice"]


@contextmanager
def scans_for(
    model: Model, source: Sources | Store, options: dict[str, Any], pooler: Pooler | None = None
) -> Iterator[Store]:
    """Yields a store as it is, or a source as a temporary store of scans like those that were learnt from.

    For a model with a `pooler`, that has every slice which it needs.
    """
    with temporary_folder() as scratch:
        if (store := as_store(source, options.keys() - {"accept"})) is None:
            # Nothing is learnt here, so neither patients nor splits are needed.
            defaults: dict[str, Any] = FOR_PREDICTING | {"split": "0/0/100"}
            defaults |= {"slices": "all"} if pooler and not pooler.central_only else {}
            settings = Options(**model.preparation | defaults | options)
            if model.check:  # It gives a blank picture a row, where `prepare` would stop.
                settings = replace(settings, accept=(*settings.accept, "blank-scans"))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "No scan is in|The label .* is confounded", OctjaxWarning)
                store = make_store(source, scratch / "store", settings)
            # The memory map outlives its file, so from here on a kill leaves no scan behind.
            shutil.rmtree(store.path, ignore_errors=True)
            if pooler and pooler.unusual(np.ones(1))[0] and not options.get("patient_per_image"):
                store = _with_folders_as_volumes(store, pooler.unit)
        else:
            _check_spacing(model.preparation, store, Options(**options))
        if pooler:
            pooler.check_slices(store)
        model.warn_of_preparation(store)
        yield store


def _with_folders_as_volumes(store: Store, unit: str) -> Store:
    """Joins the single pictures that have no patient by their folders, and numbers them as their names do."""
    scans = store.scans
    loose = has_no_patient(scans) & ~scans["path"].duplicated(keep=False)
    if loose.sum() < 2:
        return store
    warn(
        f"{loose.sum():,} pictures have no patient, so each folder of them is taken for one {unit}. If it is "
        "not, say whose they are with a manifest or with --pattern.",
        "folder-as-unit",
    )
    paths = scans["path"].map(PurePosixPath)
    folders = scans["path"].mask(loose, paths.map(lambda path: str(path.parent)))
    numbers = paths.map(lambda path: path.stem).str.extract(r"(\d+)\D*$", expand=False).astype(float)
    slices = scans["slice"].fillna(numbers.where(loose))
    patients = scans["patient_id"].mask(loose, folders)
    return replace(store, scans=scans.assign(path=folders, patient_id=patients, slice=slices))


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


def _common_folder(paths: set[str]) -> str | None:
    """Returns a unit's one file, or else any folder that holds all its files."""
    first, last = min(paths).split("/"), max(paths).split("/")
    return "/".join(x for x, _ in takewhile(lambda pair: eq(*pair), zip(first, last, strict=False))) or None


def unit_columns(store: Store, pooler: Pooler) -> dict[str, Any]:
    """Returns the columns that tell which unit a row is of, and flags any unusual number of slices."""
    index = group_scans(store.scans, np.arange(len(store)), pooler.unit)
    by_unit, counts = pd.DataFrame(identifying_columns(store)).groupby(index), np.bincount(index)
    shared = by_unit.first().where(by_unit.nunique() == 1).drop(columns="slice", errors="ignore")
    shared["path"] = by_unit["path"].agg(lambda paths: _common_folder(set(paths)))
    if caution := pooler.caution(counts):
        warn(f"{caution} The column unusual_slices marks them.", "unusual-slices")
    named = dict(shared.dropna(axis="columns", how="all").items())
    return named | {"slices": counts, "unusual_slices": pooler.unusual(counts)}
