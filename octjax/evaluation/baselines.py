"""Finds the encoder that an adapted one started from, which is its baseline."""

from contextlib import suppress

from octjax.errors import InputError
from octjax.inference.encoder import Encoder
from octjax.inference.load import load_encoder
from octjax.inference.sources import Source
from octjax.storage.run_record import RunRecord


def is_adapted(record: RunRecord) -> bool:
    """Whether a run used a setting of `adapt`. The start of any other would be a row that nobody expects."""
    return bool(
        (record.readout and record.readout["features"])
        or (record.trainable and any(value is not None for value in record.trainable.values()))
        or (record.pairs and record.pairs["rule"] == "auto")
    )


def find_start(source: Source, adapted: Encoder | None, precision: str) -> tuple[Source, Encoder]:
    """Raises `InputError` if it is lost, in words that continue "… is not compared with its start,"."""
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
        "another --encoder."
    )
