"""The paths and names in docs/architecture.md are those of the code."""

import ast
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = re.sub(r"```.*?```", "", (ROOT / "docs" / "architecture.md").read_text("utf-8"), flags=re.DOTALL)
SECTIONS = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", PAGE, re.MULTILINE))


def paths(text):
    """Those that a text names. A file still to be written, NAME.py, stands for its folder."""
    named = re.findall(r"`([\w./]*(?:/|\.(?:py|md|txt|toml)))`", text)
    named = [name.removesuffix("NAME.py") for name in named]
    return [ROOT / name if (ROOT / name).exists() else ROOT / "octjax" / name for name in named]


def defined(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def faults(text):
    """The paths that do not exist, and the names that none of the named files defines."""
    files = [path for path in paths(text) if path.suffix == ".py" and path.exists()]
    known = {name for file in files for name in defined(file)}
    missing = [path.name for path in paths(text) if not path.exists()]
    return missing + [name for name in re.findall(r"`(\w+)`", text) if name not in known]


def test_every_path_exists():
    assert len(paths(PAGE)) > 50 and [path for path in paths(PAGE) if not path.exists()] == []


def test_each_name_is_defined_in_a_file_beside_it():
    rows = SECTIONS["What a change touches"].strip().splitlines()
    paragraphs = (SECTIONS["The interfaces"] + SECTIONS["Options, errors and stored data"]).split("\n\n")
    assert len(rows) > 10 and {text: faults(text) for text in rows + paragraphs if faults(text)} == {}


@pytest.mark.parametrize(
    ("text", "fault"), [("`Views` in `losses.py`", "Views"), ("`gone/NAME.py`", "gone"), ("`no.py`", "no.py")]
)
def test_a_wrong_name_or_path_is_found(text, fault):
    assert faults(text) == [fault]


def test_the_folders_are_all_there_in_the_order_of_their_imports():
    listed = re.findall(
        r"`(\w+)/`", " ".join(re.findall(r"^\|(.*?)\|", SECTIONS["The folders"], re.MULTILINE))
    )
    order = runpy.run_path(ROOT / "tests" / "test_imports.py")["ORDER"]
    parts = dict.fromkeys(part.partition(".")[0] for part in order)
    assert listed == [part for part in parts if (ROOT / "octjax" / part).is_dir() and part != "configs"]
