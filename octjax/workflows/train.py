"""`octjax train`: fine-tunes an encoder on a label, or trains one from scratch."""

from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from octjax.config.resuming import spec_for
from octjax.data.store import Store, open_store
from octjax.files import Location
from octjax.runs.run import Run
from octjax.tasks.central import train_to_best
from octjax.tasks.planning import plan_task, with_codes
from octjax.tasks.supervised import SupervisedTask
from octjax.workflows.score_outlines import score_test_patients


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
