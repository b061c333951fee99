"""Times each variant against the plain path in one process, taking turns, and compares their outputs."""

import functools
import math
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from throughput.cohort import SCAN_SHAPE
from throughput.step_cost import one_round

from device_checks.comparison import compare, difference
from device_checks.speeds import precision
from device_checks.steps import CPU_ONLY, WORKLOADS, build_step
from octjax.inference.load import load_encoder
from octjax.networks.kernels.attention import attend
from octjax.runtime.devices import DataMesh
from octjax.runtime.variants import choose_variants
from octjax.training.memory import step_bytes

ROUNDS, TURN_SECONDS = 6, 0.25
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05}
# An untrained ResNet-50's BatchNorms magnify rounding, so in bfloat16 only a gross fault in its step shows.
RESNET_STEPS, RESNET_BFLOAT16_TOLERANCE = ("resnet50", "byol_me"), 0.5


class Timed(NamedTuple):
    """One way to do the work, ready to run."""

    description: str
    images: int
    outputs: dict[str, np.ndarray]  # from the same weights and inputs, whichever the way
    take: Callable[[int], float]  # does the work that many times, and gives the seconds for each
    step_bytes: int | None = None


def time_variants(names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields a row for each variant. All programs are compiled side by side first, and then none is."""
    if not _rehearsing():
        yield from (
            {"variant": name, "skipped": "it is for CPUs alone"} for name in names if name in CPU_ONLY
        )
        names = [name for name in names if name not in CPU_ONLY]
    with ThreadPoolExecutor(1 if _rehearsing() else None) as pool:
        compiling = {
            name: [pool.submit(_compile, name, chosen) for chosen in ((), (name,))] for name in names
        }
    for name in names:
        try:
            plain, variant = (future.result()() for future in compiling.pop(name))
            row = _take_turns(plain, variant, tolerance(name, _precision()))
        except Exception:
            row = {"error": "failed", "log": traceback.format_exc().splitlines()}
        yield {"variant": name, "default": name in choose_variants(None, _precision())} | row


def tolerance(variant: str, precision: str) -> float:
    magnified = precision == "bfloat16" and WORKLOADS.get(variant) in RESNET_STEPS
    return RESNET_BFLOAT16_TOLERANCE if magnified else TOLERANCES[precision]


def attention_outputs(attention: Callable[..., jax.Array], precision: str) -> dict[str, np.ndarray]:
    """Returns attention and its gradients on inputs that show a fault, which an untrained ViT would hide.

    Such a ViT attends almost evenly. Here the scores differ, so a wrong scale shows. They lie around -8, so
    a token of padding, which scores 0, would take most of the weight if it were not masked.
    """
    query, key, value, cotangent = np.random.default_rng(0).standard_normal((4, 2, 197, 6, 64))

    @jax.jit
    def both_passes(query: jax.Array, key: jax.Array, value: jax.Array, cotangent: jax.Array) -> Any:
        attended, backward = jax.vjp(attention, query, key, value)
        return attended, *backward(cotangent)

    found = both_passes(*(jnp.asarray(x, precision) for x in (query + 1, key - 1, value, cotangent)))
    names = "attention", "query_gradient", "key_gradient", "value_gradient"
    return dict(zip(names, jax.device_get(found), strict=True))


def _take_turns(plain: Timed, variant: Timed, allowed: float) -> dict[str, Any]:
    takers = {"plain": plain.take, "variant": variant.take}
    repeats = math.ceil(TURN_SECONDS / max(one_round(takers, 1, 1).values()))
    rounds = [one_round(takers, number, repeats) for number in range(ROUNDS)]
    ratios = [seconds["plain"] / seconds["variant"] for seconds in rounds]
    row = {
        "work": plain.description,
        "precision": _precision(),
        "speed_ratio": round(statistics.median(ratios), 3),
        "lowest": round(min(ratios), 3),
        "highest": round(max(ratios), 3),
        "images_per_second": {
            way: round(plain.images / statistics.median(seconds[way] for seconds in rounds), 1)
            for way in takers
        },
        "step_bytes": {"plain": plain.step_bytes, "variant": variant.step_bytes},
    }
    if not all(np.isfinite(array).all() for way in (plain, variant) for array in way.outputs.values()):
        return row | {"error": "some outputs are not finite"}
    differences = {name: difference(variant.outputs[name], plain.outputs[name]) for name in plain.outputs}
    row["differences"] = {name: float(f"{value:.3g}") for name, value in differences.items()}
    return row | compare(variant.outputs, plain.outputs, allowed)


def _compile(name: str, variants: Sequence[str]) -> Callable[[], Timed]:
    """The result runs the first step. Run sooner, that would disturb another program's tuning."""
    if name not in WORKLOADS:
        return functools.partial(_embedding, name, variants)
    work = build_step(WORKLOADS[name], variants, _precision(), small=_rehearsing())
    mesh, seed = DataMesh(jax.devices()[:1]), np.uint32(0)
    init = mesh.jit(work.init).lower(seed, work.batch).compile()
    jitted = mesh.jit(work.step, donate=True, variants=choose_variants(variants))
    step = jitted.lower(init.out_info, work.batch).compile()

    def start() -> Timed:
        batch = jax.device_put(work.batch, mesh.split)
        state, outputs = step(init(seed, batch), batch)
        if name == "fused_attention":
            outputs |= attention_outputs(functools.partial(attend, fused=bool(variants)), _precision())

        def take(steps: int) -> float:
            nonlocal state
            began = time.perf_counter()
            for _ in range(steps):
                state, _ = step(state, batch)
            jax.block_until_ready(state)
            return (time.perf_counter() - began) / steps

        return Timed(work.description, work.images, jax.device_get(outputs), take, step_bytes(step))

    return start


def _embedding(name: str, variants: Sequence[str]) -> Timed:
    """From a memory map, as a store's scans are read. The other variants stay at their defaults."""
    architecture, count = ("resnet_tiny", 256) if _rehearsing() else ("resnet50", 4_096)
    chosen = (*choose_variants(None, _precision()) - {name}, *variants)
    encoder = load_encoder(f"random:{architecture}", precision=_precision(), variants=chosen)
    file = Path(tempfile.mkdtemp()) / "images.npy"
    np.save(file, np.random.default_rng(0).integers(256, size=(count, *SCAN_SHAPE), dtype=np.uint8))
    images = np.load(file, mmap_mode="r")

    def take(times: int) -> float:
        began = time.perf_counter()
        for _ in range(times):
            encoder.embed(images, quiet=True)
        return (time.perf_counter() - began) / times

    outputs = {"features": encoder.embed(images, quiet=True)}
    return Timed(f"{architecture}, embedding {count:,} scans", count, outputs, take)


def _rehearsing() -> bool:
    return jax.default_backend() == "cpu"


def _precision() -> str:
    return precision(jax.default_backend())
