"""Checks and times octjax on the accelerator that is present, within nine minutes. Please send us the file.

    python benchmarks/accelerator.py --json FILE
    python benchmarks/accelerator.py --json FILE --parts main_job
    python benchmarks/accelerator.py --json FILE --parts vits

commands      every command at smoke size, with its results compared with the CPU's
paper         the paper's step beside tuned and usual PyTorch
resnet50      ResNet-50's training images a second
variants      each variant against the plain path

These two run only if --parts names them, as each may take the nine minutes:

main_job      from files to scores, beside tuned PyTorch
vits          training ViT-S, ViT-B and ViT-L, beside tuned PyTorch

The file names no user, host or home folder. On a CPU this is a rehearsal at small sizes, whose speeds mean
nothing. The file is written as it goes, and a part that fails does not stop the others. It sets each figure
beside its target for one H100, from device_checks/targets.py.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import throughput  # noqa: F401  (first: it finds octjax)

# isort: split
from device_checks.agreement import check_commands
from device_checks.parts import Part, Row, describe_failure, exit_on_termination, run_parts
from device_checks.speeds import VIT_BATCH_SIZES, compilations
from device_checks.targets import targets
from throughput.records import save

PARTS = ("commands", "paper", "resnet50", "variants")
LONG_PARTS = ("main_job", "vits")
METHODS = ("byol_me", "simclr_me", "tc")
# Those of a group share a process, so that they are compiled side by side.
VARIANT_GROUPS = (
    ("fused_resnet", "joined_views"),
    ("fused_attention", "merged_layers", "prefetch"),
    ("matmul_convolution", "flat_products", "onednn_matmul", "onednn_convolution"),
)
LAST_SECONDS = 15  # kept back for ending the parts, removing their files and leaving
LEAST_SECONDS = 15  # with less than this left, no part is started
REHEARSAL = "This is a rehearsal on a CPU, at small sizes. Its speeds say nothing about an accelerator."


class Turn(NamedTuple):
    part: str  # as --parts names it
    share: float  # of the whole time
    run: Callable[[float], Iterator[Row]]  # takes its deadline


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--json", type=Path, metavar="FILE", required=True, help="written again after each row")
    add("--parts", nargs="+", choices=PARTS + LONG_PARTS, default=PARTS, help="default: the first four")
    add("--methods", nargs="+", choices=METHODS, default=METHODS[:1], help="for `paper` (default: byol_me)")
    add("--minutes", type=float, default=9, help="the most that all of it takes (default: 9)")
    add("--data", metavar="MANIFEST", help="for `main_job` (default: simulated scans, and a random start)")
    add("--label", metavar="COLUMN", help="for `main_job`")
    add("--start", metavar="ENCODER", help="for `main_job`")
    arguments = parser.parse_args()
    if not 1 <= arguments.minutes < float("inf"):
        parser.error(f"--minutes must be 1 or more, not {arguments.minutes:g}")
    arguments.methods = list(dict.fromkeys(arguments.methods))
    return arguments


def plan(
    hardware: dict[str, Any], methods: Sequence[str], job_flags: dict[str, str], scratch: Path
) -> list[Turn]:
    """The most valuable first. The shares add up to more than 1, so slow compilers cost the last rows."""
    platform, cores = hardware["platform"], hardware["cores"]

    def paper(method: str, system: str, share: float) -> Turn:
        def run(deadline: float) -> Iterator[Row]:
            names = {"method": method, "system": system}
            if system != "octjax" and (reason := why_no_peers(platform)):
                yield {"part": "paper"} | names | {"skipped": reason}
                return
            setting = {"platform": platform, "cores": cores, "deadline": deadline, "scratch": str(scratch)}
            for row in run_parts(
                [Part("paper", "device_checks.speeds:paper_step", names | setting)], deadline, scratch
            ):
                yield {"part": "paper"} | names | row

        return Turn("paper", share, run)

    def variants(names: Sequence[str], share: float) -> Turn:
        # The plain ResNet-50 is compiled once, and kernels that were tuned for the paper's step are known.
        cache = {"JAX_COMPILATION_CACHE_DIR": str(compilations(scratch, methods[0], "octjax"))}
        part = Part("variants", "device_checks.variants:time_variants", {"names": names}, cache)

        def run(deadline: float) -> Iterator[Row]:
            waiting = list(names)
            for row in run_parts([part], deadline, scratch):
                if "variant" in row:
                    waiting.remove(row["variant"])
                    yield row
                else:  # the process failed, and with it the variants that have no row yet
                    yield from [row | {"variant": name} for name in waiting] or [row]

        return Turn("variants", share, run)

    def beside_peer(name: str, function: str, share: float, **arguments: Any) -> Turn:
        def run(deadline: float) -> Iterator[Row]:
            names = {"part": name} | {key: arguments[key] for key in arguments.keys() & {"model"}}
            if reason := why_no_peers(platform):
                yield names | {"system": "torch-tuned", "skipped": reason}
            setting = {"systems": ["octjax"] if reason else ["octjax", "torch-tuned"], "platform": platform}
            part = Part(name, f"device_checks.speeds:{function}", arguments | setting)
            yield from (names | row for row in run_parts([part], deadline, scratch))

        return Turn(name, share, run)

    resnet50 = Part("resnet50", "device_checks.speeds:resnet50", {"platform": platform})
    systems = {"octjax": 0.4, "torch-tuned": 0.5, "torch-usual": 0.15}
    first = {system: paper(methods[0], system, share) for system, share in systems.items()}
    return [
        Turn("commands", 0.4, lambda deadline: check_commands(platform, cores, deadline, scratch)),
        beside_peer("main_job", "main_job", 0.5, flags=job_flags),
        first["octjax"],
        first["torch-tuned"],
        Turn("resnet50", 0.2, lambda deadline: run_parts([resnet50], deadline, scratch)),
        *(beside_peer("vits", "vit", 0.3, model=model) for model in VIT_BATCH_SIZES),
        first["torch-usual"],
        *(variants(names, 0.3) for names in VARIANT_GROUPS),
        *(paper(method, system, share) for method in methods[1:] for system, share in systems.items()),
    ]


def why_no_peers(platform: str) -> str:
    if platform == "tpu":
        return "the PyTorch peers do not run on a TPU"
    missing = [name for name in ("torch", "torchvision") if not importlib.util.find_spec(name)]
    return f"{missing[0]} is not installed (the `peers` extra)" if missing else ""


def take_turns(turns: Sequence[Turn], seconds: float, end: float) -> Iterator[Row]:
    """Yields all rows by `end`. A turn has its share of `seconds`, and what no later turn may need."""
    for number, turn in enumerate(turns):
        now, later = time.time(), sum(other.share for other in turns[number + 1 :])
        deadline = min(max(now + turn.share * seconds, end - later * seconds), end)
        yield from turn.run(deadline if end - now >= LEAST_SECONDS else now)


def describe(row: Row) -> str:
    names = (row.get(key) for key in ("command", "side", "method", "model", "system", "variant"))
    name = f"{row['part']:<9} {' '.join(filter(None, names)):<22}"
    if "error" in row:
        return f"{name} ERROR: {describe_failure(row)}"
    if "skipped" in row:
        return f"{name} skipped: {row['skipped']}"
    if row["part"] == "main_job":
        return f"{name} {row['seconds']:,.0f} s, AUROC {row['auroc']}"
    if "system" in row:
        return f"{name} {row['images_per_second']:,.0f} images/s"
    speed = "{speed_ratio:.2f}× the plain path's speed ({lowest:.2f} to {highest:.2f}); " * ("variant" in row)
    return f"{name} " + (speed + "differs by {largest_difference:g}, within {tolerance:g}").format_map(row)


def main() -> int:
    started, arguments = time.time(), parse_arguments()
    seconds = 60 * arguments.minutes
    end = started + seconds - LAST_SECONDS
    report: dict[str, Any] = {"finished": False, "minutes": arguments.minutes, "parts": arguments.parts}
    rows: list[Row] = []
    save(report, arguments.json)  # a path that cannot be written fails now
    exit_on_termination()

    def record(row: Row) -> None:
        rows.append(row | {"at_seconds": round(time.time() - started)})
        if "hardware" in report:
            report["targets"] = targets(rows, arguments.methods, report["hardware"]["device"])
        save(report | {"rows": rows}, arguments.json)
        print(describe(row), flush=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch, asking = Path(folder), Part("machine", "device_checks.speeds:describe_machine")
        machine = list(run_parts([asking], min(started + 60, end), scratch))[-1]
        if "error" in machine:
            record(machine)
            return 1
        hardware = machine["hardware"]
        report |= {
            "rehearsal": hardware["platform"] == "cpu",
            "hardware": hardware,
            "versions": machine["versions"],
        }
        if report["rehearsal"]:
            report["note"] = REHEARSAL
            os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # most of a rehearsal goes on compiling
        save(report, arguments.json)
        print(report.get("note", f"On {hardware['device']}, with {hardware['cores']} CPU cores."), flush=True)
        flags = {
            f"--{name}": value for name in ("data", "label", "start") if (value := vars(arguments)[name])
        }
        turns = plan(hardware, arguments.methods, flags, scratch)
        turns = [turn for turn in turns if turn.part in arguments.parts]
        with closing(take_turns(turns, seconds, end)) as coming:
            for row in coming:
                record(row)

    report |= {"finished": True, "wall_seconds": round(time.time() - started)}
    save(report | {"rows": rows}, arguments.json)
    print(
        "\nThe targets for one H100" + ", which a rehearsal cannot meet or miss" * report["rehearsal"] + ":"
    )
    for target in report["targets"]:
        measured = "not measured" if target["measured"] is None else f"{target['measured']:,g}"
        verdict = {True: ", met", False: ", missed", None: ""}[target["met"]]
        print("  {target:<34} required {required:,}, aim {aim:,}: ".format_map(target) + measured + verdict)
    if late := dict.fromkeys(row["part"] for row in rows if "time" in row.get("error", "").split()):
        print(f"To finish what ran out of time, add --parts {' '.join(late)}, or give it more --minutes.")
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
