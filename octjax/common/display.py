"""The pieces of HTML with which a store or a run shows itself in a notebook. All text is escaped."""

from collections.abc import Mapping
from html import escape

import pandas as pd


def card(title: str, facts: Mapping[str, str], *parts: str) -> str:
    """A title and a table of facts, above `parts` that the other functions here have made."""
    rows = "".join(
        f"<tr><th>{escape(name)}</th><td style='text-align: left'>{escape(text)}</td></tr>"
        for name, text in facts.items()
    )
    # Without these classes, Jupyter sets whatever lies between two dollar signs as a formula.
    return (
        f"<div class='tex2jax_ignore mathjax_ignore'><p><b>{escape(title)}</b></p>"
        f"<table style='margin-left: 0'>{rows}</table>{''.join(parts)}</div>"
    )


def table(frame: pd.DataFrame) -> str:
    return f"<div style='overflow-x: auto; margin: .6em 0'>{frame.to_html(index=False, na_rep='')}</div>"


def picture(address: str, caption: str) -> str:
    return (
        "<figure style='display: inline-block; margin: .6em .4em 0 0; vertical-align: top'>"
        f"<img src='{address}' alt='{escape(caption)}' style='max-width: 100%'>"
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )


def png(encoded: str, caption: str) -> str:
    return picture(f"data:image/png;base64,{encoded}", caption)


def page(source: str, title: str) -> str:
    """A whole page in a frame, where its styles do not reach the notebook and no script runs."""
    return (
        f"<iframe sandbox title='{escape(title)}' srcdoc='{escape(source)}' "
        "style='width: 100%; height: 48em; resize: vertical; border: 1px solid #ccc'></iframe>"
    )
