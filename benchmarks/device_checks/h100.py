"""Compiles a step for H100s that are not there. It needs JAX's CUDA plugin and `ptxas`, but no driver."""

from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from device_checks.kernels import count_kernels
from device_checks.steps import build_step
from octjax.runtime.devices import DataMesh
from octjax.training.memory import step_bytes

PRECISION = "bfloat16"
# What XLA would ask of an H100 SXM with 80 GB, as a GpuTargetConfigProto.
TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 19 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  shared_memory_per_core: 233472  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


def estimate(workload: str, variants: Sequence[str], devices: int) -> Iterator[dict[str, Any]]:
    """Yields one row, whose figures are for each device."""
    step = build_step(workload, variants, PRECISION)
    cards = topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology=f"1x1x{devices}")
    state = jax.eval_shape(step.init, np.uint32(0), step.batch)
    batch = jax.eval_shape(lambda batch: batch, step.batch)
    # Tuning times kernels on the card, so each takes the compiler's first choice instead.
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0}
    if workload.startswith("vit"):  # Triton has no first choice for its products, so cuBLAS takes them
        options["xla_gpu_enable_triton_gemm"] = False
    with mock.patch(
        "octjax.runtime.accelerators.gpu_has_cudnn_attention", return_value=True
    ):  # as an H100 has
        lowered = DataMesh(cards.devices).jit(step.step, donate=True).lower(state, batch)
    compiled = lowered.compile(options)
    counts = count_kernels(compiled.as_text() or "")
    if "fused_attention" in variants and "cudnn attention" not in counts["by_kind"]:
        yield {"error": "cuDNN's attention is not in the program, so it cannot be estimated on this machine"}
        return
    all_reduces = counts["by_kind"].get("all-reduce", {"kernels": 0})["kernels"]
    yield {
        "step": step.description,
        "peak_memory_bytes": step_bytes(compiled),
        "all_reduces": all_reduces,
    } | counts
