"""`octjax export`."""

import argparse


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "export",
        help="write a store as a TFDS dataset",
        description="Writes a store as a TFDS dataset of ArrayRecord files, which TFDS and Grain read.",
    )
    parser.add_argument("source", metavar="STORE")
    parser.add_argument("--out", required=True, metavar="PATH", help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export at --out")
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.workflows.export import export

    print(export(args.source, args.out, overwrite=args.overwrite))
