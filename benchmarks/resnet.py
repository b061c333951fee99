"""Times ResNet-50's forward and backward pass at 224×224×3 on one device, with generated pixels.

python benchmarks/resnet.py [--batch-size N] [--json FILE]
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import throughput  # noqa: F401  (first: it finds octjax)

# isort: split
import jax
from throughput import flops
from throughput.records import hardware, save, versions

from octjax.models.resnet import ResNet
from octjax.training.devices import activation_dtype
from octjax.training.memory import step_bytes

SIZE, WINDOWS = (224, 224), 7


def main() -> None:
    device, dtype = jax.devices()[0], activation_dtype("auto")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--batch-size", type=int, default=8 if device.platform == "cpu" else 256)
    arguments, window_steps = parser.parse_args(), 1 if device.platform == "cpu" else 20

    network = ResNet("resnet50", dtype=dtype)
    images = jax.random.normal(jax.random.key(0), (arguments.batch_size, *SIZE, 3), dtype)
    variables = jax.jit(network.init)(jax.random.key(1), images[:1])

    def loss(params: Any, batch_stats: Any, images: jax.Array) -> tuple[jax.Array, Any]:
        features, changed = network.apply(
            {"params": params, "batch_stats": batch_stats}, images, mutable="batch_stats"
        )
        return (features**2).mean(), changed

    inputs, start = (variables["params"], variables["batch_stats"], images), time.perf_counter()
    gradients = jax.jit(jax.grad(loss, has_aux=True)).lower(*inputs).compile()
    compile_seconds, rates = time.perf_counter() - start, []
    for _ in range(1 + WINDOWS):
        start = time.perf_counter()
        for _ in range(window_steps):
            last = gradients(*inputs)
        jax.block_until_ready(last)
        rates.append(window_steps * len(images) / (time.perf_counter() - start))
    del rates[0]  # the warm-up

    rate = statistics.median(rates)
    row = {
        "images_per_second": round(rate, 1),
        "slowest": round(min(rates), 1),
        "fastest": round(max(rates), 1),
    }
    row |= {"flops_per_second": round(rate * flops.trained(*flops.resnet("resnet50", SIZE, 3)[:2]))}
    row |= {"compile_seconds": round(compile_seconds, 1), "step_bytes": step_bytes(gradients) or 0}
    setting = {"batch_size": len(images), "precision": dtype.name}
    save(
        setting | row | {"hardware": hardware(device.platform, device.device_kind), "versions": versions()},
        arguments.json,
    )
    print(row)


if __name__ == "__main__":
    main()
