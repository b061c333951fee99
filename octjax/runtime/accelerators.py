"""What the processors of a run can do. Asking about GPUs starts JAX's backend."""

import re
from functools import cache
from pathlib import Path

import jax

_AMD_WITH_BFLOAT16 = r"gfx(908|90a|9[4-9]\w|1[1-9]\w\w)"  # from the MI100, and from RDNA 3


@cache
def cpu_instructions() -> frozenset[str]:
    """Returns the CPU's sets of instructions, such as "avx512f". Only Linux lists them."""
    listed = Path("/proc/cpuinfo")
    found = listed.exists() and re.search(r"^(?:flags|Features)\s*:(.*)", listed.read_text(), re.MULTILINE)
    return frozenset(found[1].split() if found else ())


def gpu_has_bfloat16() -> bool:
    """Whether every device is a GPU that multiplies in bfloat16. A T4 or a V100 only imitates it."""
    return all(_ampere_or_later(name) or re.match(_AMD_WITH_BFLOAT16, name) for name in _architectures())


def gpu_has_cudnn_attention() -> bool:
    """Whether every device is a GPU on which cuDNN can run attention as one kernel."""
    return all(map(_ampere_or_later, _architectures()))


def _architectures() -> set[str]:
    """Such as "7.5" for NVIDIA, "gfx90a" for AMD and "" for a CPU. All hosts count, so that all agree."""
    return {str(getattr(device, "compute_capability", "")) for device in jax.devices()}


def _ampere_or_later(architecture: str) -> bool:
    major = architecture.partition(".")[0]
    return major.isdigit() and int(major) >= 8
