"""A whole consortium on one computer: a process for the coordinator and for each site, on loopback."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from octjax.errors import TrainingError
from octjax.federation.network.kits import COORDINATOR, ORGANISER, Kit, init
from octjax.federation.network.organiser import status

START_SECONDS = 180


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
                raise TrainingError(
                    f"{ended[0]} has ended. {self.folder / ended[0]}.log says why.", "party-lost"
                )
            with suppress(ConnectionError):
                if not status(Kit.open(self.kit())).absent:
                    return
            time.sleep(0.5)
        raise TrainingError(
            f"The sites did not all join within {START_SECONDS} s. Their logs are in {self.folder}.",
            "party-lost",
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
