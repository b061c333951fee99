import io
import sys

from rich.console import Console

from octjax.common import progress


def test_a_notebook_without_widgets_gets_lines_and_no_warning(monkeypatch, recwarn):
    lines = []
    notebook = Console(file=io.StringIO(), force_jupyter=True)
    monkeypatch.setattr(notebook, "print", lines.append)
    monkeypatch.setattr(progress, "console", notebook)
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with progress.progress("Reading", 2) as advance:
        advance(2)
    assert lines == ["Reading 2/2"] and not recwarn
