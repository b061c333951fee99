"""`octjax report`."""

import argparse


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "report",
        help="draw runs on one page",
        description="Writes one self-contained page for training runs and evaluations.",
    )
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--out", required=True, metavar="FILE.html")
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.commands.report import report

    print(report(args.runs, args.out))
