"""A quick linear probe during pretraining, which sees validation patients and no others."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from octjax.data.pairs import LaterVisit
from octjax.errors import InputError
from octjax.evaluation.forecast_checks import ForecastMonitor
from octjax.inference.encoder import Encoder
from octjax.networks.heads import Forecaster
from octjax.storage.store import Store
from octjax.storage.task import Task
from octjax.targets.codes import NUMBERS, suspects
from octjax.targets.kinds import Labels, read_labels, resolve
from octjax.training.config.evaluation_spec import Sampling
from octjax.training.objectives.base import Weights
from octjax.training.tasks.base import TrainingTask
from octjax.training.tasks.pretraining import PretrainingTask
from octjax.training.tasks.subsets import Rows, draw_subsets, stratified_order

FOLDS = 4
MOST_SCANS = 2_000


def monitor_for(
    task: TrainingTask, allowed: Callable[[Rows, Labels | None], bool] = lambda rows, labels: True
) -> Callable[[Weights], dict[str, float]] | None:
    """Returns what logs the probe of `config.monitor.label` and the checks of a forecaster, if any.

    Each logs only if figures of its rows and labels are `allowed`.
    """
    if not isinstance(task, PretrainingTask):
        return None
    monitors: list[Monitor | ForecastMonitor] = []
    if task.spec.monitor.label:
        monitors.append(Monitor(task.spec.monitor.label, task.store, task.spec.seed))
    if isinstance(head := task.model.networks().get("forecaster"), Forecaster):
        monitors.append(ForecastMonitor(task.paired_store, LaterVisit(head.min_gap_days, head.max_gap_days)))

    def measure(weights: Weights) -> dict[str, float]:
        encoder = task.encoder(weights)
        logging = [monitor for monitor in monitors if allowed(*monitor.covered)]
        return {name: value for monitor in logging for name, value in monitor(encoder).items()}

    return measure if monitors else None


class Monitor:
    """Scores each validation scan by a ridge regression fitted to the patients of the other folds.

    The scans, folds and penalty never change, so two scores differ only by what the encoder has learnt.
    """

    def __init__(self, label: str, store: Store, seed: int) -> None:
        try:
            task = Task.parse(label)
            if task.label in store.scans:  # It only logs, so it leaves out what may be codes, and goes on.
                codes = [*suspects(store.scans[task.label], store.scans["patient_id"]), NUMBERS]
                task = replace(task, codes=(f"{task.label}={','.join(codes)}",))
            labels = read_labels(resolve(task, store), store)
        except InputError as error:
            raise InputError(f"config.monitor.label: {error}", error.code) from None
        rows = np.flatnonzero(labels.known & (store.scans["split"] == "val"))
        rows = np.sort(stratified_order(rows, labels.codes(rows), np.random.default_rng(seed))[:MOST_SCANS])
        self._labels, self.covered = labels.take(rows), (rows, labels)
        try:
            sampling = Sampling(sizes=(), max_size=len(rows), seeds=1, folds=FOLDS, validation_share=0.0)
            self._folds = draw_subsets(self._labels, store.scans.iloc[rows], sampling, seed)
        except InputError:
            raise InputError(
                f"config.monitor.label: the {len(rows):,} validation scans with the label {label} do not "
                f"make {FOLDS} folds of patients. Choose another label, or a larger val split.",
                "few-patients",
            ) from None
        self._images = store.images[rows]

    def __call__(self, encoder: Encoder) -> dict[str, float]:
        from sklearn.linear_model import Ridge  # scikit-learn takes a second to import
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        name = f"probe_{self._labels.target.metrics[0].name}"
        features = encoder.embed(self._images, quiet=True).astype(float)
        targets = self._labels.target.for_least_squares(self._labels.targets)
        if not np.isfinite(features).all():
            return {name: np.nan}
        outputs = np.empty(targets.shape)
        for fold in self._folds:
            known = np.ma.masked_invalid(targets[fold.train])
            mean = known.mean(axis=0).filled(known.mean())
            # A penalty that grows with the features means the same for any encoder.
            ridge = make_pipeline(StandardScaler(), Ridge(alpha=features.shape[1]))
            ridge.fit(features[fold.train], (known - mean).filled(0))
            predicted = ridge.predict(features[fold.validation]).reshape(len(fold.validation), -1)
            # Class frequencies stay out: what a fold lacks the others have, which would rank folds backwards.
            outputs[fold.validation] = predicted + mean * self._labels.target.continuous
        return {name: self._labels.score(np.arange(len(outputs)), outputs).value}
