"""`octjax explain`: pages that show what in each scan a model's result rests on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.files import Location, local_path, tidy_on_sigterm
from octjax.common.hosts import check_one_host
from octjax.evaluation.explain.activation_maps import activation_maps
from octjax.evaluation.explain.explanations import Explanations, LabelledScans
from octjax.evaluation.explain.slices import explain_slices
from octjax.evaluation.scoring.renaming import parse_renames
from octjax.inference.feature_cache import FeatureCache
from octjax.inference.input_check import Checked
from octjax.inference.load import load_model
from octjax.inference.scans import identifying_columns, scans_for, unit_columns
from octjax.ingest.staging import staged_folder
from octjax.ingest.tables.opening import Sources
from octjax.reporting.explanations import INDEX, holds_only_explanations, write_explanations
from octjax.runtime.compilations import keep_compilations
from octjax.storage.derived import source_columns
from octjax.storage.outputs import check_output_folder
from octjax.storage.store import Store, open_store
from octjax.targets.units import group_scans


@tidy_on_sigterm()
def explain(
    model: Location,
    source: Sources | Store,
    out: Location,
    *,
    label: str = "",
    rename_class: Mapping[str, str] | Sequence[str] | None = None,
    similar_from: Store | Location | None = None,
    encoder: str | None = None,
    task: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Shows what in each scan a model's result rests on.

    It writes pages with a heat map over each scan. Where scans have labels, they also show the most similar
    labelled scans and the worst errors. For a model of a unit, they show which slices decided, on an en-face
    view. Unlike a report, the pages show scans and name patients.

    Args:
        out (--out DIR): The folder to write.
        label (--label COLUMN): The column with the truth. By default, it is the same as in training.
        similar_from (--similar-from STORE): Where to look for similar labelled scans, in place of `--data`.

    Returns:
        A DataFrame with a row for each scan or unit. The other keywords say how `prepare` reads a source.
    """
    check_one_host("explain")
    out, renames = local_path(out), parse_renames(rename_class)
    check_output_folder(out, [model, source, similar_from, options.get("labels")])
    keep_compilations()
    fixed = load_model(model, encoder, task, label, image_alone=True).with_heat_maps()
    wanted, among, pooler = fixed.task_in(label), None, fixed.head.pooler
    if similar_from is not None:
        among = LabelledScans.for_comparison(fixed, open_store(similar_from), label, renames)
    with (
        staged_folder(out, "set of explanations", holds_only_explanations, overwrite) as folder,
        scans_for(fixed, source, options, pooler) as store,
    ):
        labelled = label or renames or set(source_columns(wanted.label)) <= set(store.scans)
        truth = LabelledScans.read(wanted, store, renames, fixed.per) if labelled else None
        checked = Checked.by(fixed.check, store.images)
        if pooler:
            index = group_scans(store.scans, np.arange(len(store)), pooler.unit)
            maps, slices = explain_slices(fixed, store, checked.usable(index))
            checked = checked.by_unit(index)
        else:
            maps, slices = activation_maps(fixed, store.images), None
        checked.warn_of_rejected(fixed.per)
        rows, similar = slices.deciding[:, 0] if slices else slice(None), None
        sought = store.scans.iloc[rows], maps.features[rows]
        if among:
            similar = among.search(*sought, FeatureCache(among.store, None).plain(fixed.encoder))
        elif truth and len(truth.rows):
            similar = truth.search(*sought, maps.features)
        found = Explanations(fixed, store, maps, truth, similar, slices)
        names = unit_columns(store, pooler) if pooler else identifying_columns(store)
        table = pd.DataFrame(names).join(found.table(checked)).assign(**checked.columns())
        return write_explanations(found, table, folder)


def run_explain(out: Location, **arguments: Any) -> None:
    explain(out=out, **arguments)
    print(local_path(out) / INDEX)
