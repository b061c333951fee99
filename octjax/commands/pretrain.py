"""`octjax pretrain`: from a config and a store to a run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from octjax.common.files import Location
from octjax.data.pairs import PairRule
from octjax.evaluation.probes.monitor import monitor_for
from octjax.evaluation.scoring.options import as_names
from octjax.storage.resume import claim
from octjax.storage.run import Run
from octjax.storage.store import Store, open_store
from octjax.training.config.resuming import spec_for
from octjax.training.loop import Callback
from octjax.training.objectives.base import Objective
from octjax.training.step import State
from octjax.training.tasks.central import Central
from octjax.training.tasks.pretraining import PretrainingTask, supplied, without_labelled


def pretrain(
    config: ConfigDict | str,
    store: Store | Location,
    workdir: Location,
    *,
    exclude_labelled: str | Sequence[str] = (),
    objective: Objective | None = None,
    pairs: PairRule | None = None,
) -> Run:
    """Trains an encoder without labels, on the store's train split.

    Args:
        exclude_labelled (--exclude-labelled COLUMN...): Keeps out every patient who has such a label, so that
            `evaluate --cross-validate` can test them all. It takes what `evaluate --label` does.

    Returns:
        The run.
    """
    spec, store = spec_for(Path(workdir), config, "pretrain", objective, pairs), open_store(store)
    store = without_labelled(store, labels) if (labels := as_names(exclude_labelled)) else store
    task, mesh, loader, _ = central = Central.plan(PretrainingTask.plan(spec, store))

    callbacks = []
    if spec.validate_every:
        validation = task.loader("val", mesh)

        def validate(step: int, state: State) -> dict[str, float]:
            return {"validation_score": task.mean_score(state.weights, state.key, validation)}

        callbacks.append(Callback(spec.validate_every, validate))
    if monitor := monitor_for(task):
        every = spec.monitor.every or spec.checkpoint_every
        callbacks.append(Callback(every, lambda _, state: monitor(state.weights)))

    record, seen = task.record(loader.rows), task.initial.seen(store, loader.rows)
    record |= {"exclude_labelled": labels} if labels else {}
    with claim(Path(workdir), record, store, seen, supplied(task.model, objective, pairs)) as run:

        def save(step: int, state: State) -> None:
            task.save(run, state.weights, central.position(step), None)

        central.fit(run, callbacks, on_checkpoint=save)
    return run


def run_pretrain(**arguments: Any) -> None:
    print(pretrain(**arguments).path)
