"""`octjax evaluate`."""

import argparse
import json
from collections import defaultdict

from octjax.commands.cli.config_flags import (
    LABEL_FORMS,
    add_codes_flag,
    add_config_flags,
    add_grades_flag,
    config_from,
)
from octjax.errors import InputError

_KEYWORDS = (
    *("label", "grades", "codes", "rename_class", "sensitivity", "specificity"),
    *("unit", "pooling", "subgroup", "covariate", "cross_validate"),
)


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "evaluate",
        help="compare encoders on a store's labels",
        description="Fits linear probes on each encoder's features, with few labels and many, and scores "
        "them on the store's test split. The same command again reuses the features.",
        conflict_handler="resolve",
    )
    add_config_flags(parser, example="label_efficiency")
    parser.add_argument(
        "--config",
        default="label_efficiency",
        help="a file, or label_efficiency (the default), amd_tasks or conversion; add :small to suit a CPU",
    )
    repeated = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument(
        "--encoder",
        metavar="NAME=ENCODER",
        help="a run, a weights file, hf:REPO, random:ARCHITECTURE or an .npz of features. The first is the "
        "baseline. Give one name to several runs to average over their pretraining seeds",
        **repeated,
    )
    parser.add_argument(
        "--trained",
        metavar="NAME=RUN",
        help="a run of `octjax train`, tested with its own head. Of runs with one name, the same labels and "
        "the same seed, the best on validation is tested",
        **repeated,
    )
    parser.add_argument(
        "--label",
        metavar="COLUMN",
        help=f"what to predict, in place of the config's tasks: {LABEL_FORMS}",
        **repeated,
    )
    add_grades_flag(parser)
    add_codes_flag(parser)
    parser.add_argument("--test-data", metavar="STORE", help="outside cohorts to test on as well", **repeated)
    parser.add_argument(
        "--rename-class",
        metavar="THEIRS=OURS",
        help="count a class of the outside cohorts as one of the task's, as in NORMAL=NO",
        **repeated,
    )
    for metric in ("sensitivity", "specificity"):
        parser.add_argument(
            f"--{metric}",
            type=float,
            metavar="SHARE",
            help=f"choose the threshold that has this {metric} on validation, such as 0.9",
        )
    parser.add_argument(
        "--unit",
        choices=("scan", "visit", "eye", "patient"),
        default="scan",
        help="what gets one result (default: %(default)s)",
    )
    parser.add_argument(
        "--pooling",
        choices=("mean", "max"),
        default="mean",
        help="how the scores of a unit's scans become one (default: %(default)s)",
    )
    parser.add_argument(
        "--subgroup",
        metavar="COLUMN",
        help="score each group too, and against the rest. Cut a measurement as in age=60,75",
        **repeated,
    )
    parser.add_argument(
        "--covariate",
        metavar="COLUMN",
        help="clinical columns for a baseline, to which each encoder is then added",
        **repeated,
    )
    parser.add_argument(
        "--cross-validate",
        type=int,
        default=0,
        metavar="K",
        help="test every labelled patient once, in K folds, in place of the store's splits",
    )
    parser.epilog = "Change any field with --config.KEY=VALUE, as in --config.subsets.sizes=100,1000."
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.commands.evaluate import evaluate
    from octjax.reporting.tables import text_table

    finished = evaluate(
        config_from(args),
        args.data,
        args.workdir,
        encoders=_sources_by_name(args.encoder, "--encoder"),
        trained=_sources_by_name(args.trained, "--trained"),
        test_store=args.test_data,
        **{name: getattr(args, name) for name in _KEYWORDS},
    )
    summary = json.loads((finished.path / finished.SUMMARY).read_bytes())
    print(text_table(finished.results, summary["tasks"]))
    print(finished.path / finished.REPORT)


def _sources_by_name(arguments: list[str], flag: str) -> dict[str, list[str]]:
    sources = defaultdict(list)
    for argument in arguments:
        name, _, source = argument.partition("=")
        if not (name and source):
            raise InputError(f"{flag} {argument}: give it a name for the report, as in {flag} mine=PATH.")
        sources[name].append(source)
    return sources
