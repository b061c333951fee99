"""How a store and a run show themselves in a notebook. All text is escaped."""

import base64
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from octjax.common import drawing
from octjax.common.spreadsheets import read_csv

SCANS_SHOWN, THUMBNAIL_PIXELS = 6, 150
_PNG = "data:image/png;base64,"
_NOT_DRAWN = ("step", "learning_rate", "gradient_norm", "images_per_second", "skipped", "round", "bytes_sent")


def store_card(title: str, facts: Mapping[str, str], images: np.ndarray) -> str:
    """Shows a few evenly spaced scans."""
    rows = np.unique(np.linspace(0, len(images) - 1, SCANS_SHOWN).astype(int))
    scans = {row: drawing.inline_png(images[row], THUMBNAIL_PIXELS, enlarge=True) for row in rows}
    return _card(title, facts, [_picture(_PNG + png, f"row {row:,}") for row, png in scans.items()])


def run_card(
    title: str, facts: dict[str, str], logged: list[dict[str, Any]], report: Path, table: Path, pairs: Path
) -> str:
    """Shows a run's finished report if it has one, and otherwise its training curves and its first views."""
    parts = []
    if report.exists():
        if table.exists():
            cells = read_csv(table).to_html(index=False, na_rep="")
            parts.append(f"<div style='overflow-x: auto; margin: .6em 0'>{cells}</div>")
        # In a frame, its styles do not reach the notebook and no script runs.
        frame = f"<iframe sandbox title='octjax report' srcdoc='{escape(report.read_text('utf-8'))}' "
        frame += "style='width: 100%; height: 48em; resize: vertical; border: 1px solid #ccc'></iframe>"
        return _card(title, facts, [*parts, frame])
    if len(log := pd.DataFrame(logged, dtype=float)):
        titles = {name: name for name in log if name not in _NOT_DRAWN and not name.startswith("site/")}
        with drawing.look():
            curves = drawing.training_curves([("", log)], titles, drawing.styles([""]))
            parts.append(_picture(drawing.address(curves, png=True), "What was logged, by step"))
    if pairs.exists():
        views = _PNG + base64.b64encode(pairs.read_bytes()).decode()
        parts.append(_picture(views, "The first views, as the model saw them"))
    return _card(title, facts, parts)


def _card(title: str, facts: Mapping[str, str], parts: list[str]) -> str:
    row = "<tr><th>{}</th><td style='text-align: left'>{}</td></tr>"
    rows = "".join(row.format(escape(name), escape(text)) for name, text in facts.items())
    # Without these classes, Jupyter sets whatever lies between two dollar signs as a formula.
    return (
        f"<div class='tex2jax_ignore mathjax_ignore'><p><b>{escape(title)}</b></p>"
        f"<table style='margin-left: 0'>{rows}</table>{''.join(parts)}</div>"
    )


def _picture(address: str, caption: str) -> str:
    return (
        "<figure style='display: inline-block; margin: .6em .4em 0 0; vertical-align: top'>"
        f"<img src='{address}' alt='{escape(caption)}' style='max-width: 100%'>"
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )
