"""Pages that show scans or name patients, and so stand apart from the report: overlays and measurements."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from octjax.common.drawing import COLOURS, panels
from octjax.common.files import write_whole
from octjax.reporting.rendering import TEMPLATES, Drawn, Gallery
from octjax.storage.run import Run
from octjax.targets.segmentation import Segmentation
from octjax.targets.segmentation.base import Overlay
from octjax.targets.segmentation.maps import MOST_SHOWN, RADII_UM, Volume

if TYPE_CHECKING:
    from matplotlib.axes import Axes

OVERLAYS = "overlays.html"
_MOST_PANELS = 6
_LEAST_CHANGE_UM = 20.0
"""The colours span at least this, so that noise does not look like change."""
_LEADING = ("volume_", "area_", "thickness_total_central_", "thickness_total_um", "thickness_total_px")


def write_overlays(run: Run, overlays: Sequence[Overlay]) -> None:
    """Shows any such scans, with the truth beside what the model found."""
    if parts := [(one.title, Gallery().show(_overlay(one))) for one in overlays]:
        _write(run.path / OVERLAYS, "Overlays", "They are chosen by the model's score on each scan.", parts)


def _overlay(one: Overlay) -> Iterator[Drawn]:
    legend = {name: {"color": one.target.colour(n)} for n, name in enumerate(one.target.names)}
    height = min(3.6 * one.image.shape[0] / one.image.shape[1], 6) + 0.3
    figure, drawn = panels(len(one.drawn) + 1, legend, width=3.6, height=height)
    for axes, (title, found) in zip(drawn, [("scan", None), *one.drawn.items()], strict=True):
        axes.imshow(one.image, "gray", vmin=0, vmax=255)
        axes.set(title=title, autoscale_on=False)
        axes.set_axis_off()
        if found is not None:
            one.target.plot(axes, found)
    yield Drawn(figure, "overlay", one.caption)


def write_measurements(
    target: Segmentation, volumes: Sequence[tuple[str, Volume]], total: int, visits: pd.DataFrame, path: Path
) -> None:
    """Shows these of the `total` volumes' maps, by their captions, and the first eyes' courses."""
    eyes = visits.groupby(["patient_id", "eye", "protocol"], dropna=False)
    maps = Gallery().show(_maps(target, volume, caption) for caption, volume in volumes[:MOST_SHOWN])
    changes = Gallery().show(_maps(target, x, caption, change=True) for caption, x in volumes if x.change)
    courses = Gallery().show(_courses(islice(eyes, MOST_SHOWN)))
    parts = [(f"Maps of {len(maps):,} of {total:,} volumes", maps)]
    parts += [("Change since each eye's first visit", changes)]
    parts += [(f"The course of {len(courses):,} of {eyes.ngroups:,} eyes", courses)]
    lead = (
        "Maps are seen as the fundus is, with superior at the top where that is known. The grid lies on the "
        "fovea, or on the middle of the scan if none was found. A change is drawn on the first visit's "
        "places. All figures are a model's, and no grader has checked them."
    )
    _write(path, "Measurements", lead, [part for part in parts if part[1]])


def _maps(target: Segmentation, volume: Volume, caption: str, change: bool = False) -> Drawn:
    layers = target.measure == "thickness"
    names = target.measured[: 1 if layers else _MOST_PANELS]
    figure, drawn = panels(len(names), width=5.2 if layers else 3.6, height=4.2 if layers else 3.0)
    plane = volume.change if change and volume.change else volume.plane(volume.maps)
    y, x = plane.values.shape[1] * plane.slice_um / 2e3, plane.values.shape[2] * plane.column_um / 2e3
    sides = {"R": "temporal ← mm → nasal", "L": "nasal ← mm → temporal"}.get(volume.eye or "", "mm")
    for axes, name, values in zip(drawn, names, plane.values, strict=False):
        colours: dict[str, Any] = {"cmap": "viridis", "vmin": None if layers else 0}
        if change:
            most = max(np.nan_to_num(abs(values)).max(), _LEAST_CHANGE_UM)
            colours = {"cmap": "RdBu_r", "vmin": -most, "vmax": most}
            axes.set_facecolor("#bbbbbb")  # where only one of the visits was scanned
        shown = axes.imshow(values, extent=(-x, x, -y, y), **colours)
        figure.colorbar(shown, ax=axes, label="change (µm)" if change else "thickness (µm)")
        axes.set(title=name, xlabel=sides, ylabel="inferior ← mm → superior" if volume.upright else "mm")
        if layers and volume.macular and not change:
            _grid(axes, volume)
    if volume.fovea and not change:
        caption += f". Fovea: {'from ' * volume.fovea.found}{volume.fovea.source}"
    return Drawn(figure, "change" if change else "maps", caption)


def _grid(axes: "Axes", volume: Volume) -> None:
    radii, turn = np.array(RADII_UM) / 1e3, np.exp(2j * np.pi * np.linspace(0, 1, 97))
    centre = volume.centre_um.conjugate() / 1e3
    axes.set_autoscale_on(False)
    for line in [*(radius * turn for radius in radii), *(radii[[0, -1]] * x for x in turn[12::24])]:
        axes.plot((centre + line).real, (centre + line).imag, color="#dddddd", linewidth=0.8)
    sides = np.array([1j, 1, -1j, -1]) * np.array([1, 1 if volume.eye == "R" else -1] * 2)
    places = [0j, *sides * radii[:2].mean(), *sides * radii[1:].mean()]
    [means] = volume.sectors(1)
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    for place, mean in zip(centre + np.array(places), means, strict=True):
        text = "?" if np.isnan(mean) else f"{mean:.0f}"
        axes.text(place.real, place.imag, text, ha="center", va="center", bbox=box)


def _courses(eyes: Iterable[tuple[Any, pd.DataFrame]]) -> Iterator[Drawn]:
    for key, eye in eyes:
        changing = [name.removesuffix("_change") for name in eye.columns if name.endswith("_change")]
        names = [
            x
            for start in _LEADING
            for x in changing
            if x.startswith(start) and eye[f"{x}_change"].count() > 1
        ]
        if names := names[:_MOST_PANELS]:
            figure, drawn = panels(len(names), height=2.0)
            for axes, name in zip(drawn, names, strict=True):
                comparable = eye[eye[f"{name}_change"].notna()]
                axes.plot(comparable["days_since_first"], comparable[name], marker="o", color=COLOURS[1])
                axes.set(title=name, xlabel="days since the first visit")
            yield Drawn(figure, "course", ", ".join(part for part in key if isinstance(part, str)))


def _write(path: Path, title: str, lead: str, parts: Sequence[tuple[str, list[dict[str, str]]]]) -> None:
    page = TEMPLATES.get_template("pictures.html").render(title=title, lead=lead, parts=parts)
    write_whole(path, page.encode())
