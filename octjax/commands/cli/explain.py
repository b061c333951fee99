"""`octjax explain`."""

import argparse

from octjax.commands.cli.model_flags import add_model_flags, add_truth_flags
from octjax.commands.cli.sources import add_source_options, source_arguments

_KEYWORDS = ("label", "rename_class", "similar_from", "encoder", "task", "overwrite")


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "explain",
        help="show what in each scan a model's result rests on",
        usage="octjax explain --model RUN|FILE --data SOURCE|STORE --out DIR [options]",
        description="Writes pages with a heat map over each scan. Where scans have labels, they also show "
        "the most similar labelled scans and the worst errors. Unlike a report, the pages show scans and "
        "name patients.",
    )
    add_model_flags(parser)
    parser.add_argument("--data", dest="sources", required=True, nargs="+", metavar="SOURCE|STORE")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder to write")
    add_truth_flags(parser)
    parser.add_argument(
        "--similar-from", metavar="STORE", help="where to look for similar labelled scans (default: --data)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace earlier explanations at --out")
    add_source_options(parser, for_learning=False)
    return parser


def run(args: argparse.Namespace) -> None:
    from pathlib import Path

    from octjax.commands.explain import explain
    from octjax.reporting.explanation_pages import INDEX

    source, options = source_arguments(args)
    explain(args.model, source, args.out, **options, **{name: getattr(args, name) for name in _KEYWORDS})
    print(Path(args.out) / INDEX)
