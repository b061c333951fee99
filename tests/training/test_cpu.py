"""The command line and the Python functions make a device of each core, and that changes no result."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from octjax.runtime import cpu
from octjax.storage.run import Run

# As on a machine of six cores.
SIX_CORES = (
    "import joblib, sys; joblib.cpu_count = lambda: 6\nfrom octjax.__main__ import main; sys.exit(main())"
)
COUNT = (
    "from octjax.runtime import cpu; cpu.set_up(); import jax; print(jax.device_count(), cpu.chose_devices())"
)


def python(code, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_a_batch_that_the_cores_cannot_share_runs_on_fewer_with_the_same_losses(store, tc_run, tmp_path):
    flags = "--config", "tc:smoke", "--data", store.path, "--workdir", tmp_path
    assert "on 2 × cpu" in python(SIX_CORES, "pretrain", *flags).stderr  # three cannot share a batch of 4
    np.testing.assert_allclose(Run(tmp_path).metrics["loss"], tc_run.metrics["loss"], rtol=1e-4)  # on four


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux binds a process to cores")
def test_only_the_cores_that_the_process_may_use_count():
    bound = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert python(bound + COUNT).stdout == "1 True\n"


@pytest.mark.parametrize(
    "variable", [{"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}, {"JAX_NUM_CPU_DEVICES": "3"}]
)
def test_the_users_number_of_devices_is_kept(variable):
    assert python(COUNT, **variable).stdout == "3 False\n"


def test_a_python_function_uses_all_cores_and_leaves_the_allocator_alone():
    notebook = """
import pickle, jax, joblib, octjax
from octjax.runtime import cpu
joblib.cpu_count, cpu.keep_freed_memory = lambda: 6, None
from octjax import load_encoder
assert pickle.loads(pickle.dumps(load_encoder)) is load_encoder
print(jax.config.jax_num_cpu_devices)
try:
    load_encoder("random:no_such_network")
except octjax.InputError:
    print(jax.device_count(), cpu.chose_devices())
"""
    assert python(notebook).stdout == "-1\n6 True\n"


@pytest.mark.parametrize("among_several", [False, True])
def test_a_process_among_several_keeps_its_devices(among_several, monkeypatch):
    updates = []
    config = SimpleNamespace(values={"jax_num_cpu_devices": -1}, update=lambda *pair: updates.append(pair))
    distributed = SimpleNamespace(is_initialized=lambda: among_several)
    monkeypatch.setattr(cpu, "jax", SimpleNamespace(config=config, distributed=distributed))
    monkeypatch.setattr(cpu, "_chosen", 0)
    cpu.use_all_cores()
    assert bool(updates) != among_several


@pytest.mark.parametrize(
    ("platforms", "plugin", "device", "tuned"),
    [
        (None, "jax_plugins", "nvidia0", False),
        (None, "libtpu", "accel0", False),
        ("cuda,cpu", None, "null", False),
        ("cpu", "jax_plugins", "nvidia0", True),
        (None, None, "nvidia0", True),
        (None, "jax_plugins", "null", True),
    ],
)
def test_the_allocator_is_tuned_only_to_compute_on_a_cpu(
    platforms, plugin, device, tuned, monkeypatch, tmp_path
):
    (tmp_path / device).touch()
    settings = {}
    monkeypatch.setattr(
        cpu, "jax", SimpleNamespace(config=SimpleNamespace(values={"jax_platforms": platforms}))
    )
    monkeypatch.setattr(cpu, "find_spec", lambda name: name == plugin)
    monkeypatch.setattr(cpu, "Path", lambda _: tmp_path)
    monkeypatch.setattr(cpu.platform, "libc_ver", lambda: ("glibc", "2.40"))
    monkeypatch.setattr(cpu.ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=settings.__setitem__))
    cpu.keep_freed_memory()
    assert bool(settings) == tuned


def test_devices_divide_the_batch_and_fit_in_memory(monkeypatch):
    monkeypatch.setattr(cpu.psutil, "virtual_memory", lambda: SimpleNamespace(total=8 * 2**30))
    monkeypatch.setattr(cpu.joblib, "cpu_count", lambda: 4)
    assert cpu.devices_for(64, 2**20) == 2  # two cores a device
    monkeypatch.setattr(cpu.joblib, "cpu_count", lambda: 8)
    assert [cpu.devices_for(batch_size, 2**20) for batch_size in (64, 6, 10, 7)] == [4, 3, 2, 1]
    assert [cpu.devices_for(64, mebibytes * 2**20) for mebibytes in (64, 100, 1_200)] == [4, 2, 1]
