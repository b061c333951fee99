"""`octjax prepare`."""

import argparse
from typing import Any

from octjax.commands.cli.sources import add_source_arguments, source_arguments


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "prepare",
        help="read scans into a store",
        usage="octjax prepare SOURCE... --out STORE [options]\n"
        "       octjax prepare STORE --add SOURCE... [options]\n"
        "       octjax prepare STORE --withdraw PATIENT...\n"
        "       octjax prepare STORE --labels TABLE [options]",
        description="Reads scans into a store, split by patient; or changes a store's scans or labels.",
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
    add = parser.add_argument_group("when the cohort changes").add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add(
        "--add",
        metavar="SOURCE",
        help="append the scans that the store lacks; nobody changes split",
        **several,
    )
    add("--withdraw", metavar="PATIENT", help="remove these patients, and keep them out", **several)
    add("--splits-from", metavar="STORE", help="keep that store's splits, and leave out who withdrew from it")
    add_source_arguments(parser)
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.commands.prepare import prepare

    source, options = source_arguments(args)
    add = source_arguments(argparse.Namespace(sources=args.add))[0] if args.add else None
    changes = {"add": add, "withdraw": args.withdraw, "splits_from": args.splits_from}
    print(prepare(source, args.out, cohort=args.cohort, overwrite=args.overwrite, **changes, **options))
