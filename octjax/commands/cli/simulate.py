"""`octjax simulate`."""

import argparse

from octjax.commands.cli.sources import number_pair
from octjax.simulation import DEFAULT_PATIENTS, DEFAULT_SIZE, KINDS, SCENARIOS, TRIAL_PATIENTS


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    patients = ", ".join(f"{count} for {kind}" for kind, count in DEFAULT_PATIENTS.items())
    sizes = ", ".join(f"{rows}x{columns} for {kind}" for kind, (rows, columns) in DEFAULT_SIZE.items())
    parser = commands.add_parser(
        "simulate",
        help="write a simulated cohort",
        description="Writes simulated images and their manifest, and prints its path.",
    )
    parser.add_argument(
        "kind",
        choices=KINDS,
        help="oct: B-scans of eyes followed for macular degeneration; "
        "rop: vessel maps of preterm infants at seven sites, graded for plus disease",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--scenario",
        choices=SCENARIOS,
        help="for oct. clinic (the default): all stages, irregular visits and three sites; "
        "trial: intermediate AMD, scanned monthly for two years, for measuring forecasts",
    )
    parser.add_argument(
        "--patients",
        type=int,
        metavar="N",
        help=f"each has about ten scans, twenty in the trial, or six maps "
        f"(default: {patients}, {TRIAL_PATIENTS} for the trial)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="(default: %(default)s)")
    parser.add_argument(
        "--size",
        type=number_pair,
        metavar="HxW",
        help=f"in pixels; the field of view stays the same (default: {sizes})",
    )
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.commands.simulate import simulate

    options = {name: getattr(args, name) for name in ("scenario", "patients", "seed", "size")}
    print(simulate(args.kind, args.out, **options))
