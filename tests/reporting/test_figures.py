import base64
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from octjax.common.drawing import address, look, panels
from octjax.reporting.rendering import Drawn, Gallery

SITES = [f"the hospital number {number}" for number in range(8)]


def draw(places, labels, scale="linear"):
    """Returns the picture, and the labels of its x axis."""
    with look():
        figure, [axes] = panels(1)
        axes.set(xscale=scale, xlim=(min(places) * 0.9, max(places) * 1.1))
        axes.set_xticks(places, labels)
        return address(figure), axes.get_xticklabels()


@pytest.mark.parametrize(
    ("places", "labels", "scale", "kept"),
    [
        ([20, 21, 100, 1_000, 1_104], ["20", "21", "100", "1,000", "1,104"], "log", ["21", "100", "1,104"]),
        (range(1, 9), SITES, "linear", SITES),
    ],
)
def test_ticks_do_not_collide_and_no_name_is_dropped(places, labels, scale, kept):
    _, ticks = draw(places, labels, scale)
    assert [tick.get_text() for tick in ticks] == kept
    assert all(left.get_window_extent().x1 < right.get_window_extent().x0 for left, right in pairwise(ticks))


def test_any_name_is_text_in_a_valid_svg():
    drawn, _ = draw([1], ["$\\frac$</text>\x0b&"])
    svg = ElementTree.fromstring(base64.b64decode(drawn.partition(",")[2]))
    assert "$\\frac$</text> &" in svg.itertext()


def test_saving_again_removes_only_the_figures_that_octjax_drew(tmp_path):
    earlier, later = Gallery(), Gallery()
    earlier.show([Drawn(panels(1)[0], "task")], "old")
    later.show([Drawn(panels(1)[0], "New")], "../眼")
    earlier.save(tmp_path)
    (tmp_path / "figures" / "02-mine.svg").write_text("<svg/>")
    later.save(tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*.svg")) == ["01-new.svg", "02-mine.svg"]
