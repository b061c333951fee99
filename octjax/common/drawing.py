"""What reports and notebooks both draw with: scans as PNG, panels, and training curves."""

import base64
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle, product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

if TYPE_CHECKING:  # Matplotlib is slow to import, and most commands draw nothing.
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Text

Styles = Mapping[str, dict[str, Any]]

# Okabe and Ito's colours, which stay distinct in the common kinds of colour blindness.
COLOURS = ("#555555", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_TICK_GAP_PIXELS = 6
_NOT_IN_XML = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_LOOK: dict[Any, Any] = {
    "text.parse_math": False,  # a name with two dollar signs is no formula
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "octjax",
    "image.interpolation": "none",  # an SVG then holds a scan's own pixels
    "font.size": 9,
    "axes.titley": 1.0,  # which spares a search for each title's place
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.5,
}


def inline_png(scan: np.ndarray, longest_side: int | None = None, enlarge: bool = False) -> str:
    """Encodes a uint8 scan in base64, scaled down, or with `enlarge` up too, to this longest side."""
    image = Image.fromarray(scan[..., 0] if scan.shape[2] == 1 else scan)
    if longest_side and enlarge and max(image.size) < longest_side:
        image = ImageOps.contain(image, (longest_side, longest_side))
    image.thumbnail((longest_side, longest_side) if longest_side else image.size)
    image.save(png := io.BytesIO(), "png")
    return base64.b64encode(png.getvalue()).decode()


def as_json_list(values: Any, decimals: int = 4) -> list[Any]:
    """Rounds an array into nested lists, with None for NaN, which JSON lacks."""
    rounded = np.asarray(values, float).round(decimals)
    return np.where(np.isnan(rounded), None, rounded).tolist()  # type: ignore


def styles(names: Iterable[str]) -> Styles:
    """Gives each encoder one colour and line style for all figures."""
    looks = [{"color": colour, "linestyle": line} for line, colour in product(("-", "--", ":"), COLOURS)]
    return dict(zip(names, cycle(looks)))


@contextmanager
def look() -> Iterator[None]:
    """Sets the style in which figures are both drawn and saved."""
    import matplotlib

    with matplotlib.rc_context(_LOOK), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s)Glyph .* missing from font")
        yield


def address(figure: "Figure", png: bool = False) -> str:
    """Returns a figure as the address of an inline picture, which is an SVG by default."""
    _lay_out(figure)
    figure.savefig(
        file := io.BytesIO(), format="png" if png else "svg", metadata={"Date": None, "Creator": "octjax"}
    )
    # One control character in a name would blank the whole picture.
    content = file.getvalue() if png else _NOT_IN_XML.sub(b" ", file.getvalue())
    return f"data:image/{'png' if png else 'svg+xml'};base64,{base64.b64encode(content).decode()}"


def _lay_out(figure: "Figure") -> None:
    """Places the panels for good, which saving would otherwise do twice, and keeps their ticks apart."""
    engine = figure.get_layout_engine()
    assert engine, "a figure comes from `panels`"
    engine.execute(figure)
    if taller := max((_space_ticks(axes) for axes in figure.axes if axes.axison), default=0):
        figure.set_figheight(figure.get_figheight() + taller / figure.dpi)
        engine.execute(figure)
    figure.set_layout_engine(None)


def _space_ticks(axes: "Axes") -> float:
    """Makes room between the labels of the x axis, and returns the height in pixels that this takes.

    Names are turned upright. Of numbers, the last is kept, and each before it that has room.
    """
    from matplotlib.ticker import FixedLocator

    low, high = sorted(axes.get_xlim())
    labels = [x for x in axes.get_xticklabels() if x.get_text() and low <= x.get_position()[0] <= high]
    boxes = {label: label.get_window_extent() for label in labels}
    spaced: list[Text] = []
    for label in reversed(labels):
        if not spaced or boxes[label].x1 + _TICK_GAP_PIXELS <= boxes[spaced[0]].x0:
            spaced.insert(0, label)
    if len(spaced) == len(labels):
        return 0
    if axes.get_xscale() == "linear" and isinstance(axes.xaxis.get_major_locator(), FixedLocator):
        axes.tick_params(axis="x", labelrotation=90)
        return max(box.width for box in boxes.values())
    axes.set_xticks([label.get_position()[0] for label in spaced], [label.get_text() for label in spaced])
    return 0


def panels(
    count: int, legend: Styles | None = None, across: int = 3, width: float = 3.0, height: float = 2.9
) -> tuple["Figure", list["Axes"]]:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    across = min(count, across)
    down = -(-count // across)
    names = list(legend or ())
    # A name takes about 0.08 inches a letter, and its line 0.7.
    columns = max(int(width * across / (0.7 + 0.08 * max(map(len, names), default=0))), 1)
    legend_height = 0.1 + 0.19 * -(-len(names) // columns) if names else 0
    figure = Figure(figsize=(width * across, height * down + legend_height))
    # This engine measures each panel once, where the constrained one does so twice.
    figure.set_layout_engine("tight", pad=0.5, rect=(0, legend_height / figure.get_figheight(), 1, 1))
    FigureCanvasAgg(figure)  # It keeps one renderer, and so measures each text only once.
    if legend:
        handles = [Line2D([], [], **look) for look in legend.values()]
        figure.legend(handles, names, loc="lower center", ncols=columns, frameon=False)
    return figure, [figure.add_subplot(down, across, number + 1) for number in range(count)]


def training_curves(
    logs: Sequence[tuple[str, pd.DataFrame]], titles: Mapping[str, str], looks: Styles
) -> "Figure":
    """Draws the columns in `titles` by step. Methods' losses differ in kind, so each has its own panel."""
    names = list(dict.fromkeys(name for name, _ in logs))
    wanted = [("loss", [name]) for name in names] + [(key, names) for key in titles if key != "loss"]
    figure, drawn = panels(len(wanted), {name: looks[name] for name in names if name}, height=2.2)
    for axes, (key, whose) in zip(drawn, wanted, strict=True):
        for name, log in logs:
            if name in whose and key in log:
                known = log.dropna(subset=key)
                axes.plot(known["step"], known[key], marker="." if len(known) < 12 else "", **looks[name])
        axes.set(xlabel="step", ylabel=titles.get(key, key), title=whose[0] if key == "loss" else "")
    return figure
