"""The parts that time octjax beside PyTorch. They call the benchmarks that do so on their own."""

import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from throughput.records import hardware, versions

TIMED_SECONDS = 5
VIT_BATCH_SIZES = {"vit_small": 256, "vit_base": 128, "vit_large": 64}  # both systems share the card's memory
SIMULATED_PATIENTS = 200


def describe_machine() -> Iterator[dict[str, Any]]:
    """It is a part like the others, as JAX can hang on a broken driver, and holds a device once it asks."""
    import jax

    device = jax.devices()[0]
    found = hardware(device.platform, device.device_kind) | {"devices": jax.device_count()}
    yield {"hardware": found | {"runtime": device.client.platform_version}, "versions": versions()}


def paper_step(
    method: str, system: str, platform: str, cores: int, deadline: float, scratch: str
) -> Iterator[dict[str, Any]]:
    """One system's rows of `benchmarks/pretrain.py`: at the paper's size, or on a CPU at smoke size."""
    import jax
    import pretrain
    from throughput import flops
    from throughput.cohort import resolved_config, write_cohort
    from throughput.job import Job
    from throughput.processes import EXIT_SECONDS, run_job

    jax.config.update("jax_platforms", "cpu")  # the device is for the system's own process
    preset = pretrain.PRESETS["smoke" if platform == "cpu" else "paper"]
    config = resolved_config(f"{method}:{preset.size}", {"precision": precision(platform)})
    job = Job(
        system=system,
        method=method,
        config=config,
        layout=pretrain.layout(**config["encoder"]),
        platform=platform,
        cores=cores,
        cohort=Path(scratch),
        window_steps=preset.window_steps,
        seconds=min(preset.seconds, TIMED_SECONDS),
        deadline=deadline - EXIT_SECONDS - 1,  # so that a late system's own log is kept
    )
    if not job.batches_file.exists():  # the systems share the cohort, whose last file this is
        write_cohort(job)
    for row in run_job(job, compilations(Path(scratch), method, system)):
        if "error" not in row:
            steps_per_second = row["images_per_second"] / job.images_per_step
            row["flops_per_second"] = round(steps_per_second * flops.step(config))
        yield row | {"config": f"{method}:{preset.size}", "precision": config["precision"]}


def resnet50(platform: str) -> Iterator[dict[str, Any]]:
    """octjax's row of `benchmarks/backbones.py`. A rehearsal takes ResNet-18."""
    return _training("resnet18" if platform == "cpu" else "resnet50", platform, "--systems", "octjax")


def vit(model: str, systems: Sequence[str], platform: str) -> Iterator[dict[str, Any]]:
    """Each system's row of `benchmarks/backbones.py`."""
    batch_size = 2 if platform == "cpu" else VIT_BATCH_SIZES[model]
    for row in _training(model, platform, "--batch-size", batch_size, "--systems", *systems):
        yield row | {"batch_size": batch_size}


def main_job(systems: Sequence[str], platform: str, flags: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Each system's row of `benchmarks/main_job.py`. Without `--data`, it simulates scans and a start."""
    with tempfile.TemporaryDirectory() as folder:
        if simulated := "--data" not in flags:
            import jax

            import octjax

            jax.config.update("jax_platforms", "cpu")  # the device is for the systems' own processes
            patients, size = (60, (32, 40)) if platform == "cpu" else (SIMULATED_PATIENTS, None)
            manifest = octjax.simulate("oct", Path(folder) / "cohort", patients=patients, size=size)
            flags = {"--data": str(manifest), "--label": "stage", "--start": "random:dinov2_small"} | flags
        options = [*itertools.chain(*flags.items()), *["--size", "smoke"] * (platform == "cpu")]
        for row in _rows_of("main_job.py", *options, "--systems", *systems):
            kept = ("system", "seconds", "stages", "auroc", "error")  # anything else might name a folder
            yield {name: row[name] for name in kept if name in row} | {"simulated": simulated}


def precision(platform: str) -> str:
    return "float32" if platform == "cpu" else "bfloat16"


def _training(model: str, platform: str, *options: object) -> Iterator[dict[str, Any]]:
    seconds = 0 if platform == "cpu" else TIMED_SECONDS
    job = f"--models {model} --jobs train --seconds {seconds} --precision {precision(platform)}"
    return _rows_of("backbones.py", *job.split(), *options)


def _rows_of(script: str, *options: object) -> Iterator[dict[str, Any]]:
    """Runs another benchmark, and yields the rows of its file."""
    with tempfile.TemporaryDirectory() as folder:
        file, path = Path(folder) / "rows.json", Path(__file__).resolve().parents[1] / script
        ended = subprocess.run([sys.executable, path, "--json", file, *map(str, options)])
        rows = json.loads(file.read_text(encoding="utf-8")).get("rows", []) if file.exists() else []
    yield from rows
    if not any("error" in row for row in rows) and (ended.returncode or not rows):
        sys.exit(f"{script} gave {len(rows)} rows, and exited with {ended.returncode}.")


def compilations(scratch: Path, method: str, system: str) -> Path:
    return scratch / "compilations" / method / system
