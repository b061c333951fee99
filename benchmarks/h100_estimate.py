"""Compiles the plain path and each variant for an H100, without one, and counts what the programs would do.

    pip install jax-cuda13-plugin jax-cuda13-pjrt     at JAX's own version
    pip install nvidia-cuda-nvcc nvidia-cudnn-cu13    unless CUDA 13 and cuDNN are installed
    python benchmarks/h100_estimate.py --json FILE

The figures are estimates from the compiler. Nothing is run, so they say nothing certain about speed. Steps
are in bfloat16, without autotuning. Bytes moved are the kernels' operands and results. A call of cuDNN or
cuBLAS counts as one kernel, and cuDNN's scratch memory is left out. A ViT's products all go to cuBLAS, as
Triton's need tuning.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import throughput  # noqa: F401  (first: it finds octjax)

# isort: split
from device_checks.h100 import PRECISION
from device_checks.parts import Part, Row, describe_failure, exit_on_termination, run_parts
from device_checks.steps import CPU_ONLY, WORKLOADS
from throughput.records import save, versions

NOTE = (
    "An estimate, not a measurement: compiled for an H100 without one and without autotuning, and never run. "
    "Figures are for one step on each device. Bytes moved are the kernels' operands and results, each "
    "counted once. A call of cuDNN or cuBLAS counts as one kernel, and cuDNN's scratch memory is left out."
)
VARIANTS = [name for name in WORKLOADS if name not in CPU_ONLY]
DEVICES = {"byol_me": 8}  # where the variant is meant to save all-reduces


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--json", type=Path, metavar="FILE", help="written again after each row")
    add("--variants", nargs="+", choices=VARIANTS, default=VARIANTS, help="default: all")
    add("--minutes", type=float, default=20, help="the most that a compilation takes (default: 20)")
    arguments = parser.parse_args()
    rows: list[Row] = []
    report = {"estimate": True, "note": NOTE, "precision": PRECISION, "versions": versions(), "rows": rows}
    save(report, arguments.json)  # a path that cannot be written fails now
    exit_on_termination()
    print(NOTE, flush=True)

    programs = dict.fromkeys(
        (WORKLOADS[variant], chosen) for variant in arguments.variants for chosen in ((), (variant,))
    )
    with tempfile.TemporaryDirectory() as scratch:
        for workload, chosen in programs:
            devices = DEVICES.get(workload, 1)
            # A process each, as the compiler may abort where it needs a card. No real GPU is used.
            settings = {"workload": workload, "variants": chosen, "devices": devices}
            part = Part(workload, "device_checks.h100:estimate", settings, {"JAX_PLATFORMS": "cpu"})
            for row in list(run_parts([part], time.time() + 60 * arguments.minutes, Path(scratch))):
                rows.append(
                    {"workload": row.pop("part"), "variant": "+".join(chosen) or "plain", "devices": devices}
                    | row
                )
                save(report, arguments.json)
                print(describe(rows[-1]), flush=True)
    return int(any("error" in row for row in rows))


def describe(row: Row) -> str:
    name = "{workload:<9} {variant:<18} on {devices}".format_map(row)
    if "error" in row:
        return f"{name}: {describe_failure(row)}"
    moved, peak = row["bytes_moved"] / 1e9, row["peak_memory_bytes"] / 1e9
    counts = f"{row['kernels']:,} kernels" + f", {row['all_reduces']} all-reduces" * (row["devices"] > 1)
    return f"{name}: estimated {moved:.1f} GB moved, {peak:.1f} GB at the peak, {counts}"


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
