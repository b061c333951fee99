"""Compiles the papers' steps for 8 CPU devices, and reads their FLOPs, collectives and memory. None is run.

python benchmarks/compiled_step.py [--vit-large] [--json FILE]

FLOPs are XLA's count, which leaves out the products with a convolution's padding. The steps are in float32
with no variant, so memory on an accelerator will differ.

With --vit-large, it reads the memory of `adapt` at its paper size, for a DINOv2-L of which all weights train.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import throughput  # noqa: F401  (first: it finds octjax)

# isort: split
import jax
import numpy as np
from throughput import flops
from throughput.cohort import one_scan_for_all, resolved_config
from throughput.collectives import collectives
from throughput.ours import build
from throughput.records import save, versions

from octjax.training.memory import step_bytes
from octjax.training.pieces import Pieces

DEVICES = 8


def compile_step(config: dict, devices: int = DEVICES) -> tuple[jax.stages.Compiled, dict]:
    """Only shapes are used, so no weight is allocated."""
    trainer, loader, mesh = build(config, one_scan_for_all(config), jax.devices()[:devices])
    pieces = Pieces(config["microbatch_size"]) if config["microbatch_size"] else None
    trainer = replace(trainer, model=replace(trainer.model, pieces=pieces))
    raw = loader.batch(0)
    state = mesh.jit(trainer.init).eval_shape(np.uint32(0), raw)
    return mesh.jit(trainer.step, donate=True).lower(state, raw).compile(), state.weights.params


def papers() -> Iterator[dict]:
    for method, remat in [("byol_me", False), ("simclr_me", False), ("tc", False), ("byol_me", True)]:
        config = resolved_config(method, {"remat": remat, "variants": ()})
        compiled, params = compile_step(config)
        counted, by_hand = DEVICES * compiled.cost_analysis()["flops"], flops.step(config)  # type: ignore[index]
        row = {"method": method, "remat": remat, "flops": counted, "flops_by_hand": by_hand}
        row |= {"flops_ratio": round(counted / by_hand, 3), "bytes_on_each_device": step_bytes(compiled)}
        yield row | {"collectives": collectives(compiled, params)}


def vit_large() -> Iterator[dict]:
    """Random weights stand for the download, as the step is the same."""
    overrides = {"start_from": None, "encoder.architecture": "dinov2_large", "embedding_crop": (1.0, 1.0)}
    overrides |= {"trainable.blocks": None, "precision": "bfloat16", "variants": ()}
    for size in 4, None:
        config = resolved_config("adapt", overrides | {"microbatch_size": size})
        compiled, params = compile_step(config, devices=1)
        row = {"microbatch_size": size, "batch_size": config["batch_size"], "views": config["views"]["size"]}
        row["parameters"] = sum(leaf.size for leaf in jax.tree.leaves(params))
        yield row | {"bytes_on_each_device": step_bytes(compiled)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--vit-large", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)

    devices, precision = (1, "bfloat16") if arguments.vit_large else (DEVICES, "float32")
    report: dict = {"devices": devices, "precision": precision, "versions": versions(), "rows": []}
    for row in vit_large() if arguments.vit_large else papers():
        report["rows"].append(row)
        save(report, arguments.json)
        print(row, flush=True)


if __name__ == "__main__":
    main()
