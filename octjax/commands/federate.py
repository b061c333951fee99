"""`octjax federate`: any training config, learnt across sites whose scans never meet."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from octjax.commands.train import simulate_sites
from octjax.common.files import Location
from octjax.data.pairs import PairRule
from octjax.errors import BadOption
from octjax.federation.study.plan import StudyPlan
from octjax.federation.study.training import run_study
from octjax.reporting.page import write_report
from octjax.reporting.text import text_table
from octjax.runtime.compilations import keep_compilations
from octjax.runtime.devices import DataMesh
from octjax.storage.run import Run
from octjax.storage.store import Store, open_store
from octjax.training.config.resuming import spec_for
from octjax.training.objectives.base import Objective
from octjax.training.tasks.planning import plan_task, with_codes, with_unit
from octjax.training.tasks.pretraining import supplied


def federate(
    config: ConfigDict | str,
    store: Store | Location,
    workdir: Location,
    *,
    label: str | Sequence[str] = (),
    codes: str | Sequence[str] = (),
    unit: str = "",
    pooling: str = "",
    objective: Objective | None = None,
    pairs: PairRule | None = None,
) -> Run:
    """Trains across a store's sites, or studies what each would gain.

    It runs any config of `pretrain` or `train`. The config rop_study compares federated, central and local
    training, and writes a report.

    Args:
        label (--label COLUMN...): What to predict, written as for `train`. A study takes the reference label,
            and then any that the clinics gave.
        unit (--unit {scan,visit,eye,patient}): What gets one answer. By default, it is the config's `unit`.
        pooling (--pooling {attention,max,mean,features}): How a unit's slices give that answer.

    Returns:
        The run, which is one that the central command could have written, or a study.
    """
    spec, store = spec_for(Path(workdir), config, "federate", objective, pairs), open_store(store)
    labels = list(filter(None, [label] if isinstance(label, str) else label))
    spec = with_unit(with_codes(spec, "".join(labels[:1]), codes, Path(workdir)), unit, pooling)
    keep_compilations()
    if spec.kind == "study":
        return run_study(StudyPlan.make(spec, store, labels, DataMesh()), Path(workdir), write_report)
    if len(labels) > 1:
        raise BadOption("Only a study takes more than one --label.")
    task = plan_task(spec, store, *labels)
    return simulate_sites(task, DataMesh(), Path(workdir), supplied(task.model, objective, pairs))


def run_federate(**arguments: Any) -> None:
    run = federate(**arguments)
    print(f"{text_table(run)}\n{run.path / run.REPORT}" if run.is_study else run.path)
