"""A model card (Mitchell et al.): what a model file holds and how it did, in Markdown. It names nobody."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from octjax import __version__
from octjax.evaluation.model_file import Model
from octjax.evaluation.scoring.outline_results import outline_summary
from octjax.inference.outliner import Outliner
from octjax.reporting.outline_page import outline_answer
from octjax.reporting.wording import risk_text
from octjax.storage.run import Run

MARK = "<!-- A model card, written by octjax"
_AUTHORS = "\n## For the authors to fill in\n"


def model_card(models: Sequence[Model], file: Path, earlier: str = "") -> str:
    """Returns the card of a model file. It keeps the authors' section of an `earlier` card."""
    return _card("model_card.md", file, earlier, tasks=list(map(_describe, models)))


def outline_card(outliner: Outliner, run: Run, file: Path, earlier: str = "") -> str:
    """Returns the card of a model of surfaces or masks, with any results that its run has."""
    outlines, summary = outliner.outlines, outline_summary(run)
    cautions = [one["caution"] for one in summary.get("leakage", ())] + summary.get("cautions", [])
    values = {"outlines": outlines, "facts": outliner.facts, "preparation": outliner.preparation}
    values["unlearnt"] = [name for name, yes in zip(outlines.names, outlines.learnt, strict=True) if not yes]
    values |= {"answer": summary and outline_answer(run), "cautions": list(filter(None, cautions))}
    return _card("outline_card.md", file, earlier, **values)


def _card(template: str, file: Path, earlier: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("octjax.reporting"),
        undefined=jinja2.StrictUndefined,
        finalize=_plain,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["risk"] = risk_text
    with file.open("rb") as opened:
        sha256 = hashlib.file_digest(opened, "sha256").hexdigest()
    card = environment.get_template(template).render(**values, sha256=sha256, version=__version__)
    ours, heading, blank = card.partition(_AUTHORS)
    return ours + heading + (earlier.partition(_AUTHORS)[2] or blank)


def is_model_card(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(MARK.encode())


def _describe(model: Model) -> dict[str, Any]:
    target, inside = model.target, model.inside
    titles = {metric.name: metric.title.format(unit=inside.unit) for metric in target.metrics}
    titles = {name: title[0].upper() + title[1:].removesuffix(" ()") for name, title in titles.items()}
    return model.describe() | {
        "label": target.task.label,
        "classes": target.class_names,
        "positive": target.positive_class,
        "definition": target.definition,
        "note": target.note,
        "preparation": model.predictor.preparation,
        "preprocessing": model.encoder.preprocessing,
        "inside": inside,
        "scores": {titles.get(name, name): _interval(**score) for name, score in inside.scores.items()},
    }


def _interval(value: float | None, low: float | None, high: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.3f}" if low is None or high is None else f"{value:.3f} ({low:.3f} to {high:.3f})"


def _plain(value: object) -> str:
    """Escapes what Markdown would take for markup, since names of tasks and classes are the user's."""
    if isinstance(value, int):
        return f"{value:,}"
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(value).split()))
