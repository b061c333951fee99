"""`octjax demo`."""

import argparse
import shlex
import shutil
import sys
from pathlib import Path

from octjax.common.progress import console

CLOSING = """
These scans are simulated, so the figures say nothing about real eyes.{smoke}

Scores on test patients, with 95% intervals. Each model was trained once.

{overview}

The report: {report}

For your own scans, list their path, patient_id, eye, date and diagnosis in visits.csv. Then:

  {octjax} prepare visits.csv --out store
  {octjax} pretrain --config simclr_me:small --data store --workdir run
  {octjax} evaluate --config label_efficiency:small --data store --workdir comparison \\
      --label diagnosis --encoder random=random:resnet_small mine=run"""


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "demo",
        help="start here: from a simulated cohort to one report, in minutes on a CPU",
        description="Simulates a cohort, pretrains an encoder, compares it with an untrained one, "
        "forecasts conversion, federates, and writes one report. It downloads nothing. The same command "
        "again resumes it.",
    )
    parser.add_argument(
        "--workdir",
        default="octjax-demo",
        metavar="DIR",
        help="a new or empty folder, or an earlier demo's (default: %(default)s)",
    )
    parser.add_argument(
        "--smoke", action="store_true", help="only check that every step runs, on too little to learn from"
    )
    return parser


def run(args: argparse.Namespace) -> None:
    console.print("Loading JAX")  # the first import after installing takes a while
    from octjax.commands.demo import demo
    from octjax.reporting.overview import text_overview

    runs, report = demo(args.workdir, "smoke" if args.smoke else "small")
    smoke = " With --smoke, they are also luck." * args.smoke
    print(CLOSING.format(smoke=smoke, overview=text_overview(runs), report=report, octjax=_program()))


def _program() -> str:
    """Returns the command that starts octjax. After `make demo`, plain `octjax` is not on the PATH."""
    if shutil.which("octjax"):
        return "octjax"
    script = sys.argv[0]
    return shlex.join([script] if Path(script).stem == "octjax" else [sys.executable, "-m", "octjax"])
