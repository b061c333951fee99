"""`octjax embed`."""

import argparse
from pathlib import Path

from octjax.commands.cli.config_flags import add_precision_flag
from octjax.commands.cli.hosts import add_host_flags


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "embed",
        help="write the features of a store's scans",
        description="Writes `features` and `path` to a NumPy archive, row for row with the store.",
    )
    parser.add_argument("--encoder", required=True, help="a run, weights, hf:REPO or random:ARCHITECTURE")
    parser.add_argument("--data", required=True, metavar="STORE", help="a folder made by `octjax prepare`")
    parser.add_argument("--out", required=True, metavar="FILE.npz", type=Path)
    add_precision_flag(parser)
    parser.add_argument(
        "--variants",
        nargs="*",
        metavar="NAME",
        help="other ways to compute the same features; none is the plain way (default: those timed faster)",
    )
    add_host_flags(parser)
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.commands.embed import embed

    embeddings = embed(args.encoder, args.data, args.out, precision=args.precision, variants=args.variants)
    scans, features = embeddings.shape
    print(f"{args.out}: {scans:,} scans × {features:,} features")
