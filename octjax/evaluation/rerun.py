"""Compares an evaluation with what is already in its workdir."""

from octjax.errors import InputError
from octjax.evaluation.candidates import Candidates
from octjax.evaluation.sources import places
from octjax.storage.run import Run
from octjax.training.tasks.predictor import FILE, digest, read_predictors


def moved_encoders(run: Run, candidates: Candidates) -> dict[str, str]:
    """Returns the new path of each encoder that an earlier evaluation in this folder knew by another."""
    if not (run.path / Run.RECORD).exists():
        return {}
    if (record := run.info).kind != "evaluation":  # even one that has saved nothing yet
        raise InputError(f"{run.path} holds a run of {record.method}. Choose another workdir.")
    paths = [
        (was, candidates.sources.get(name, {}).get(member))
        for name, members in record.encoders.items()
        for member, was in members.items()
    ]
    return {
        was: now for was, now in paths if was and now and was != now and _moved(was, now, run, candidates)
    }


def _moved(was: str, now: str, run: Run, candidates: Candidates) -> bool:
    if now in places(was, run):
        return True
    predictors = read_predictors(run.path) if (run.path / FILE).exists() else []
    fitted_to = {predictor.digest for predictor in predictors if predictor.source == was}
    return any(
        one.source == now and one.encoder and digest(one.encoder) in fitted_to for one in candidates.all
    )
