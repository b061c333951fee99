"""`octjax prepare`."""

import argparse


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser("prepare", help="read scans into a store")
    parser.add_argument("source")
    parser.add_argument("--out", required=True)
    parser.add_argument("--size", default="208x256", metavar="HxW")
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.workflows.prepare import prepare

    height, width = map(int, args.size.split("x"))
    print(prepare(args.source, args.out, size=(height, width)))
