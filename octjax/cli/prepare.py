"""`octjax prepare`."""

import argparse

from octjax.cli.sources import add_source_arguments, source_arguments


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "prepare",
        help="read scans into a store",
        usage="octjax prepare SOURCE... --out STORE [options]\n"
        "       octjax prepare STORE --labels TABLE [options]",
        description="Reads scans into a store, split by patient; or updates the labels of a store.",
    )
    parser.add_argument("--out", metavar="STORE", help="the folder to write")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a store at --out, or a store's differing labels"
    )
    parser.add_argument(
        "--cohort",
        metavar="NAME",
        help="stores of one cohort share their patient ids (default: the source's folder)",
    )
    add_source_arguments(parser)
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.workflows.prepare import prepare

    source, options = source_arguments(args)
    print(prepare(source, args.out, cohort=args.cohort, overwrite=args.overwrite, **options))
