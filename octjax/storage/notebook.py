"""How a run shows itself in a notebook."""

import base64
from pathlib import Path
from typing import Any

import pandas as pd

from octjax.common import display, drawing
from octjax.common.spreadsheets import read_csv
from octjax.storage.run_record import RunRecord

_NOT_DRAWN = ("step", "learning_rate", "gradient_norm", "images_per_second", "skipped", "round", "bytes_sent")


def facts(record: RunRecord, step: int, federation: str) -> dict[str, str]:
    shown = {"method": "federated study" if record.kind == "study" else str(record.method)}
    if record.pairs:
        shown["pairs"] = record.pairs["rule"]
    for name, role in {"method": "objective", "pairs": "pairs"}.items():
        if role in record.supplied:  # the record has the code of a user's own class
            shown[name] = next(line for line in record.supplied[role] if line.startswith("class ")).split()[1]
    if record.steps is not None:
        shown |= {"network": record.encoder["architecture"], "steps": f"{step:,} of {record.steps:,}"}
    if federation:
        shown["federated"] = federation
    return shown | {"cohort": record.store.cohort + ", simulated" * record.store.simulated}


def card(
    title: str, facts: dict[str, str], logged: list[dict[str, Any]], report: Path, table: Path, pairs: Path
) -> str:
    """Shows the finished report if there is one, and otherwise the training curves and the first views."""
    if report.exists():
        parts = [display.table(read_csv(table))] if table.exists() else []
        return display.card(title, facts, *parts, display.page(report.read_text("utf-8"), "octjax report"))
    parts = []
    if logged:
        log = pd.DataFrame(logged, dtype=float)
        titles = {name: name for name in log if name not in _NOT_DRAWN and not name.startswith("site/")}
        with drawing.look():
            curves = drawing.address(
                drawing.training_curves([("", log)], titles, drawing.styles([""])), png=True
            )
        parts.append(display.picture(curves, "What was logged, by step"))
    if pairs.exists():
        encoded = base64.b64encode(pairs.read_bytes()).decode()
        parts.append(display.png(encoded, "The first views, as the model saw them"))
    return display.card(title, facts, *parts)
