"""What has been spent: a site's ledger of all its jobs, and the noisy sums that are never drawn again."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import ClassVar

import numpy as np
from pydantic import BaseModel

from octjax.common.files import write_whole
from octjax.common.hosts import by_leader
from octjax.common.wording import counted
from octjax.errors import InputError
from octjax.privacy.accounting import Mechanism, epsilon_of
from octjax.privacy.budget import Budget, rounded_up

DELTA = 1e-5
"""A site counts at this δ, whatever a job's is."""


class Entry(BaseModel):
    title: str
    began: date
    sites: int = 1
    spent: dict[str, Mechanism] | None = None
    """By the name of the sum, with the releases made so far. It is None for a job without privacy."""


class _File(BaseModel):
    format_version: int = 1
    jobs: dict[str, Entry] = {}


class Ledger:
    """A JSON file in a site's kit. It takes every patient of the site to be in every job."""

    FILE: ClassVar[str] = "ledger.json"

    def __init__(self, kit: Path) -> None:
        self.path = kit / self.FILE
        try:
            self._file = _File.model_validate_json(self.path.read_bytes()) if self.path.exists() else _File()
        except ValueError:
            raise InputError(
                f"{self.path} is damaged, so this site cannot tell what its patients have spent. Restore it "
                "from a copy. The kit's sent.jsonl lists all that was sent.",
                "damaged-kit",
            ) from None

    def epsilon(self, trusting: bool, job: str = "", budget: Budget | None = None) -> float:
        """Returns what all private jobs have spent, or will have once the `job` has used its `budget`."""
        spent = [
            one.share(1 if trusting else entry.sites)
            for name, entry in self._file.jobs.items()
            for one in (entry.spent or {}).values()
            if name != job
        ]
        return epsilon_of(spent + (budget.spent(trusting) if budget else []), DELTA)

    def begin(self, job: str, title: str, budget: Budget | None) -> None:
        """Lists a job, unless it is listed already."""
        if job not in self._file.jobs:
            nothing = {n: replace(x, releases=0) for n, x in budget.mechanisms.items()} if budget else None
            sites = budget.sites if budget else 1
            self._file.jobs[job] = Entry(title=title, began=date.today(), sites=sites, spent=nothing)
            self._write()

    def charge(self, job: str, budget: Budget, name: str, number: int) -> bool:
        """Counts a job's sums of this name up to this `number`. It returns False if that one was counted."""
        spent, planned = self._file.jobs[job].spent or {}, budget.mechanisms[name]
        if name not in spent or spent[name] != replace(planned, releases=min(spent[name].releases, number)):
            return False
        spent[name] = replace(planned, releases=number + 1)
        self._write()
        return True

    def __str__(self) -> str:
        private = sum(entry.spent is not None for entry in self._file.jobs.values())
        others = len(self._file.jobs) - private
        trusting, alone = (rounded_up(self.epsilon(x)) for x in (True, False))
        return (
            f"ε = {trusting:g} in {counted(private, 'private job')}, or {alone:g} without trust in the "
            f"other sites, at δ = {DELTA:g}"
        ) + f"; no ε bounds {counted(others, 'other job')}" * bool(others)

    def _write(self) -> None:
        write_whole(self.path, self._file.model_dump_json(indent=2).encode())


@dataclass(frozen=True)
class Released:
    """A folder of noisy sums. One that is needed again is read back, as new noise would spend ε twice."""

    folder: Path
    kept: int
    """Of each name. The files of earlier ones are emptied."""

    def once(self, name: str, number: int, draw: Callable[[], np.ndarray]) -> np.ndarray | None:
        """Returns the sum as it was first drawn, or None if that is no longer kept."""
        path, old = (self.folder / f"{name}-{n}.npz" for n in (number, number - self.kept))
        if (content := by_leader(lambda: path.read_bytes() if path.exists() else None)) is not None:
            try:
                return np.load(io.BytesIO(content))["sum"]  # A zip file has a CRC.
            except Exception:
                return None

        def keep() -> None:
            self.folder.mkdir(exist_ok=True)
            np.savez(file := io.BytesIO(), sum=total)
            write_whole(path, file.getvalue())
            if old.exists():
                write_whole(old, b"")

        total = draw()
        by_leader(keep)
        return total
