"""`octjax select`: the scans that are most worth a grader's time."""

from typing import Any

import numpy as np
import pandas as pd

from octjax.common.files import Location, local_path, tidy_on_sigterm
from octjax.common.ranges import is_count
from octjax.errors import BadOption, InputError, warn
from octjax.evaluation.labelling import at_random, choose, directions, doubt_of
from octjax.inference.encoder import Encoder
from octjax.inference.feature_cache import FeatureCache
from octjax.inference.load import load_encoder
from octjax.ingest.staging import staged_folder
from octjax.reporting.sheets import PAGE, adding_command, write_sheet
from octjax.runtime.compilations import keep_compilations
from octjax.storage.outputs import check_output_folder
from octjax.storage.roles import NOT_LABELS, PURPOSE, column_name
from octjax.storage.splits import SPLITS, is_measurement
from octjax.storage.store import Store, open_store

MOST_VALUES = 20
"""A label with more values is taken for a measurement."""
_LEAD = (
    "Write each scan's label in the sheet's column {}, or leave it blank if you cannot tell. Keep the other "
    "columns, and add the labels with: {}"
)


@tidy_on_sigterm()
def select(
    encoder: Encoder | Location,
    store: Store | Location,
    out: Location,
    *,
    count: int,
    label: str = "label",
    random: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Chooses the scans that are most worth labelling.

    It chooses typical and varied scans of the training split, one for each patient. Those would bias a score
    or a threshold, so it also draws validation and test scans at random. It writes a sheet and a page.

    Args:
        encoder (--encoder ENCODER): The one that will be probed, such as a run of `adapt`.
        out (--out DIR): A new or empty folder.
        count (--count N): The training scans to choose. It may be 0, for more random ones alone.
        label (--label COLUMN): The column to fill in. Patients who have it are passed over, and the labels so
            far steer the choice to where a probe is unsure.
        random (--random N): The scans to draw from each of val and test. By default, it is half of `count`.
        seed (--seed S): Another seed gives other scans.

    Returns:
        The sheet, in which `purpose` is `train`, `val` or `test`.
    """
    for flag, value, least in (
        ("count", count, 0 if random else 1),
        ("random", random or 0, 0),
        ("seed", seed, 0),
    ):
        if not is_count(value, least):
            raise BadOption(f"--{flag} takes a whole number, {least} or more, not {value!r}.")
    if (label := column_name(label)) in ("", PURPOSE, "date", *NOT_LABELS):
        raise BadOption(f"--label takes a name for a column of labels, unlike {label!r}.")
    check_output_folder(out := local_path(out), [encoder, store])
    scans = (store := open_store(store)).scans
    patients, given = pd.factorize(scans["group_id"])[0], scans.reindex(columns=[label])[label]
    fresh = ~np.isin(patients, patients[given.notna()])
    if label in scans and PURPOSE in scans:  # or a scan that the grader left blank would come again
        fresh &= ~scans[PURPOSE].isin(SPLITS).to_numpy()
    pools = {name: np.flatnonzero(fresh & scans["split"].eq(name)) for name in SPLITS}
    if (left := len(set(patients[pools["train"]]))) < count:
        raise InputError(
            f"Only {left:,} training patients have no {label} yet. Lower --count, or name a new column with "
            "--label.",
            "few-patients",
        )
    with staged_folder(out, "sheet") as folder:
        keep_compilations()
        pool, doubt = pools.pop("train"), None
        features = FeatureCache(store, None).plain(load_encoder(encoder))
        if count and len(known := np.flatnonzero(given.notna() & scans["split"].eq("train"))):
            measured, pointing = is_measurement(given) or given.nunique() > MOST_VALUES, directions(features)
            doubt = doubt_of(
                pointing[pool], pointing[known], None if measured else pd.factorize(given[known])[0]
            )
        chosen = pool[choose(features[pool], patients[pool], count, seed, doubt)] if count else pool[:0]
        purposes = dict.fromkeys(chosen, "train")
        wanted = (count + 1) // 2 if random is None else random
        for name, pool in pools.items():
            purposes |= dict.fromkeys(drawn := pool[at_random(patients[pool], wanted, seed)], name)
            if len(drawn) < wanted:
                warn(f"Only {len(drawn):,} patients of {name} have no {label} yet.", "few-patients")
        # The page mixes the purposes and names none, so that a grader treats all alike.
        table = pd.DataFrame({PURPOSE: purposes, label: None}).sample(frac=1, random_state=seed)
        words = "Scans to label", _LEAD.format(label, adding_command(store, out))
        return write_sheet(store, table, scans["path"][table.index].to_dict(), words, folder)


def run_select(out: Location, **arguments: Any) -> None:
    select(out=out, **arguments)
    print(local_path(out) / PAGE)
