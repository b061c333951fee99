"""The flags of every command that applies a fitted model."""

import argparse


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        required=True,
        metavar="RUN|FILE",
        help="a run of train, federate or evaluate, or a file from `octjax export RUN --model`",
    )
    parser.add_argument("--encoder", metavar="NAME", help="of an evaluation (default: best on validation)")


def add_truth_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say which task is meant, and where these scans have its labels."""
    parser.add_argument("--task", metavar="NAME", help="of a model that predicts several")
    parser.add_argument(
        "--label", default="", metavar="COLUMN", help="the column with the truth (default: as in training)"
    )
    parser.add_argument(
        "--rename-class",
        nargs="+",
        action="extend",
        default=[],
        metavar="THEIRS=OURS",
        help="count a class of these scans as one of the model's, as in NORMAL=NO",
    )
