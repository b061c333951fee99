"""`octjax train`: fine-tunes an encoder on a label, or trains one from scratch."""

from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from octjax.commands.score_outlines import score_test_patients
from octjax.common.files import Location
from octjax.storage.run import Run
from octjax.storage.store import Store, open_store
from octjax.training.config.resuming import spec_for
from octjax.training.tasks.central import train_to_best
from octjax.training.tasks.planning import plan_task, with_codes
from octjax.training.tasks.supervised import SupervisedTask


def train(
    config: ConfigDict | str,
    store: Store | Location,
    workdir: Location,
    *,
    label: str = "",
    codes: str | Sequence[str] = (),
) -> Run:
    """Trains an encoder and a linear head on one task, or a U-Net; or resumes the run in `workdir`.

    `label` and `codes` are written as for their flags, and `label` takes the place of the config's task. The
    result is the step that does best on validation. A U-Net is then scored on the test patients.
    """
    spec = with_codes(spec_for(Path(workdir), config, "train"), label, codes, Path(workdir))
    task = plan_task(spec, open_store(store), label)
    run = train_to_best(task, Path(workdir))
    if isinstance(task, SupervisedTask):
        task.add_reference(run, task.rows("train"), task.rows("val"))
    elif task.spec.kind == "segmentation":
        score_test_patients(run, task.store)
    return run
