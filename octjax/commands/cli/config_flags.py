"""The flags of every command that runs a config."""

import argparse
from typing import TYPE_CHECKING

from octjax.commands.cli.hosts import add_host_flags
from octjax.errors import InputError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

LABEL_FORMS = (
    "COLUMN, COLUMN=A,B (against all others), COLUMN=A,B:C,D, COLUMN=:C (all others against C), "
    "COLUMN@DAYS (conversion within), COLUMN@time (time to that event) or layers"
)


def add_config_flags(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument(
        "--config",
        required=True,
        help=f"a file or a bundled name: {example} is the paper's setting, {example}:small suits a CPU, and "
        f"{example}:smoke takes seconds",
    )
    parser.add_argument("--data", required=True, metavar="STORE", help="a folder made by `octjax prepare`")
    parser.add_argument("--workdir", required=True, metavar="RUN", help="the folder to write")
    parser.epilog = "Change any field with --config.KEY=VALUE, as in --config.optimizer.learning_rate=1e-3."
    parser.set_defaults(overrides=[])  # `main` fills it with the arguments that argparse does not know


def add_training_flags(parser: argparse.ArgumentParser, example: str) -> None:
    add_config_flags(parser, example)
    parser.add_argument("--profile", action="store_true", help="trace a few steps into RUN/tensorboard")
    add_host_flags(parser)


def add_codes_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--codes",
        nargs="+",
        action="extend",
        default=[],
        metavar="COLUMN=CODE,CODE",
        help="values that mean missing, as in letters=999,UNK; or COLUMN=numbers if it has none, or "
        "COLUMN=classes if each number stands for a class",
    )


def add_grades_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--grades",
        default=(),
        metavar="MILDEST,...,WORST",
        help="the order of a task's classes, for weighted kappa and for a --unit whose scans differ",
    )


def add_precision_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=("float32", "bfloat16", "auto"),
        default="float32",
        help="bfloat16 is for speed on an accelerator, and changes the results (default: %(default)s)",
    )


def config_from(args: argparse.Namespace) -> "ConfigDict":
    from octjax.training.config.loading import load_config

    overrides = {"profile": "True"} if vars(args).get("profile") else {}
    for flag in args.overrides:
        key, equals, value = flag.removeprefix("--config.").partition("=")
        if not (flag.startswith("--config.") and equals):
            raise InputError(f"Unknown argument {flag!r}. Config fields are set with --config.KEY=VALUE.")
        overrides[key] = value
    return load_config(args.config, overrides)
