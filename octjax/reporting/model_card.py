"""A model card (Mitchell et al.): what a model holds and how it did, in Markdown. It names no patient."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from octjax.common.wording import listed, paragraph, with_article, with_interval
from octjax.inference.model import Model
from octjax.reporting.rendering import TEMPLATES
from octjax.reporting.results import metric_title
from octjax.storage.run_record import RunRecord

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
        "aggregation": _aggregation,
        "with_article": with_article,
    }
    card = template.render(models=models, sha256=sha256, onnx=file.suffix == ".onnx", **helpers) + "\n"
    ours, heading, blank = card.partition(_AUTHORS)
    return ours + heading + (earlier.partition(_AUTHORS)[2] or blank)


def is_model_card(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(MARK.encode())


def _aggregation(record: RunRecord) -> str:
    """Says what a consortium's coordinator saw, and whose keys that rests on."""
    job = record.consortium
    assert job
    if not job.masked:
        return "It was trained without secure aggregation, so the coordinator saw each site's own updates."
    unchecked = [site for site, *_ in record.sites_scans_steps if site not in job.checked_keys]
    fedbn = record.federation and record.federation["algorithm"] == "fedbn"
    return paragraph(
        [
            "With secure aggregation, the coordinator saw only sums over three or more sites"
            + (", apart from each site's own norm layers." if fedbn else "."),
            f"The organiser made the keys by which {listed(unchecked)} knew the other sites, and no "
            "fingerprints were checked there, so the organiser could have stood in for a site."
            if unchecked
            else "Each site made its own key, and checked the fingerprints of the others'.",
        ]
    )


def _spans(rounds: Sequence[int]) -> str:
    """Returns a text such as "1 to 3, 7"."""
    firsts, lasts = ([x for x in rounds if x + step not in rounds] for step in (-1, 1))
    return ", ".join(f"{a} to {b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)) or "none"


def _plain(value: object) -> str:
    """Escapes what Markdown would take for markup, since names of tasks and classes are the user's."""
    if isinstance(value, int):
        return f"{value:,}"
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(value).split()))
