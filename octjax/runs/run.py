"""A run on disk.

config.json          the resolved config, with versions and the store's fingerprint
trained_on.parquet   the cohort, patient and pixel hashes of every scan that it learnt from
metrics.jsonl        a row per logged step; tensorboard/ has the same
checkpoints/         the whole training state
encoder.safetensors  the encoder and its preprocessing, as of the newest checkpoint

An evaluation has the first two, and results.csv, summary.json and report.html with the tables beside them.
So has a federated study, and under models/ a run for each model that it trained.
Both have labels.parquet, with digests of the labels that they used.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from octjax.errors import InputError
from octjax.files import local_path
from octjax.runs import notebook
from octjax.spreadsheets import read_csv

FORMAT_VERSION = 1


def infer_kind(config: Mapping[str, Any]) -> str:
    """Returns the kind of run that a config or record is. Those of the first release do not name it."""
    by_method = {"supervised": "supervised", "unet": "segmentation", "evaluation": "evaluation"}
    if "study" in config and config.get("kind") in (None, "supervised"):
        return "study"
    return config.get("kind") or by_method.get(config.get("method", ""), "pretraining")


@dataclass(frozen=True)
class Run:
    """What `pretrain`, `train`, `federate` and `evaluate` return. It can stand wherever its path can."""

    path: Path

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
    MODELS: ClassVar[str] = "models"

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", local_path(self.path))

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @property
    def record(self) -> dict[str, Any]:
        """The contents of `config.json`."""
        try:
            record = json.loads((self.path / self.RECORD).read_text(encoding="utf-8"))
            version = record["octjax"]["format_version"]
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.path} is not a run: its {self.RECORD} is missing, damaged or another program's."
            ) from error
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has run format {version}, but this octjax reads formats up to "
                f"{FORMAT_VERSION}. Upgrade octjax to open it."
            )
        return record | {"kind": infer_kind(record)}

    @property
    def metrics(self) -> pd.DataFrame:
        return pd.DataFrame(self.logged_rows())

    @property
    def results(self) -> pd.DataFrame:
        """An evaluation's or a study's measurements, a row each."""
        if not (self.path / self.RESULTS).exists():
            raise InputError(
                f"{self.path} has no {self.RESULTS}, which a finished evaluation or study writes. "
                "What training logged is in `metrics`."
            )
        return read_csv(self.path / self.RESULTS)

    @property
    def is_study(self) -> bool:
        return self.record["kind"] == "study"

    @property
    def at_sites(self) -> bool:
        """Whether it is a consortium's, so that only the sites know whom it learnt from."""
        return "consortium" in self.record

    @property
    def federation(self) -> str:
        """Says how the run was federated. It is empty unless several sites trained."""
        sites = len((record := self.record).get("sites_scans_steps", ()))
        return f"by {record['federation']['algorithm']} over {sites} sites" if sites > 1 else ""

    @property
    def step(self) -> int:
        """The last step that was logged."""
        return max((row["step"] for row in self.logged_rows()), default=0)

    def logged_rows(self) -> list[dict[str, Any]]:
        path = self.path / self.METRICS
        # What follows the last newline is empty, or a row that a kill cut short.
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def has_results(self) -> bool:
        """Whether there is anything that another run in this folder would destroy."""
        checkpointed = any(step.name.isdigit() for step in (self.path / self.CHECKPOINTS).glob("*"))
        results = self.ENCODER, self.RESULTS, self.MODELS
        return checkpointed or any((self.path / name).exists() for name in results)

    def _repr_html_(self) -> str:
        files = (self.path / name for name in (self.REPORT, self.TABLE, self.PAIRS))
        facts = notebook.facts(self.record, self.step, self.federation)
        return notebook.card(f"Run {self.path}", facts, self.logged_rows(), *files)
