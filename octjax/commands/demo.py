"""`octjax demo`: the public functions in turn, from a simulated cohort to one report.

`simulate` here is `octjax.simulate`, and so on. Every setting was chosen on validation patients.
"""

import json
import logging
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from octjax.commands.evaluate import evaluate
from octjax.commands.federate import federate
from octjax.commands.prepare import prepare
from octjax.commands.pretrain import pretrain
from octjax.commands.report import report
from octjax.commands.simulate import simulate
from octjax.common.files import Location, local_path, write_whole
from octjax.errors import InputError
from octjax.reporting.overview import text_overview
from octjax.storage.run import Run
from octjax.storage.store import Store, open_store
from octjax.training.config.loading import load_config

logger = logging.getLogger(__name__)

MARKER_FILE = "octjax-demo.json"
# Each size starts from the bundled configs of that size, and "small" shortens them further.
SIZES: dict[str, dict[str, Any]] = {
    "small": {
        "patients": 800,
        "pixels": (104, 128),  # what the small configs would reduce larger scans to
        "pretraining": {"steps": 600},
        "trial_patients": 300,
        "forecasting": {"steps": 400},
        "staging": {"subsets.sizes": (20, 50, 100, 300, 1_000), "subsets.seeds": 3},
        "study": {"rounds": 10, "batch_size": 16, "input_size": (52, 64)},
    },
    "smoke": {"patients": 120, "trial_patients": 50, "pixels": (32, 40)}
    | {part: {} for part in ("pretraining", "forecasting", "staging", "study")},
}
SPLIT = "45/15/40"  # few eyes convert, so a forecast needs many test patients
# Lu et al.'s study, with one seed, and with views that keep a B-scan upright.
STUDY = {
    "study.seeds": 1,
    "federation.local_epochs": 1,
    "federation.weighting": "size",
    "optimizer.cosine": True,
    "views.rotation_degrees": 10.0,
    "views.vertical_flip_probability": 0.0,
}
CLOSING = """
These scans are simulated, so the figures say nothing about real eyes.{smoke}

Scores on test patients, with 95% intervals. Each model was trained once.

{overview}

The report: {report}

For your own scans, list their path, patient_id, eye, date and diagnosis in visits.csv. Then:

  {octjax} prepare visits.csv --out store
  {octjax} pretrain --config simclr_me:small --data store --workdir run
  {octjax} evaluate --config label_efficiency:small --data store --workdir comparison \\
      --label diagnosis --encoder random=random:resnet_small mine=run"""


def demo(workdir: Location = "octjax-demo", size: str = "small") -> tuple[list[Run], Path]:
    """Start here: goes from a simulated cohort to one report, in minutes on a CPU.

    It simulates a cohort, pretrains an encoder, compares it with an untrained one, forecasts conversion,
    federates, and writes one report. It downloads nothing. The same command again resumes it.

    Args:
        workdir (--workdir DIR): A new or empty folder, or an earlier demo's.
        size: One of the `SIZES`.

    Returns:
        The runs that have scores, and the path of their report.
    """
    folder, settings = claim_folder(local_path(workdir), size), SIZES[size]

    logger.info(f"[1/6] Simulating OCT scans of {settings['patients']} patients at three sites")
    store = _cohort(folder / "cohort", folder / "store", settings["patients"], settings["pixels"])

    logger.info("[2/6] Pretraining without labels, on visits of one eye (SimCLR-ME)")
    config = load_config(f"simclr_me:{size}", settings["pretraining"])
    pretrained = pretrain(config, store, folder / "pretrained")
    logger.info("For comparison, the same network is left untrained.")
    config.steps = 0
    encoders = {"untrained": pretrain(config, store, folder / "untrained"), "pretrained": pretrained}

    logger.info("[3/6] Staging macular degeneration (AMD) with few labels, untrained against pretrained")
    cache = {"cache": str(folder / "features")}
    config = load_config(f"amd_tasks:{size}", settings["staging"] | cache)
    config.tasks = {
        "Early AMD against healthy": config.tasks.early_vs_healthy,
        "Late against early AMD": config.tasks.late_vs_early,
    }
    staging = evaluate(config, store, folder / "staging", encoders=encoders)

    logger.info(
        f"[4/6] Forecasting conversion to wet AMD with TC, in a trial of {settings['trial_patients']} "
        "patients"
    )
    trial = _cohort(
        folder / "trial", folder / "trial-store", settings["trial_patients"], settings["pixels"], "trial"
    )
    config = load_config(f"tc:{size}", settings["forecasting"])
    encoders = {"untrained": encoders["untrained"], "TC": pretrain(config, trial, folder / "tc")}
    config = load_config(f"conversion:{size}", cache | {"synthesis_days": None})
    config.tasks = {"Time to conversion": {"label": "conversion_date", "kind": "time"}}
    conversion = evaluate(config, trial, folder / "forecast", encoders=encoders)

    # These start from scratch: the pretrained encoder has seen all sites, so no model would be truly local.
    logger.info("[5/6] Telling wet from dry AMD: federated, central, and at each site alone")
    logger.info("One step is compiled first, and serves every model.")
    config = load_config(f"rop_study:{size}", STUDY | settings["study"])
    study = federate(config, store, folder / "federation", label="late_type=wet:dry")

    logger.info("[6/6] Writing the report")
    runs = [staging, conversion, study]
    return runs, report(runs, folder / Run.REPORT)


def run_demo(smoke: bool = False, **arguments: Any) -> None:
    runs, page = demo(size="smoke" if smoke else "small", **arguments)
    luck = " With --smoke, they are also luck." * smoke
    print(CLOSING.format(smoke=luck, overview=text_overview(runs), report=page, octjax=_program()))


def _program() -> str:
    """Returns the command that starts octjax. After `make demo`, plain `octjax` is not on the PATH."""
    if shutil.which("octjax"):
        return "octjax"
    script = sys.argv[0]
    return shlex.join([script] if Path(script).stem == "octjax" else [sys.executable, "-m", "octjax"])


def _cohort(
    scans: Path, store: Path, patients: int, pixels: tuple[int, int], scenario: str = "clinic"
) -> Store:
    """Simulates and prepares the cohort, skipping what exists: each folder appears whole or not at all."""
    manifest = scans / "manifest.csv"
    if store.exists():
        return open_store(store)
    if not manifest.exists():
        simulate("oct", manifest.parent, patients=patients, size=pixels, scenario=scenario)
    return prepare(manifest, store, size=pixels, split=SPLIT)


def claim_folder(folder: Path, size: str) -> Path:
    """Marks a new or empty folder as the demo's. Any other folder must already hold a demo of this size."""
    mark = json.dumps({"size": size}).encode()
    try:
        if (folder / MARKER_FILE).is_file():
            if (folder / MARKER_FILE).read_bytes() != mark:
                raise InputError(
                    f"{folder} holds a demo of another size. Add or leave out --smoke to resume it, or "
                    "choose another --workdir.",
                    "other-run",
                )
        elif folder.exists() and (folder.is_file() or any(path.name[0] != "." for path in folder.iterdir())):
            raise InputError(
                f"{folder} exists and is not a demo. Choose a new or empty folder as --workdir.", "out-taken"
            )
        else:
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(folder / MARKER_FILE, mark)
    except OSError as error:
        raise InputError(
            f"Cannot write {folder}: {error.strerror}. Choose another --workdir.", "unwritable"
        ) from None
    return folder
