"""What an evaluation compares: encoders, trained models and files of features, each under a name."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, cast

from octjax.common.files import Location, local_path
from octjax.errors import BadConfig, InputError
from octjax.evaluation.probes.inputs import central_name
from octjax.evaluation.probes.protocol import Protocol
from octjax.evaluation.scoring.test_sets import check_geometry
from octjax.inference.encoder import Encoder
from octjax.inference.files import PREDICTORS, read_models
from octjax.inference.labels import LabelModel
from octjax.inference.load import load_encoder, load_model
from octjax.inference.sources import Source
from octjax.storage.run import Run
from octjax.storage.run_record import RunRecord
from octjax.storage.summary import COVARIATES, combined_name
from octjax.training.config.evaluation_spec import EvaluationSpec

Given = str | os.PathLike[str] | Encoder
Sources = Mapping[str, Given | Sequence[Given]]


@dataclass(frozen=True, eq=False)
class Candidate:
    """One row of the comparison or, where several sources share its name, one `member` of it."""

    name: str
    source: Source
    """Its place is empty for an encoder that was passed in memory."""
    encoder: Encoder | None
    """None for a file of features."""
    member: int = 0
    synthesis_days: float | None = None
    model: LabelModel | None = None
    """That of a run of `train`, whose own head is tested in place of probes."""

    @classmethod
    def load(cls, name: str, given: Given, member: int = 0, precision: str = "float32") -> "Candidate":
        if isinstance(given, Encoder):
            return cls(name, Source(""), given, member)
        if not (source := Source.parse(given).located()).place.endswith(".npz"):
            return cls(name, source, load_encoder(str(source), precision=precision), member)
        if not local_path(source.place).is_file():
            raise InputError(
                f"{source} does not exist. Write features there, as `octjax embed` does.", "not-found"
            )
        return cls(name, source, None, member)

    @classmethod
    def trained(cls, name: str, given: Location, precision: str) -> "Candidate":
        if Run((source := Source.parse(given).located()).path).info.kind != "supervised":
            raise InputError(
                f"{given} is not a run of `octjax train`. Give other encoders with --encoder.", "no-model"
            )
        model = cast(LabelModel, load_model(source.path, precision=precision))
        return cls(name, source, model.encoder, model=model)

    @property
    def digest(self) -> str | None:
        return self.encoder.digest if self.encoder else None

    def describe(self) -> dict[str, Any]:
        """Returns its row in the report, which names no path."""
        run, network = self.source.run, self.encoder.summary if self.encoder else ""
        row = {"name": self.name, "kind": self.source.history(self.encoder), "network": network}
        return row | {"log": run.logged_rows() if run else []}


@dataclass(eq=False)
class Candidates:
    frozen: list[Candidate]
    trained: list[Candidate]
    sources: dict[str, dict[int, str | None]]
    """All that was given, by name and in order."""
    versus: dict[str, str] = field(default_factory=dict)
    """The row that another is set against: an encoder's start, the clinical columns alone, or all slices."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def load(
        cls,
        encoders: Sources,
        trained: Mapping[str, Any],
        spec: EvaluationSpec,
        with_covariates: bool,
        with_central: bool = False,
    ) -> "Candidates":
        """Adds each adapted encoder's start and, with `synthesis_days`, NAME-syn for each that forecasts."""
        if not (encoders or trained) or not all(map(_listed, {**encoders, **trained}.values())):
            raise InputError(
                "There is nothing to compare. Give an encoder, as in --encoder mine=RUN.", "missing-option"
            )
        groups = [
            [Candidate.load(name, one, member, spec.precision) for member, one in enumerate(_listed(given))]
            for name, given in encoders.items()
        ]
        runs = [
            [Candidate.trained(name, one, spec.precision) for one in _listed(given)]
            for name, given in trained.items()
        ]
        sources = {
            group[0].name: {number: str(one.source) or None for number, one in enumerate(group)}
            for group in groups + runs
        }
        found = cls([one for group in groups for one in group], _best_on_validation(runs), sources)
        synthetic = [
            replace(one, name=f"{one.name}-syn", synthesis_days=spec.synthesis_days)
            for one in found.frozen
            if spec.synthesis_days is not None and one.encoder and one.encoder.forecaster
        ]
        starts = found._pair_with_starts(groups, spec.with_starts, spec.precision)
        found.frozen += synthetic + starts
        names = [*encoders, *dict.fromkeys(one.name for one in synthetic), *(one.name for one in starts)]
        combined = dict.fromkeys(map(combined_name, names * with_covariates), COVARIATES)
        central = {central_name(name): name for name in [*names, *trained] * with_central}
        names += [*trained, *central, *combined, *[COVARIATES] * with_covariates]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(
                f"Two rows of the comparison would be named {twice[0]}. Rename one.", "same-name"
            )
        found.versus |= combined | central
        return found

    def _pair_with_starts(
        self, groups: Sequence[list[Candidate]], with_starts: bool | None, precision: str
    ) -> list[Candidate]:
        """Sets each pretraining run against its start, and returns the starts that were not given."""
        added: list[Candidate] = []
        for group in groups:
            first, records = group[0], [run.info if (run := one.source.run) else None for one in group]
            digests = {record.start_digest if record else None for record in records}
            if not any(digests) or any(record and record.kind == "supervised" for record in records):
                continue
            wanted = any(map(_is_adapted, filter(None, records))) if with_starts is None else with_starts
            alone = [other[0] for other in groups if len(other) == 1 and other is not group]
            # A start that was added for another run may have another size than this one needs.
            same = [one for one in (alone if wanted else alone + added) if {one.digest} == digests]
            if wanted and not same:
                try:
                    if len(digests) > 1:
                        raise InputError("as its runs had different ones.", "lost-encoder")
                    start = Candidate(
                        f"{first.name}-start", *_find_start(first.source, first.encoder, precision)
                    )
                except InputError as why:
                    self.notes.append(f"{first.name} is not compared with its start, {why}")
                    continue
                same = [one for one in alone + added if one.digest == start.digest] or [start]
                added += [start] * (same[0] is start)
            if same:
                self.versus[first.name] = same[0].name
        return added

    @property
    def all(self) -> list[Candidate]:
        """Those with an encoder or features of their own, unlike a NAME-syn."""
        return [one for one in self.frozen + self.trained if one.synthesis_days is None]

    def baseline(self, chosen: str) -> str:
        """Returns the one chosen, or the first. An adapted encoder that is given alone has its start."""
        names = [one.name for one in self.frozen + self.trained]
        if chosen and chosen not in names:
            raise BadConfig(f"config.baseline is one of {', '.join(dict.fromkeys(names))}, not {chosen!r}.")
        return chosen or (self.versus.get(names[0], names[0]) if len(self.sources) == 1 else names[0])

    def trained_by_task(self, protocols: Sequence[Protocol]) -> dict[tuple[str, Protocol], list[Candidate]]:
        by_task = defaultdict(list)
        for one in self.trained:
            by_task[one.name, _protocol_of(cast(LabelModel, one.model), one.source, protocols)].append(one)
        return by_task

    def moved(self, run: Run) -> dict[str, str]:
        """Returns the new path of each encoder that an earlier evaluation in this folder knew by another."""
        if not (run.path / Run.RECORD).exists():
            return {}
        if (record := run.info).kind != "evaluation":  # even one that has saved nothing yet
            raise InputError(
                f"{run.path} holds a run of {record.method}. Choose another workdir.", "other-run"
            )

        def is_same(was: str, now: str) -> bool:
            if Source.parse(now) in Source.parse(was).places(run):
                return True
            heads = read_models(run.path / PREDICTORS) if (run.path / PREDICTORS).exists() else []
            fitted_to = {head.digest for head in heads if head.source == was} - {None}
            return any(str(one.source) == now and one.digest in fitted_to for one in self.all)

        paths = [
            (was, self.sources.get(name, {}).get(member))
            for name, members in record.encoders.items()
            for member, was in members.items()
        ]
        return {was: now for was, now in paths if was and now and was != now and is_same(was, now)}


def _is_adapted(record: RunRecord) -> bool:
    """Whether a run used a setting of `adapt`. The start of any other would be a row that nobody expects."""
    return bool(
        (record.readout and record.readout["features"])
        or (record.trainable and any(value is not None for value in record.trainable.values()))
        or (record.pairs and record.pairs["rule"] == "auto")
    )


def _find_start(source: Source, adapted: Encoder | None, precision: str) -> tuple[Source, Encoder]:
    """Finds the encoder that an adapted one started from, which is its baseline.

    It raises `InputError` if that is lost, in words that continue "… is not compared with its start,".
    """
    run = source.run
    assert run and adapted
    record, why = run.info, "cannot be loaded from where it was"
    recorded = Source.parse(record.start_path)
    # It may have moved with the run, or be relative to a folder above it.
    nearby = [folder / record.start_path for folder in run.path.resolve().parents]
    for place in dict.fromkeys(
        recorded.places(run) + [recorded.at(path) for path in nearby if path.exists()]
    ):
        with suppress(InputError):
            if (start := load_encoder(str(place), precision=precision)).digest == record.start_digest:
                limited = adapted.readout and record.readout and record.readout["largest_size"]
                if (sized := start.beside(adapted, bool(limited))) is not start:
                    place = place._replace(size=sized.preprocessing.size)
                return place, sized
            why = "has changed since"
    raise InputError(
        f"which {why}. Its run's config.json names it as start_from. If you have a copy, give that as "
        "another --encoder.",
        "lost-encoder",
    )


def _best_on_validation(groups: Sequence[list[Candidate]]) -> list[Candidate]:
    """Returns the best of the runs that have one name, task, number of labels and seed."""
    alike, scores = defaultdict(list), {}
    for one in (one for group in groups for one in group):
        assert one.model
        alike[one.name, one.model.task, one.model.head.labels, one.model.runs[0].info.seed].append(one)
        scores[one] = one.model.score.signed
    return [max(runs, key=scores.__getitem__) for runs in alike.values()]


def _protocol_of(model: LabelModel, source: Source, protocols: Sequence[Protocol]) -> Protocol:
    def differences(protocol: Protocol) -> list[str]:
        theirs, ours = (asdict(replace(x, grades=None, codes=None)) for x in (model.task, protocol.task))
        return [f"{key} {theirs[key]!r}, not {ours[key]!r}" for key in theirs if theirs[key] != ours[key]]

    nearest = min(protocols, key=lambda protocol: len(differences(protocol)))
    if differing := differences(nearest):
        raise InputError(
            f"{source} learnt none of the tasks. Beside {nearest.name}, it has {'; '.join(differing)}. "
            "Give both commands the same --label and the same task fields.",
            "other-task",
        )
    if pooler := model.head.pooler:
        if pooler.unit != nearest.scoring.unit:
            raise InputError(
                f"{source} gives one answer for each {pooler.unit}. Evaluate it with --unit {pooler.unit}.",
                "other-unit",
            )
        for test_set in nearest.test_sets.values():
            pooler.check_slices(test_set.store)
    tested = nearest.test_sets["test"].store
    check_geometry(nearest.labels, model.preparation["size"], model.surfaces, tested, str(source))
    return nearest


def sources_of(encoders: Sources) -> list[Source]:
    """Returns where each encoder comes from, without loading it."""
    given = [one for members in encoders.values() for one in _listed(members)]
    return [Source("") if isinstance(one, Encoder) else Source.parse(one).located() for one in given]


def _listed(sources: Any) -> Sequence[Any]:
    return sources if isinstance(sources, list | tuple) else [sources]
