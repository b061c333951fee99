"""The generated reference describes all that is offered, and the other pages agree with the code."""

import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest

from octjax.commands.flags import COMMANDS, declaration

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(ROOT / "docs" / "generate.py")


@pytest.fixture(scope="module")
def generated(generator):
    return generator["pages"]()


def code(page):
    """What a page has between backticks, outside its blocks of code."""
    return re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL))


def test_every_name_flag_and_key_has_a_description(generator, generated):
    assert generator["undescribed"] == []


def test_a_key_without_a_description_is_noticed(generator, monkeypatch):
    @dataclass
    class Section:
        bare: int

    monkeypatch.setitem(generator["item"].__globals__, "undescribed", noticed := [])
    for _, name, text in generator["keys"](Section):
        generator["item"](name, text)
    assert noticed == ["bare"]


def test_the_flags_and_keys_in_prose_exist(generated):
    flags = {option.usage.split(" ")[0] for command in COMMANDS for option in declaration(command).options}
    flags |= {"--help", "--config.KEY", "--config.outcome.KEY"}
    flags |= {"--gpus-per-task", "--gpu-bind", "--file_format"}  # SLURM's and TFDS's
    [configs] = [text for path, text in generated.items() if path.stem == "config"]
    for section, body in re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", configs, re.MULTILINE):
        start = "--config." if section == "Top-level keys" else f"--config.{section}."
        flags |= {start + key for key in re.findall(r"^- `(\w+)`", body, re.MULTILINE)}
    for page in PAGES:
        spans = " ".join(span for span in code(page) if span.startswith(("--", "octjax ")))
        spans = re.sub(r"--config\.(tasks\.\w+|outcome)\.(?!KEY)", "--config.task.", spans)
        assert set(re.findall(r"--[\w.-]*\w", spans)) <= flags, page.name


def test_the_pages_that_the_source_and_the_notebooks_name_exist():
    files = [file for pattern in ("*/**/*.py", "notebooks/*.ipynb") for file in ROOT.glob(pattern)]
    for file in (
        own for own in files if own.relative_to(ROOT).parts[0] in ("octjax", "benchmarks", "notebooks")
    ):
        for page, anchor in re.findall(r"(docs/[\w/-]+\.md)#?([\w-]*)", file.read_text("utf-8")):
            assert (ROOT / page).exists(), f"{file.name} names {page}"
            headings = re.findall(r"^#+ (.*)", (ROOT / page).read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in ["", *anchors], f"{file.name} names {page}#{anchor}"


def test_the_generated_pages_are_current(generated):
    assert sorted(generated) == sorted((ROOT / "docs" / "reference" / "generated").iterdir())
    for path, text in generated.items():
        assert path.read_text("utf-8") == text, "Run `make docs`, and commit the pages that it writes."
