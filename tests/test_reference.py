"""docs/reference.md names all that is offered and nothing else; the other pages agree with it."""

import argparse
import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from flax.traverse_util import flatten_dict

import octjax
import octjax.configs
from octjax.commands.cli.main import COMMANDS
from octjax.inference.encoder import Encoder
from octjax.ingest.options import Options
from octjax.storage.run import Run
from octjax.storage.store import Store
from octjax.training.objectives.base import Batch, Weights

ROOT = Path(__file__).parents[1]
REFERENCE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CLASSES = {
    "store": Store,
    "run": Run,
    "encoder": Encoder,
    "rule": octjax.PairRule,
    "objective": octjax.Objective,
    "batch": Batch,
    "weights": Weights,
}
# Public only because other parts of octjax use them.
NOT_OFFERED = {
    "store": "surfaces",
    "rule": "needs_partners",
    "run": "logged_rows has_results is_study federation at_sites info begun stored_record score_tables",
    "encoder": "network preprocessing channels variables forecaster origin trained_gaps_days fingerprint "
    "describe embed_views embed_rows fit_views readout with_readout shape_multiple source preprocessing_for "
    "at_size embed_with in_float32 shares_layers",
}


def code(text):
    return re.findall(r"`([^`]+)`", text)


def rows(title):
    """Of every table whose first heading starts so: the code in that heading, then in each cell of a row."""
    for table in re.findall(rf"^\| {title}\b.*\n(?:\|.*\n)+", REFERENCE, re.MULTILINE):
        head, _, *body = ([code(cell) for cell in line.split("|")[1:-1]] for line in table.splitlines())
        yield from ([head[0], *row] for row in body)


def as_written(name, thing):
    """A name as the page has it: a function with its arguments and defaults."""
    if not inspect.isfunction(thing):
        return name
    arguments = inspect.signature(thing).parameters.values()
    bare = [own.replace(annotation=own.empty) for own in arguments if own.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def kind_of(key):
    """The tasks share their fields, and so do the probes."""
    return re.sub(r"^probes\.\w+\.", "probes.NAME.", re.sub(r"^(tasks\.\w+|outcome)\.", "task.", key))


@pytest.fixture(scope="module")
def flags():
    """By command."""
    commands = argparse.ArgumentParser().add_subparsers()
    for command in COMMANDS:
        command.add_parser(commands)
    found = {}
    parsers = dict(commands.choices)
    [actions] = parsers.pop("consortium")._subparsers._group_actions
    for name, parser in (parsers | {f"consortium {name}": x for name, x in actions.choices.items()}).items():
        shown = [action for action in parser._actions if action.help != argparse.SUPPRESS]
        found[name] = {flag for action in shown for flag in action.option_strings} - {"-h", "--help"}
        if parser.get_default("overrides") is not None:
            found[name].add("--config.KEY=VALUE")
    return found


@pytest.fixture(scope="module")
def keys():
    """By bundled config, at any size."""
    names = [module.name for module in pkgutil.iter_modules(octjax.configs.__path__) if module.name[0] != "_"]
    return {
        name: {
            key
            for size in ("paper", "small", "smoke")
            for key in flatten_dict(octjax.load_config(f"{name}:{size}").to_dict(), sep=".")
        }
        for name in names
    }


def test_it_has_every_python_name_with_its_arguments():
    offered = {f"octjax.{name}": getattr(octjax, name) for name in octjax.__all__}
    for part in "octjax.losses", "octjax.consortium":
        module = offered.pop(part)
        offered |= {f"{part}.{name}": getattr(module, name) for name in module.__all__}
    for instance, cls in CLASSES.items():
        fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
        for name in {*vars(cls), *fields} - set(NOT_OFFERED.get(instance, "").split()):
            if name[0] != "_" and not name.isupper():
                offered[f"{instance}.{name}"] = getattr(cls, name, None)
    named = {name for _, names, _ in rows("Name") for name in names}
    assert named == {as_written(name, thing) for name, thing in offered.items()}


def test_it_has_every_command_with_its_flags(flags):
    named = {re.match("[a-z]+( [a-z]+)?", usage)[0]: set(own) for _, [usage], _, own in rows("Command")}
    for commands, shared, _ in rows("Flags of"):
        for command in commands:
            named[command].update(shared)
    assert {command: {flag.split()[0] for flag in own} for command, own in named.items()} == flags


def test_the_keywords_for_a_source_are_its_flags(flags):
    keywords = {field.name for field in dataclasses.fields(Options)}
    spelt = {flag.removeprefix("--").replace("-", "_") for flag in flags["prepare"] & flags["inspect"]}
    assert keywords - spelt == {"columns", "label_columns"} and spelt - keywords == {"column", "label_column"}


def test_it_has_every_config_and_key(keys):
    assert {name for _, names, _ in rows("Config") for name in names} == set(keys)
    named = {".".join([*section, key]) for section, own, *_ in rows("Key") for key in own}
    assert named == {kind_of(key) for own in keys.values() for key in own}


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "performance"], ids=lambda p: p.stem)
def test_the_flags_in_a_pages_prose_exist(page, flags, keys):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    known = {"--help", "--version", "--config.KEY", *(flag for own in flags.values() for flag in own)}
    known |= {f"--config.{kind_of(key)}" for own in keys.values() for key in own}
    known |= {f"{flag.rpartition('.')[0]}.*" for flag in known}
    # These are SLURM's and TFDS's.
    known |= {"--ntasks-per-node", "--gpus-per-task", "--gpu-bind", "--file_format"}
    spans = " ".join(span for span in code(prose) if span.startswith(("--", "octjax ")))
    for flag in re.findall(r"--[\w.-]*[\w*]", spans):
        key = flag.removeprefix("--config.")
        assert (flag if key == flag else f"--config.{kind_of(key)}") in known


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*PAGES, *(ROOT / "notebooks").glob("*.ipynb")]:
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page.name} links to {file}#{anchor}"
