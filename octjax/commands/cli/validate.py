"""`octjax validate`."""

import argparse
import re

from octjax.commands.cli.config_flags import add_codes_flag, add_grades_flag, add_precision_flag
from octjax.commands.cli.model_flags import add_model_flags, add_truth_flags
from octjax.errors import InputError

_KEYWORDS = ("label", "rename_class", "encoder", "task", "unit", "pooling", "subgroup", "precision")
_SETTINGS = ("grades", "codes", "resamples", "seed", "allow_overlap", "shared_ids")


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "validate",
        help="test a fixed model on an outside cohort",
        description="Tests a model on every scan of a store, with nothing refitted, and says whether its "
        "ranking, threshold and calibration have carried over.",
    )
    add_model_flags(parser)
    parser.add_argument("--data", required=True, metavar="STORE", help="a folder made by `octjax prepare`")
    parser.add_argument("--workdir", required=True, metavar="DIR", help="the folder to write")
    add_truth_flags(parser)
    add_grades_flag(parser)
    add_codes_flag(parser)
    parser.add_argument(
        "--unit", choices=("scan", "visit", "eye", "patient"), default="scan", help="what gets one result"
    )
    parser.add_argument("--pooling", choices=("mean", "max"), default="mean", help="of a unit's scans")
    parser.add_argument(
        "--subgroup", nargs="+", action="extend", default=[], metavar="COLUMN", help="score each group too"
    )
    add_precision_flag(parser)
    add = parser.add_argument_group(
        "settings, as for evaluate", argument_default=argparse.SUPPRESS
    ).add_argument
    add("--config.resamples", dest="resamples", type=int, metavar="N", help="of the patients (default: 2000)")
    add("--config.seed", dest="seed", type=int, metavar="N", help="of the resamples (default: 0)")
    add(
        "--config.allow_overlap", dest="allow_overlap", type=_truth, metavar="True", help="test seen patients"
    )
    add(
        "--config.shared_ids",
        dest="shared_ids",
        metavar="same|different",
        help="who one id is in two cohorts",
    )
    parser.epilog = "For a forecast, --config.outcome.KEY=VALUE says how this store gives its events."
    parser.set_defaults(overrides=[])  # `main` fills it with the arguments that argparse does not know
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.commands.validate import validate
    from octjax.reporting.page import text_answer

    options = {name: getattr(args, name) for name in _KEYWORDS + _SETTINGS if name in args}
    if unknown := [flag for flag in args.overrides if not re.match(r"--config\.outcome\.\w+=", flag)]:
        raise InputError(f"Unknown argument {unknown[0]!r}. See `octjax validate --help`.")
    outcome = dict(flag.removeprefix("--config.outcome.").split("=", 1) for flag in args.overrides)
    finished = validate(args.model, args.data, args.workdir, outcome=outcome, **options)
    print(text_answer(finished))
    print(finished.path / finished.REPORT)


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"write True or False, not {text!r}")
    return text.lower() == "true"
