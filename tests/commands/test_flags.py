"""A command's flags are made from its function's signature and docstring."""

import importlib
import inspect
import shlex

import pytest

import octjax
from octjax.commands.flags import COMMANDS, declaration, parse
from octjax.errors import InputError, warn


@pytest.mark.parametrize("command", COMMANDS)
def test_every_argument_of_a_command_is_described(command):
    module = importlib.import_module(f"octjax.commands.{command.split()[0]}")
    arguments = inspect.signature(getattr(module, command.split()[-1])).parameters.values()
    options = {option.name: option for option in declaration(command).options}
    assert {one.name for one in arguments if one.kind != one.VAR_KEYWORD} <= options.keys()
    assert [name for name, option in options.items() if not option.help] == []


@pytest.mark.parametrize(
    ("line", "keywords"),
    [
        ("report a b --out c.html", {"runs": ["a", "b"], "out": "c.html"}),
        (
            "simulate oct --out a --size 32x40 --seed 3",
            {"kind": "oct", "out": "a", "size": (32, 40), "seed": 3},
        ),
        ("inspect a.csv --no-images --json", {"source": "a.csv", "images": False, "as_json": True}),
        (
            "prepare --column Eye=Side --column date=When north=a.csv south=b.csv --channels 3",
            {
                "source": {"north": "a.csv", "south": "b.csv"},
                "columns": {"eye": "Side", "date": "When"},
                "channels": 3,
            },
        ),
        (
            "prepare s --add a --add b --mask-ignore 255 --stratify age,sex --tolerance-days 1.5",
            {"source": "s", "add": ["a", "b"], "mask_ignore": "255", "stratify": "age,sex"}
            | {"tolerance_days": 1.5},
        ),
        (
            "evaluate --data s --workdir w --encoder a=1 b=2 --encoder a=3 --config.seed=4",
            {"store": "s", "workdir": "w", "encoders": {"a": ["1", "3"], "b": ["2"]}}
            | {"config": "label_efficiency", "overrides": {"seed": "4"}},
        ),
        (
            "validate --model m --data s --workdir w --config.seed=4 --config.allow_overlap false "
            "--config.outcome.label=a=b",
            {"model": "m", "store": "s", "workdir": "w", "seed": 4, "allow_overlap": False}
            | {"outcome": {"label": "a=b"}},
        ),
        (
            "embed --encoder e --data s --out f --variants --gpus 0 1",
            {"encoder": "e", "store": "s", "out": "f", "variants": [], "gpus": [0, 1]},
        ),
    ],
)
def test_only_the_flags_that_are_given_become_keywords(line, keywords):
    assert parse(shlex.split(line)) == (line.split()[0], keywords)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect a --column eye", "write ROLE=HEADER"),
        ("inspect a --column eye=A --column eye=B", 'given to both "A" and "B"'),
        ("inspect north=a.csv b.csv", "a site name of its own"),
        ("evaluate --data s --workdir w --encoder run", "give it a name"),
        ("train --config c --data s --workdir w --config.seed 1", "--config.KEY=VALUE"),
        ("validate --model m --data s --workdir w --config.steps=1", "Unknown argument '--config.steps=1'"),
    ],
)
def test_a_badly_written_flag_is_explained(line, message):
    with pytest.raises(InputError, match=message):
        parse(line.split())


def test_a_code_follows_its_message(cli, monkeypatch):
    def fail(**_):
        warn("Look.", code="a-doubt")
        warn("Look again.")
        raise InputError("Mend it.", code="a-fault")

    monkeypatch.setattr("octjax.commands.report.report", fail)
    printed = cli("report a --out b.html").err
    assert printed == "warning: Look. [a-doubt]\nwarning: Look again.\nerror: Mend it. [a-fault]\n"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"skip_bad": "false"}, "--skip-bad takes True or False, not 'false'"),
        ({"channels": 2}, "--channels takes 1 or 3, not 2"),
        ({"slices": None}, "--slices takes 'central' or 'all', not None"),
        ({"similar_ids": "alike"}, "--similar-ids takes 'same' or 'different', not 'alike'"),
    ],
)
def test_python_is_held_to_the_choices_of_the_flags(keywords, message):
    with pytest.raises(InputError, match=message):
        octjax.inspect("visits.csv", **keywords)
