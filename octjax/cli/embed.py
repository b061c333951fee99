"""`octjax embed`."""

import argparse
from pathlib import Path

from octjax.cli.hosts import add_host_flags


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "embed",
        help="write the features of a store's scans",
        description="Writes `features` and `path` to a NumPy archive, row for row with the store.",
    )
    parser.add_argument(
        "--encoder", required=True, help="a run, a weights file, hf:REPO or random:ARCHITECTURE"
    )
    parser.add_argument("--data", required=True, metavar="STORE", help="a folder made by `octjax prepare`")
    parser.add_argument("--out", required=True, metavar="FILE.npz", type=Path)
    add_host_flags(parser)
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.workflows.embed import embed

    scans, features = embed(args.encoder, args.data, args.out).shape
    print(f"{args.out}: {scans:,} scans × {features:,} features")
