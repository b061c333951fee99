"""A whole consortium on one computer: a process for the coordinator and for each site, on loopback."""

import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from octjax.commands.demo import claim_folder
from octjax.commands.prepare import prepare
from octjax.commands.simulate import simulate
from octjax.common.files import Location, local_path
from octjax.common.spreadsheets import read_csv
from octjax.errors import TrainingError
from octjax.federation.network.flare import flare
from octjax.federation.network.kits import COORDINATOR, ORGANISER, init
from octjax.federation.network.organiser import status, submit
from octjax.storage.run import Run
from octjax.storage.store import is_store
from octjax.training.config.loading import load_config

logger = logging.getLogger(__name__)

START_SECONDS = 180
LABEL = "stage=late:healthy,early,intermediate"
SIZES = {
    "small": (450, (104, 128), {"steps": 300, "rounds": 10, "batch_size": 32}),
    "smoke": (150, (32, 40), {}),
}


@dataclass(eq=False)
class LocalConsortium:
    """Each party's output goes to NAME.log in `folder`."""

    folder: Path
    flags: Mapping[str, Sequence[object]]
    """Each site's flags for `join`."""
    processes: dict[str, subprocess.Popen] = field(default_factory=dict)

    def kit(self, name: str = ORGANISER) -> Path:
        return self.folder / "kits" / name

    def start(self, name: str) -> None:
        command = ["serve"] if name == COORDINATOR else ["join", *map(str, self.flags[name])]
        # The parties share this computer, so none may take all of a GPU's memory.
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        with (self.folder / f"{name}.log").open("ab") as log:
            line = [sys.executable, "-m", "octjax", "consortium", *command, "--kit", str(self.kit(name))]
            self.processes[name] = subprocess.Popen(line, stdout=log, stderr=log, env=environment)

    def wait_for_all(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            if ended := [name for name, process in self.processes.items() if process.poll() is not None]:
                raise TrainingError(f"{ended[0]} has ended. {self.folder / ended[0]}.log says why.")
            with suppress(ConnectionError):
                if not status(self.kit()).absent:
                    return
            time.sleep(0.5)
        raise TrainingError(
            f"The sites did not all join within {START_SECONDS} s. Their logs are in {self.folder}."
        )


@contextmanager
def running(folder: Path, flags: Mapping[str, Sequence[object]]) -> Iterator[LocalConsortium]:
    """Makes kits unless the folder has them, starts every party, and ends them all afterwards."""
    consortium = LocalConsortium(folder, flags)
    if not consortium.kit().exists():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        init(list(flags), f"127.0.0.1:{port}", folder / "kits")
    try:
        for name in (COORDINATOR, *flags):
            consortium.start(name)
        consortium.wait_for_all()
        yield consortium
    finally:
        for process in consortium.processes.values():
            process.kill()  # each is made to survive that
            process.wait()


def demo(workdir: Location = "octjax-consortium", size: str = "small") -> tuple[Run, Run]:
    """Trains across three simulated hospitals and tests at each. Returns the run and the test's results."""
    flare("fuel.f3.message")  # refuses at once if the extra is missing
    folder, (patients, pixels, overrides) = (
        claim_folder(local_path(workdir), f"consortium {size}"),
        SIZES[size],
    )

    logger.info(f"[1/4] Simulating {patients} patients at three hospitals, each with a store of its own")
    if not (manifest := folder / "cohort" / "manifest.csv").exists():
        simulate("oct", manifest.parent, patients=patients, size=pixels)
    flags = {}
    for site, scans in read_csv(manifest).groupby("site"):
        if not is_store(store := folder / "stores" / str(site)):
            scans[["path", "patient_id", "eye", "date", "simulated", "stage"]].to_csv(
                own := manifest.with_stem(str(site)), index=False
            )
            prepare(own, store, size=pixels, split="50/25/25", stratify="stage")
        flags[str(site)] = ["--data", store, "--label", "stage", "--min-patients", 3]

    logger.info("[2/4] Making kits, and starting the coordinator and the three sites")
    with running(folder, flags) as consortium:
        logger.info("[3/4] Learning to tell late AMD from the earlier stages")
        config = load_config(f"supervised:{size}", overrides)
        run = submit(consortium.kit(), folder / "run", config=config, label=LABEL)
        logger.info("[4/4] Testing the model on each hospital's own test patients")
        return run, submit(consortium.kit(), folder / "test", model=run)
