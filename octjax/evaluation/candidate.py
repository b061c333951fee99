"""What is compared: an encoder, a trained model or a file of features, with all that is known of its past."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import pandas as pd

from octjax.common.files import local_path
from octjax.errors import InputError
from octjax.evaluation.sources import locate, places
from octjax.inference.encoder import Encoder
from octjax.inference.load import load_encoder, run_of
from octjax.storage.learnt_from import seen_by
from octjax.storage.run import Run
from octjax.training.tasks.predictor import FILE, Predictor, digest, read_predictors

Source = str | os.PathLike[str] | Encoder


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    member: int
    """Counts the sources that share a name."""
    source: str | None
    """None for an encoder that was passed in memory."""
    encoder: Encoder | None
    """None for a file of features."""
    run: Run | None

    @classmethod
    def load(cls, name: str, member: int, source: Source, precision: str = "float32") -> "Candidate":
        if isinstance(source, Encoder):
            return cls(name, member, None, source, None)
        text = locate(source)
        if text.endswith(".npz"):
            if not local_path(text).is_file():
                raise InputError(f"{text} does not exist. Write features there, as `octjax embed` does.")
            return cls(name, member, text, None, None)
        return cls(name, member, text, load_encoder(text, precision=precision), run_of(text))

    def seen(self) -> pd.DataFrame | None:
        return None if self.at_sites else self.run and seen_by(self.run)

    @property
    def at_sites(self) -> bool:
        return bool(self.run and self.run.at_sites)

    @property
    def untrained(self) -> bool:
        return (self.source or "").startswith("random:")

    @property
    def has_unknown_past(self) -> bool:
        """Whether it, or the weights that it started from, learnt from scans that no run lists."""
        return (
            bool(self.at_sites or (self.encoder and self.encoder.origin)) if self.run else not self.untrained
        )

    def describe(self) -> dict[str, Any]:
        """Returns its row in the report, which names no path."""
        origin = self.encoder and self.encoder.origin
        if self.untrained:
            kind, overlap = "untrained", "nothing to check"
        elif self.run:
            record = self.run.info
            pairs = f" on {record.pairs['rule']} pairs" if record.pairs else ""
            method = "a user's method" if record.supplied else f"{record.method}{pairs}"
            kind = f"{method}, {self.run.step:,} of {record.steps:,} steps, seed {record.seed}"
            kind += ", from pretrained weights" if origin else ""
            overlap = "checked; overlap unchecked for the weights it started from" if origin else "checked"
            overlap = "overlap unchecked; it can be checked only at the sites" if self.at_sites else overlap
        else:
            kind, overlap = (
                "pretrained weights" if self.encoder else "features from a file",
                "overlap unchecked",
            )
        return {
            "name": self.name,
            "kind": f"{kind} ({origin})" if origin else kind,
            "network": repr(self.encoder).removeprefix("Encoder(").removesuffix(")") if self.encoder else "",
            "overlap": overlap,
            "log": self.run.logged_rows() if self.run else [],
        }


@dataclass(frozen=True, eq=False)
class Trained:
    """A run of `octjax train`: an encoder with a head of its own."""

    candidate: Candidate
    predictor: Predictor
    seed: int
    training: str

    @classmethod
    def load(cls, name: str, source: str | os.PathLike[str], precision: str) -> "Trained":
        run = Run(Path(locate(source)))
        if (record := run.info).kind != "supervised":
            raise InputError(f"{source} is not a run of `octjax train`. Give other encoders with --encoder.")
        [predictor] = read_predictors(run.path)
        candidate = Candidate(name, 0, str(run.path), encoder_of(predictor, run, precision), run)
        training = "fine-tuned" if record.start_from else "from scratch"
        return cls(candidate, predictor, record.seed, training)


def best_on_validation(models: Sequence[Trained]) -> list[Trained]:
    """Returns the best of each group of runs with one task, number of labels and seed."""
    groups = defaultdict(list)
    for model in models:
        groups[model.predictor.task, model.predictor.head.labels, model.seed].append(model)
    return [max(group, key=lambda model: model.predictor.score.signed) for group in groups.values()]


def encoder_of(predictor: Predictor, run: Run, precision: str) -> Encoder:
    """Returns the very encoder that a predictor was fitted to."""
    return cast(Encoder, candidate_of(predictor, run, precision).encoder)


def candidate_of(predictor: Predictor, run: Run, precision: str) -> Candidate:
    """Finds a predictor's encoder, with the run that it came from."""
    if predictor.digest is None:
        raise InputError(f"{predictor.encoder} was a file of features, so it cannot embed new scans.")
    if predictor.source is None and not (run.path / Run.ENCODER).exists():
        raise InputError(
            f"{predictor.encoder} was passed to `evaluate` in memory, so it cannot be found again. "
            "Evaluate it by its run or file."
        )
    found = [str(run.path)] if predictor.source is None else places(predictor.source, run)
    if not found:
        raise InputError(
            f"The encoder {predictor.encoder} was at {predictor.source}, which does not exist, and it has "
            f"not moved along with {run.path}. Put it back, or run `octjax evaluate` again with its new path."
        )
    refusals = []
    for source in found:
        try:
            if digest(encoder := load_encoder(source, precision=precision)) == predictor.digest:
                return Candidate(predictor.encoder, 0, source, encoder, run_of(source))
            message = (
                f"{source} is no longer the encoder that {run.path / FILE} was fitted to. Restore it, or "
                "run the command that made this run again."
            )
            refusals.append(InputError(message))
        except InputError as error:
            refusals.append(error)
    raise refusals[0]
