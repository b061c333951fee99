"""A model card (Mitchell et al.): what a model holds and how it did, in Markdown. It names no patient."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from octjax.common.wording import with_article, with_interval
from octjax.inference.model import Model
from octjax.reporting.rendering import TEMPLATES
from octjax.reporting.results import metric_title

MARK = "<!-- A model card, written by octjax"
_AUTHORS = "\n## For the authors to fill in\n"


def model_card(models: Sequence[Model], file: Path, earlier: str = "") -> str:
    """Returns the card of a model file of any kind. It keeps the authors' section of an `earlier` card."""
    with file.open("rb") as opened:
        sha256 = hashlib.file_digest(opened, "sha256").hexdigest()
    markdown = TEMPLATES.overlay(autoescape=False, finalize=_plain, trim_blocks=True)
    template = markdown.get_template("model_card.md")
    helpers = {
        "title_of": metric_title,
        "interval": with_interval,
        "spans": _spans,
        "with_article": with_article,
    }
    card = template.render(models=models, sha256=sha256, **helpers) + "\n"
    ours, heading, blank = card.partition(_AUTHORS)
    return ours + heading + (earlier.partition(_AUTHORS)[2] or blank)


def is_model_card(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(MARK.encode())


def _spans(rounds: Sequence[int]) -> str:
    """Returns a text such as "1 to 3, 7"."""
    firsts, lasts = ([x for x in rounds if x + step not in rounds] for step in (-1, 1))
    return ", ".join(f"{a} to {b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)) or "none"


def _plain(value: object) -> str:
    """Escapes what Markdown would take for markup, since names of tasks and classes are the user's."""
    if isinstance(value, int):
        return f"{value:,}"
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(value).split()))
