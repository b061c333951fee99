"""Pages that show scans or name patients, and so stand apart from the report: overlays and measurements."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from octjax.common.drawing import COLOURS, panels, picture
from octjax.common.files import write_whole
from octjax.reporting.rendering import TEMPLATES
from octjax.storage.run import Run
from octjax.targets.segmentation import Segmentation
from octjax.targets.segmentation.base import Overlay
from octjax.targets.segmentation.maps import MOST_SHOWN, RADII_UM, Volume

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

OVERLAYS = "overlays.html"
_MOST_PANELS = 6


def write_overlays(run: Run, overlays: Sequence[Overlay]) -> None:
    """Shows any such scans, with the truth beside what the model found."""
    parts = [(one.title, [{"picture": _overlay(*one[2:]), "caption": one.caption}]) for one in overlays]
    if parts:
        _write(run.path / OVERLAYS, "Overlays", "They are chosen by the model's score on each scan.", parts)


@picture
def _overlay(target: Segmentation, image: np.ndarray, drawn: dict[str, np.ndarray]) -> "Figure":
    legend = {name: {"color": target.colour(n)} for n, name in enumerate(target.names)}
    height = min(3.6 * image.shape[0] / image.shape[1], 6) + 0.3
    figure, axes = panels(len(drawn) + 1, legend, width=3.6, height=height)
    for one, (title, found) in zip(axes, [("scan", None), *drawn.items()], strict=True):
        one.imshow(
            image[..., 0] if image.shape[2] == 1 else image, "gray", vmin=0, vmax=255, interpolation="none"
        )
        one.autoscale(False)
        one.set_title(title)
        one.set_axis_off()
        if found is not None:
            target.plot(one, found)
    return figure


def write_measurements(
    target: Segmentation,
    volumes: Sequence[tuple[str, Volume]],
    total: int,
    visits: pd.DataFrame,
    path: Path,
) -> None:
    """Shows these of the `total` volumes' maps, by their captions, and the first eyes' courses."""
    maps = [{"picture": _maps(target, volume), "caption": caption} for caption, volume in volumes]
    eyes, plots = visits.groupby(["patient_id", "eye", "protocol"], dropna=False), []
    changing = [name.removesuffix("_change") for name in visits if name.endswith("_change")]
    leading = ("volume_", "area_", "thickness_total_central_", "thickness_total_um", "thickness_total_px")
    for _, (key, eye) in zip(range(MOST_SHOWN), eyes, strict=False):
        names = [x for start in leading for x in changing if x.startswith(start) and eye[x].notna().any()]
        caption = ", ".join(part for part in key if isinstance(part, str))
        plots += [{"picture": _course(eye, names[:_MOST_PANELS]), "caption": caption}] if names else []
    parts = [(f"Maps of {len(maps):,} of {total:,} volumes", maps)]
    parts += [(f"The course of {len(plots):,} of {eyes.ngroups:,} eyes", plots)]
    lead = (
        "Maps are seen as the fundus is, with superior at the top where that is known. The grid lies on the "
        "middle of the scan, which need not be the fovea. All figures are a model's, and no grader has "
        "checked them."
    )
    _write(path, "Measurements", lead, [part for part in parts if part[1]])


@picture
def _maps(target: Segmentation, volume: Volume) -> "Figure":
    layers = target.measure == "thickness"
    names = target.measured[: 1 if layers else _MOST_PANELS]
    figure, drawn = panels(len(names), width=5.2 if layers else 3.6, height=4.2 if layers else 3.0)
    down, across = volume.maps.shape[1] * volume.slice_um / 2e3, volume.maps.shape[2] * volume.column_um / 2e3
    sides = {"R": "temporal ← mm → nasal", "L": "nasal ← mm → temporal"}.get(volume.eye or "", "mm")
    for axes, name, values in zip(drawn, names, volume.maps, strict=False):
        shown = axes.imshow(
            values, "viridis", extent=(-across, across, -down, down), vmin=None if layers else 0
        )
        figure.colorbar(shown, ax=axes, label="thickness (µm)")
        axes.set(title=name, xlabel=sides, ylabel="inferior ← mm → superior" if volume.upright else "mm")
        if layers and volume.macular:
            _grid(axes, volume)
    return figure


def _grid(axes: "Axes", volume: Volume) -> None:
    radii, turn = np.array(RADII_UM) / 1e3, np.exp(2j * np.pi * np.linspace(0, 1, 97))
    for line in [*(radius * turn for radius in radii), *(radii[[0, -1]] * x for x in turn[12::24])]:
        axes.plot(line.real, line.imag, color="#dddddd", linewidth=0.8)
    sides = np.array([1j, 1, -1j, -1]) * np.array([1, 1 if volume.eye == "R" else -1] * 2)
    places = [0j, *sides * radii[:2].mean(), *sides * radii[1:].mean()]
    [means] = volume.sectors(1)
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    for place, mean in zip(places, means, strict=True):
        text = "?" if np.isnan(mean) else f"{mean:.0f}"
        axes.text(place.real, place.imag, text, ha="center", va="center", bbox=box)


@picture
def _course(eye: pd.DataFrame, names: Sequence[str]) -> "Figure":
    figure, drawn = panels(len(names), height=2.0)
    for axes, name in zip(drawn, names, strict=True):
        axes.plot(eye["days_since_first"], eye[name], marker="o", color=COLOURS[1])
        axes.set(title=name, xlabel="days since the first visit")
    return figure


def _write(path: Path, title: str, lead: str, parts: Sequence[tuple[str, list[dict[str, str]]]]) -> None:
    page = TEMPLATES.get_template("pictures.html").render(title=title, lead=lead, parts=parts)
    write_whole(path, page.encode())
