"""All the encoders and trained models of a comparison, under their names."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from octjax.errors import InputError
from octjax.evaluation.candidate import Candidate, Source, Trained, best_on_validation
from octjax.evaluation.probes import covariates
from octjax.evaluation.probes.protocol import Protocol, check_geometry
from octjax.evaluation.sources import locate
from octjax.evaluation.starts import Starts
from octjax.inference.encoder import Encoder
from octjax.training.config.evaluation_spec import EvaluationSpec

Sources = Mapping[str, Source | Sequence[Source]]


class Frozen(NamedTuple):
    candidate: Candidate
    name: str
    synthesis_days: float | None


@dataclass(frozen=True, eq=False)
class Candidates:
    frozen: list[Frozen]
    trained: list[Trained]
    sources: dict[str, dict[int, str | None]]
    """All that was given, by name and in order."""
    versus: dict[str, str]
    """The row that another is set against: an encoder's start, or the clinical columns alone."""
    notes: list[str]

    @classmethod
    def load(
        cls, encoders: Sources, trained: Mapping[str, Any], spec: EvaluationSpec, with_covariates: bool
    ) -> "Candidates":
        """Adds each adapted encoder's start and, with `synthesis_days`, NAME-syn for each that forecasts."""
        synthesis_days, precision = spec.synthesis_days, spec.precision
        if not encoders and not trained:
            raise InputError("There is nothing to compare. Give an encoder, as in --encoder mine=RUN.")
        candidates = [
            Candidate.load(name, member, source, precision)
            for name, given in encoders.items()
            for member, source in enumerate(_listed(given))
        ]
        synthetic = [
            Frozen(candidate, f"{candidate.name}-syn", synthesis_days)
            for candidate in candidates
            if synthesis_days is not None and candidate.encoder and candidate.encoder.forecaster
        ]
        starts = Starts.find(candidates, spec.with_starts, precision)
        plain, added = (
            [Frozen(one, one.name, None) for one in group] for group in (candidates, starts.added)
        )
        names = [*encoders, *dict.fromkeys(row.name for row in synthetic), *(row.name for row in added)]
        combined = dict.fromkeys(map(covariates.combined_name, names * with_covariates), covariates.NAME)
        names += [*trained, *combined, *[covariates.NAME] * with_covariates]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"Two rows of the comparison would be named {twice[0]}. Rename one.")
        models = [
            best_on_validation([Trained.load(name, source, precision) for source in _listed(given)])
            for name, given in trained.items()
        ]
        sources = {
            name: {
                n: None if isinstance(one, Encoder) else locate(one) for n, one in enumerate(_listed(given))
            }
            for name, given in {**encoders, **trained}.items()
        }
        tested = [model for group in models for model in group]
        return cls(plain + synthetic + added, tested, sources, starts.versus | combined, starts.notes)

    @property
    def all(self) -> list[Candidate]:
        frozen = dict.fromkeys(row.candidate for row in self.frozen)
        return [*frozen, *(model.candidate for model in self.trained)]

    def baseline(self, chosen: str) -> str:
        """Returns the one chosen, or the first. An adapted encoder that is given alone has its start."""
        names = [*(row.name for row in self.frozen), *(model.candidate.name for model in self.trained)]
        if chosen and chosen not in names:
            raise InputError(f"config.baseline is one of {', '.join(dict.fromkeys(names))}, not {chosen!r}.")
        return chosen or (self.versus.get(names[0], names[0]) if len(self.sources) == 1 else names[0])

    def trained_by_task(self, protocols: Sequence[Protocol]) -> dict[tuple[str, Protocol], list[Trained]]:
        by_task = defaultdict(list)
        for model in self.trained:
            by_task[model.candidate.name, _protocol_of(model, protocols)].append(model)
        return by_task


def _protocol_of(model: Trained, protocols: Sequence[Protocol]) -> Protocol:
    predictor, source = model.predictor, model.candidate.source

    def differences(protocol: Protocol) -> list[str]:
        theirs, ours = (
            asdict(replace(task, grades=None, codes=None)) for task in (predictor.task, protocol.task)
        )
        return [f"{key} {theirs[key]!r}, not {ours[key]!r}" for key in theirs if theirs[key] != ours[key]]

    nearest = min(protocols, key=lambda protocol: len(differences(protocol)))
    if differing := differences(nearest):
        raise InputError(
            f"{source} learnt none of the tasks. Beside {nearest.name}, it has {'; '.join(differing)}. "
            "Give both commands the same --label and the same task fields."
        )
    tested = nearest.test_sets["test"].store
    check_geometry(nearest.labels, predictor.preparation["size"], predictor.surfaces, tested, str(source))
    return nearest


def _listed(sources: Any) -> Sequence[Any]:
    return sources if isinstance(sources, list | tuple) else [sources]
