"""Sets a process up to compute on its CPU."""

import ctypes
import os
import platform
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import jax
import joblib
import psutil

MAX_DEVICES = 8  # each adds to the sum of the gradients; further cores help with the larger products
CORES_TO_TRAIN = 2  # on one device
COPIES_OF_WEIGHTS = 8  # on a device in training: gradients, moments, a target network, transformed kernels
# The device files of NVIDIA's and AMD's GPUs, of a GPU under WSL, and of older and newer TPUs.
_ACCELERATOR_FILES = ("nvidia[0-9]*", "kfd", "dxg", "accel[0-9]*", "vfio/[0-9]*")
_chosen = 0  # the number of devices, if octjax chose it


def set_up() -> None:
    """Sets up a process that is octjax's own, as the command line's is."""
    keep_freed_memory()
    use_all_cores()


def use_all_cores() -> None:
    """Makes a JAX device of each core that the process may use, unless the user has chosen a number.

    XLA spreads only its largest operations over cores, whereas devices share out the whole step. A process
    among several is left alone, as hosts must have equally many devices.
    """
    global _chosen
    by_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not by_flag and not jax.distributed.is_initialized():
        with suppress(RuntimeError):  # JAX has started already
            jax.config.update("jax_num_cpu_devices", cores := min(joblib.cpu_count(), MAX_DEVICES))
            _chosen = cores


def keep_freed_memory() -> None:
    """Stops glibc giving a step's working memory back to the system, only to fault it in for the next.

    Call it before importing pandas. pyarrow starts a thread, whose arena later threads would share, and such
    an arena gives large blocks back whatever the settings.

    It cannot be undone, and the process never shrinks again, so it is not done to a notebook or a script.
    With an accelerator, a step's memory is not the host's, and nothing is changed.
    """
    if platform.libc_ver()[0] == "glibc" and not _will_use_accelerator():
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # mallopt's names for its settings
        # A threshold of -1 is none. Any other is at most 2 GiB, and a large network's step frees more.
        for setting, value in (trim_threshold, -1), (mmap_max, 0), (arena_max, 1):
            ctypes.CDLL(None).mallopt(setting, value)


def _will_use_accelerator() -> bool:
    """Answers without starting JAX, which would take the device's memory and fix the number of CPUs."""
    if platforms := jax.config.values["jax_platforms"]:
        return platforms.split(",")[0] != "cpu"
    has_plugin = find_spec("jax_plugins") or find_spec("libtpu")
    return bool(has_plugin) and any(any(Path("/dev").glob(name)) for name in _ACCELERATOR_FILES)


def chose_devices() -> bool:
    """Whether the devices are CPUs whose number octjax chose, and so may lower."""
    return _chosen == jax.config.values["jax_num_cpu_devices"] and jax.default_backend() == "cpu"


def devices_for(batch_size: int, weight_bytes: int) -> int:
    """The most devices that share the batch equally, and whose copies of the model fit in ¼ of memory.

    Each has two cores, over which XLA spreads an operation well. With one each, the devices would wait for
    each other at every BatchNorm, and repeat all the work that depends on the weights alone.
    """
    fitting = memory_bytes() // (4 * COPIES_OF_WEIGHTS * weight_bytes)
    most = max(min(jax.device_count(), fitting, joblib.cpu_count() // CORES_TO_TRAIN), 1)
    return max(count for count in range(1, most + 1) if batch_size % count == 0)


def memory_bytes() -> int:
    """Returns the computer's memory, or a container's limit if that is lower."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # the file says "max" where there is no limit
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
