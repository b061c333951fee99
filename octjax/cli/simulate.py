"""`octjax simulate`."""

import argparse

from octjax.cli.sources import number_pair
from octjax.simulation import DEFAULT_PATIENTS, DEFAULT_SIZE, KINDS


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "simulate",
        help="write a simulated cohort",
        description="Writes simulated scans, their layer surfaces and a manifest, and prints its path.",
    )
    parser.add_argument("kind", choices=KINDS, help="oct: B-scans of eyes followed for macular degeneration")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--patients",
        type=int,
        default=DEFAULT_PATIENTS,
        metavar="N",
        help="each has about ten scans (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="(default: %(default)s)")
    parser.add_argument(
        "--size",
        type=number_pair,
        default="{}x{}".format(*DEFAULT_SIZE),
        metavar="HxW",
        help="in pixels; the field of view stays the same (default: %(default)s)",
    )
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.workflows.simulate import simulate

    print(simulate(args.kind, args.out, patients=args.patients, seed=args.seed, size=args.size))
