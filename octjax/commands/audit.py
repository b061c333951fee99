"""`octjax audit`: the labels that are most likely wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.files import Location, local_path, tidy_on_sigterm
from octjax.common.ranges import is_count
from octjax.errors import BadOption, InputError
from octjax.evaluation.choices import resolve_tasks
from octjax.evaluation.labelling import (
    FOLDS,
    audit_folds,
    chances_out_of_fold,
    directions,
    values_out_of_fold,
)
from octjax.evaluation.probes.unlabelled import eye_codes
from octjax.inference.encoder import Encoder
from octjax.inference.feature_cache import FeatureCache
from octjax.inference.load import load_encoder
from octjax.ingest.staging import staged_folder
from octjax.reporting.sheets import PAGE, adding_command, write_sheet
from octjax.runtime.compilations import keep_compilations
from octjax.storage.derived import Formula
from octjax.storage.outputs import check_output_folder
from octjax.storage.store import Store, open_store
from octjax.storage.task import Task
from octjax.targets.codes import decoded
from octjax.targets.kinds import read_labels

SHOWN = 100
_LEAD = (
    "The labels come in order of doubt, by probes that never saw the scan's patient. A doubt is no proof, "
    "and rare classes get more. Mending only the test labels that a model disputes flatters that model. "
    "Write any corrections in the sheet's column {}, and store them with: {}"
)


@tidy_on_sigterm()
def audit(
    encoder: Encoder | Location,
    store: Store | Location,
    out: Location,
    *,
    label: str,
    codes: str | Sequence[str] = (),
    seed: int = 0,
) -> pd.DataFrame:
    """Lists the labels that are most likely wrong.

    It writes a sheet of all labelled scans in order of doubt, and a page with the first hundred.

    Args:
        encoder (--encoder ENCODER): One that has not learnt from these labels, such as a run of `adapt`.
        out (--out DIR): A new or empty folder.
        label (--label COLUMN): Of classes, or of a measurement.
        seed (--seed S): It deals the patients into folds.

    Returns:
        The sheet, with each scan's `given` and `suggested` label. Its `doubt` is one less the given class's
        probability, or a measurement's error. The label's own column is blank, for corrections.
    """
    if not is_count(seed, 0):
        raise BadOption(f"--seed takes a whole number, 0 or more, not {seed!r}.")
    check_output_folder(out := local_path(out), [encoder, store])
    [task] = resolve_tasks({label: Task.parse(label)}, store := open_store(store), (), codes).values()
    if Formula.parse(task.label):
        raise InputError(
            f"{label} is worked out, so it cannot be corrected. Audit {' and then '.join(task.columns)}.",
            "no-audit",
        )
    labels = read_labels(task, decoded(store, task.codes))
    target, rows = labels.target, np.flatnonzero(labels.known)
    if task.is_forecast or not (target.class_names or labels.targets.shape[1] == 1):
        raise InputError(f"audit takes classes or one measurement, unlike {label}.", "no-audit")
    if (patients := store.scans["group_id"][rows].nunique()) < FOLDS:
        raise InputError(f"An audit needs the labels of {FOLDS} patients, not {patients}.", "few-patients")
    folds = audit_folds(labels, store.scans, rows, seed)
    with staged_folder(out, "sheet") as folder:
        keep_compilations()
        features = directions(FeatureCache(store, None).plain(load_encoder(encoder)))[rows]
        given: Any
        if target.class_names:
            chances = chances_out_of_fold(
                features, classes := labels.codes(rows), folds, eye_codes(store.scans)[rows]
            )
            given, suggested = np.array(target.class_names)[[classes, chances.argmax(axis=1)]]
            doubt = 1 - chances[np.arange(len(rows)), classes]
        else:
            given = labels.targets[rows, 0].astype(float)
            doubt = abs(given - (suggested := values_out_of_fold(features, given, folds)))
        table = pd.DataFrame({"given": given, "suggested": suggested, "doubt": doubt}, rows)
        table = table.sort_values("doubt", ascending=False, kind="stable").round(
            {"given": 4, "suggested": 4, "doubt": 8}
        )
        captions = {
            row: f"{store.scans['path'][row]} is labelled {given}, and looks like {suggested}"
            for row, given, suggested, _ in table[:SHOWN].itertuples()
        }
        lead = _LEAD.format(
            task.label, adding_command(store, out, "--keep-labels", task.label, "--overwrite")
        )
        table = table.reindex(columns=table.columns.union([task.label], sort=False))
        return write_sheet(store, table, captions, ("Labels to look at again", lead), folder)


def run_audit(out: Location, **arguments: Any) -> None:
    audit(out=out, **arguments)
    print(local_path(out) / PAGE)
