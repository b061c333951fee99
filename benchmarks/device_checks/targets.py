"""The speeds that octjax is meant to reach on one H100, each with what was measured."""

from collections.abc import Sequence
from typing import Any

from device_checks.speeds import VIT_BATCH_SIZES

RATIOS = {"torch-tuned": (1.0, 1.3), "torch-usual": (2.0, 3.0), "octjax-step": (0.90, 0.97)}
"""Of octjax's images a second to another system's: what is required, and the aim."""
RESNET50 = (4_000, 6_000)  # training images a second
VIT_SMALL = (8_000, 10_400)  # 1.0 and 1.3 times what others report of compiled PyTorch
MAIN_JOB = (2.0, 2.0)  # tuned PyTorch's seconds over octjax's


def targets(rows: Sequence[dict[str, Any]], methods: Sequence[str], device: str) -> list[dict[str, Any]]:
    """`measured` is None where a figure is missing. `met` is None then too, and on any other device."""
    speeds = {
        (row.get("method") or row.get("model") or row["part"], row["system"]): (
            row["images_per_second"] if "images_per_second" in row else 1 / row["seconds"]
        )
        for row in rows
        if "system" in row and not row.keys() & {"error", "skipped"}
    }

    def target(name: str, measured: float | None, required: float, aim: float) -> dict[str, Any]:
        met = measured >= required if measured is not None and "H100" in device else None
        measured = None if measured is None else round(measured, 3)
        return {"target": name, "required": required, "aim": aim, "measured": measured, "met": met}

    def ratio(work: str, system: str, levels: tuple[float, float]) -> dict[str, Any]:
        ours, other = speeds.get((work, "octjax")), speeds.get((work, system))
        return target(f"{work}: octjax ÷ {system}", ours / other if ours and other else None, *levels)

    return [
        *(ratio(method, system, levels) for method in methods for system, levels in RATIOS.items()),
        target("resnet50: training images/s", speeds.get(("resnet50", "octjax")), *RESNET50),
        target("vit_small: training images/s", speeds.get(("vit_small", "octjax")), *VIT_SMALL),
        *(ratio(model, "torch-tuned", RATIOS["torch-tuned"]) for model in VIT_BATCH_SIZES),
        ratio("main_job", "torch-tuned", MAIN_JOB),
    ]
