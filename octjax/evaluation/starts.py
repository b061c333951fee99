"""Finds the encoder that an adapted one started from, so that the two can be compared."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from octjax.errors import InputError
from octjax.evaluation.candidate import Candidate
from octjax.evaluation.sources import places
from octjax.storage.run import Run
from octjax.storage.run_record import RunRecord
from octjax.training.tasks.predictor import digest


@dataclass(frozen=True)
class Starts:
    added: list[Candidate] = field(default_factory=list)
    versus: dict[str, str] = field(default_factory=dict)
    """The name of each encoder's start."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def find(cls, given: Sequence[Candidate], with_starts: bool | None, precision: str) -> "Starts":
        """Pairs each pretraining run with its start, which is added if it is not among those `given`."""
        by_name, starts = defaultdict(list), cls()
        for candidate in given:
            by_name[candidate.name].append(candidate)
        for name, members in by_name.items():
            records = [one.run.info if one.run else None for one in members]
            digests = {record.start_digest if record else None for record in records}
            if not any(digests) or any(record and record.kind == "supervised" for record in records):
                continue
            wanted = any(map(_is_adapted, filter(None, records))) if with_starts is None else with_starts
            alone = [group[0] for group in by_name.values() if len(group) == 1 and group is not members]
            # A start that was added for another run may have another size than this one needs.
            others = alone if wanted else [*alone, *starts.added]
            same = [one for one in others if one.encoder and {_digest(one)} == digests]
            if same:
                starts.versus[name] = same[0].name
            elif wanted and len(digests) > 1:
                starts.notes.append(f"{name} is not compared with its start, as its runs had different ones.")
            elif wanted:
                starts._add(members[0], alone, precision)
        return starts

    def _add(self, adapted: Candidate, given: Sequence[Candidate], precision: str) -> None:
        assert adapted.run is not None
        record, changed = adapted.run.info, False
        for source in _places(record.start_path, adapted.run):
            with suppress(InputError):
                start = Candidate.load(f"{adapted.name}-start", 0, source, precision)
                if _digest(start) == record.start_digest:
                    start = _at_size_of(adapted, start)
                    twins = [one for one in (*given, *self.added) if _digest(one) == _digest(start)]
                    self.added.extend([] if twins else [start])
                    self.versus[adapted.name] = (twins or [start])[0].name
                    return
                changed = True
        self.notes.append(
            f"{adapted.name} is not compared with its start, which "
            f"{'has changed since' if changed else 'cannot be loaded from where it was'}. Its run's "
            "config.json names it as start_from. If you have a copy, give that as another --encoder."
        )


def _digest(candidate: Candidate) -> str | None:
    return digest(candidate.encoder) if candidate.encoder else None


def _at_size_of(adapted: Candidate, start: Candidate) -> Candidate:
    """A start that takes any size gets the scans as a run with `readout.largest_size` does.

    Their difference is then what adapting did, and not that of two resolutions.
    """
    assert adapted.run and adapted.encoder and start.encoder and start.source
    limited = (readout := adapted.run.info.readout) and readout["largest_size"]
    if not (limited and adapted.encoder.readout and start.encoder.shape_multiple):
        return start
    size = adapted.encoder.preprocessing.size
    return replace(start, source=f"{size[0]}x{size[1]}:{start.source}", encoder=start.encoder.at_size(size))


def _is_adapted(record: RunRecord) -> bool:
    """Whether a run used a setting of `adapt`. The start of any other would be a row that nobody expects."""
    return bool(
        (record.readout and record.readout["features"])
        or (record.trainable and any(value is not None for value in record.trainable.values()))
        or (record.pairs and record.pairs["rule"] == "auto")
    )


def _places(source: str, run: Run) -> list[str]:
    """Returns where a start may be. It may have moved with the run, or be relative to a folder above it."""
    nearby = [folder / source for folder in run.path.resolve().parents if not Path(source).is_absolute()]
    return list(dict.fromkeys([*places(source, run), *(str(path) for path in nearby if path.exists())]))
