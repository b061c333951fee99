"""A run on disk.

config.json          the resolved config, with versions and the store's fingerprint
trained_on.parquet   the cohort, patient and pixel hashes of every scan that it learnt from
metrics.jsonl        a row per logged step; tensorboard/ has the same
checkpoints/         the whole training state
encoder.safetensors  the encoder and its preprocessing, as of the newest checkpoint
noisy_sums/          a private run's latest, which it reads back if it resumes

An evaluation has the first two, and results.csv, summary.json and report.html with the tables beside them.
So has a federated study, and under models/ a run for each model that it trained.
Both have labels.parquet, with digests of the labels that they used.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from octjax.common.files import local_path, write_whole
from octjax.common.spreadsheets import as_csv
from octjax.errors import InputError
from octjax.storage import notebook
from octjax.storage.migrations.results import read_table
from octjax.storage.migrations.run import from_format_1
from octjax.storage.run_record import FORMAT_VERSION, RunRecord


@dataclass(frozen=True)
class Run:
    """What `pretrain`, `train`, `federate` and `evaluate` return. It can stand wherever its path can."""

    path: Path
    """The run's folder."""

    RECORD: ClassVar[str] = "config.json"
    TRAINED_ON: ClassVar[str] = "trained_on.parquet"
    METRICS: ClassVar[str] = "metrics.jsonl"
    CHECKPOINTS: ClassVar[str] = "checkpoints"
    ENCODER: ClassVar[str] = "encoder.safetensors"
    PAIRS: ClassVar[str] = "pairs.png"
    RESULTS: ClassVar[str] = "results.csv"
    LABELS: ClassVar[str] = "labels.parquet"
    TABLE: ClassVar[str] = "table.csv"
    SUMMARY: ClassVar[str] = "summary.json"
    REPORT: ClassVar[str] = "report.html"
    BOARD: ClassVar[str] = "tensorboard"
    RELEASED: ClassVar[str] = "noisy_sums"
    MODELS: ClassVar[str] = "models"

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", local_path(self.path))

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @property
    def record(self) -> dict[str, Any]:
        """The contents of `config.json`, in the present format. octjax itself reads `info`."""
        with self._refusing_damage():
            stored = self.stored_record()
            version = stored["octjax"]["format_version"]
            if version <= FORMAT_VERSION:
                return from_format_1(stored) if version == 1 else stored
        raise InputError(
            f"{self.path} has run format {version}, but this octjax reads formats up to "
            f"{FORMAT_VERSION}. Upgrade octjax to open it.",
            "later-format",
        )

    @property
    def info(self) -> RunRecord:
        record = self.record
        with self._refusing_damage():
            return RunRecord.model_validate(record | record["octjax"])

    def stored_record(self) -> dict[str, Any]:
        return json.loads((self.path / self.RECORD).read_text(encoding="utf-8"))

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.path} is not a run: its {self.RECORD} is missing, damaged or another program's.",
                "not-a-run",
            ) from error

    def begun(self) -> RunRecord | None:
        """Returns the record of a run that a command would go on with. One that saved nothing starts anew."""
        record = self.info if (self.path / self.RECORD).exists() else None
        return record if record and (self.has_results() or record.kind == "evaluation") else None

    @property
    def metrics(self) -> pd.DataFrame:
        """What training logged, with a row for each logged step."""
        return pd.DataFrame(self.logged_rows())

    @property
    def results(self) -> pd.DataFrame:
        """An evaluation's or a study's measurements, a row each."""
        if not (self.path / self.RESULTS).exists():
            raise InputError(
                f"{self.path} has no {self.RESULTS}, which a finished evaluation or study writes. "
                "What training logged is in `metrics`.",
                "unfinished-run",
            )
        return self.table("results")

    def table(self, name: str) -> pd.DataFrame:
        """Returns one of its tables in the present format, given the file's name without ".csv"."""
        with self.refusing_unfinished():
            return read_table(self.path, name)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        write_whole(self.path / f"{name}.csv", as_csv(table.drop(columns="draws", errors="ignore")))

    @contextmanager
    def refusing_unfinished(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, ValueError, KeyError) as error:
            why = str(error).partition("\n")[0]
            raise InputError(
                f"{self.path} is unfinished or damaged ({why}). Run its command again.", "damaged-run"
            ) from error

    @property
    def is_study(self) -> bool:
        return self.info.kind == "study"

    @property
    def at_sites(self) -> bool:
        """Whether it is a consortium's, so that only the sites know whom it learnt from."""
        return self.info.consortium is not None

    @property
    def federation(self) -> str:
        """Says how the run was federated. It is empty unless several sites trained."""
        sites = len((record := self.info).sites_scans_steps)
        algorithm = "sums of clipped gradients" if record.guarantee else record.federation.get("algorithm")
        return f"by {algorithm} over {sites} sites" if sites > 1 else ""

    def rounds_by_site(self) -> dict[str, list[int]]:
        """Returns the rounds in which each site's update was averaged, if the run was federated."""
        sites = [site for site, *_ in self.info.sites_scans_steps] if self.federation else []
        rows = self.logged_rows() if sites else []
        return {site: [x["round"] for x in rows if x.get(f"site/{site}/left_out") == 0] for site in sites}

    @property
    def step(self) -> int:
        """The last step that was logged."""
        return max((row["step"] for row in self.logged_rows()), default=0)

    def logged_rows(self) -> list[dict[str, Any]]:
        path = self.path / self.METRICS
        # What follows the last newline is empty, or a row that a kill cut short.
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def score_tables(self) -> list[Path]:
        """Returns where a run that scores test patients writes its predictions and its further tables."""
        scores = (record := self.info).kind in ("evaluation", "validation", "segmentation")
        names = ["predictions.csv"] * scores + ["classes.csv", "subgroups.csv"] * bool(record.tasks)
        return [self.path / name for name in names]

    def has_results(self) -> bool:
        """Whether there is anything that another run in this folder would destroy."""
        checkpointed = any(step.name.isdigit() for step in (self.path / self.CHECKPOINTS).glob("*"))
        results = self.ENCODER, self.RESULTS, self.MODELS, self.RELEASED
        return checkpointed or any((self.path / name).exists() for name in results)

    def _repr_html_(self) -> str:
        files = (self.path / name for name in (self.REPORT, self.TABLE, self.PAIRS))
        return notebook.run_card(f"Run {self.path}", self._facts(), self.logged_rows(), *files)

    def _facts(self) -> dict[str, str]:
        record = self.info
        facts = {"method": "federated study" if self.is_study else str(record.method)}
        facts["pairs"] = record.pairs["rule"] if record.pairs else ""
        for name, role in {"method": "objective", "pairs": "pairs"}.items():
            if role in record.supplied:  # the record has the code of a user's own class
                facts[name] = next(x for x in record.supplied[role] if x.startswith("class ")).split()[1]
        if record.steps is not None:
            facts["network"] = record.encoder["architecture"]
            facts["steps"] = f"{self.step:,} of {record.steps:,}"
        facts["federated"] = self.federation
        facts["cohort"] = record.store.cohort + ", simulated" * record.store.simulated
        return {name: text for name, text in facts.items() if text}
