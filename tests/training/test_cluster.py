import os
from pathlib import Path

import jax
import pytest
from causes import refused

from octjax.errors import InputError, OctjaxWarning
from octjax.runtime import cluster
from octjax.runtime.compilations import keep_compilations


@pytest.fixture(autouse=True)
def _no_gpu_files(monkeypatch):
    monkeypatch.setattr(cluster, "_gpu_files", list)


def shares(tasks, visible, **more):
    environment = {
        "SLURM_NTASKS": "99",
        "SLURM_STEP_TASKS_PER_NODE": f"9(x2),{tasks}",
        "SLURM_NODEID": "2",
        **more,
    }
    return [cluster.slurm_gpus(environment | {"SLURM_LOCALID": str(task)}, visible) for task in range(tasks)]


@pytest.mark.filterwarnings("error")
def test_a_nodes_tasks_share_all_its_gpus():
    assert shares(1, 4) == [[0, 1, 2, 3]]
    assert shares(4, 4) == [[0], [1], [2], [3]]
    assert shares(2, 4) == [[0, 1], [2, 3]]
    # With --gpus-per-task, each sees only its own.
    assert shares(4, 1) == [[0]] * 4
    assert shares(2, 2, SLURM_TRES_PER_TASK="cpu=8,gres/gpu=2") == [[0, 1]] * 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "two"),
    [
        ("SLURM_GPUS_PER_TASK", "2"),
        ("SLURM_GPUS_PER_TASK", "a100:2"),
        ("SLURM_GPUS_PER_TASK", "1g.5gb:1,3g.20gb:1"),
        ("SLURM_TRES_PER_TASK", "cpu=8,gres/gpu=2"),
        ("SLURM_TRES_PER_TASK", "gres/gpu:a100=2,cpu=8"),
        ("SLURM_TRES_PER_TASK", "cpu:8,gres:gpu:2"),
        ("SLURM_TRES_PER_TASK", "gres/gpumem=40000,gres/gpu:2080ti:2"),
    ],
)
def test_tasks_get_the_gpus_that_they_asked_for_whether_bound_or_not(name, two):
    assert shares(2, 2, **{name: two}) == [[0, 1]] * 2
    # With --gpu-bind=none, each also sees those of the others.
    assert shares(2, 4, **{name: two}) == [[0, 1], [2, 3]]
    assert shares(2, 8, **{name: two}) == [[0, 1], [2, 3]]


def test_unbound_tasks_of_one_gpu_take_one_each():
    assert shares(4, 4, SLURM_GPUS_PER_TASK="1") == [[0], [1], [2], [3]]


@pytest.mark.parametrize("binding", [{"SLURM_GPUS_PER_TASK": "1"}, {"SLURM_TRES_BIND": "gres/gpu:single:1"}])
def test_tasks_that_cannot_open_each_others_gpus_are_refused(binding, monkeypatch):
    monkeypatch.setattr(cluster, "_gpu_files", lambda: [Path(f"nvidia{number}") for number in range(4)])
    monkeypatch.setattr(os, "access", lambda file, mode: True)  # hidden by CUDA_VISIBLE_DEVICES alone
    assert shares(4, 1, **binding) == [[0]] * 4
    monkeypatch.setattr(os, "access", lambda file, mode: file.name == "nvidia2")
    assert shares(1, 1, **binding) == [[0]]
    with refused("cluster", "1 of the 4 GPUs", "--gpu-bind=none"):
        shares(4, 1, **binding)


def test_gpus_that_cannot_be_shared_are_warned_of_or_refused():
    with pytest.warns(OctjaxWarning, match="1 of this node's 4 GPUs are unused"):
        assert shares(3, 4) == [[0], [1], [2]]
    with pytest.raises(InputError, match="4 tasks for 2 GPUs"):
        shares(4, 2)


@pytest.fixture
def asked(monkeypatch):
    """What `jax.distributed.initialize` was given. It is not called, so nothing is looked up."""
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *given, **named: calls.append((given, named)))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    return calls


def test_a_cluster_is_detected_only_when_asked(asked, monkeypatch):
    for name in ("JOB_ID", "STEP_NODELIST", "PROCID", "LOCALID"):
        monkeypatch.setenv(f"SLURM_{name}", "0")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    cluster.connect(None, "127.0.0.1:1234", 2, 1, None, 60)
    cluster.connect("slurm", None, None, None, None, 60)
    cluster.connect("tpu", None, None, None, None, 60)
    assert [(given, named["cluster_detection_method"]) for given, named in asked] == [
        (("127.0.0.1:1234", 2, 1, None), "deactivate"),
        ((None, None, None, [0, 1, 2, 3]), "slurm"),
        ((None, None, None, None), None),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-processes 2", "Give all of"),
        ("--coordinator 127.0.0.1 --num-processes 2 --process-id 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:1234 --num-processes 2 --process-id 2", "from 0 to 1"),
        ("--distributed slurm", "Start it with srun"),
        ("--distributed slurm --host-timeout-seconds 0", "at least 2"),
    ],
)
def test_flags_that_join_no_hosts_are_explained(flags, message, asked, cli):
    outcome = cli(f"embed --encoder a --data b --out c.npz {flags}")
    assert outcome.code == 2 and message in outcome.err and not asked


def test_a_pod_that_is_not_there_is_explained(cli, monkeypatch):
    def find_nothing(*given, **named):
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", find_nothing)
    outcome = cli("embed --encoder a --data b --out c.npz --distributed tpu")
    assert outcome.code == 2 and "found no cluster" in outcome.err


def test_a_process_that_leaves_gpus_or_tasks_unused_says_so(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    err = cli("embed --encoder a --data b --out c.npz").err
    assert "GPUs (2) are unused" in err and "--distributed slurm" in err


@pytest.mark.parametrize(
    ("backend", "processes", "kept"), [("gpu", 2, False), ("gpu", 1, True), ("tpu", 2, True)]
)
def test_gpus_in_several_processes_keep_no_compilations(backend, processes, kept, monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        keep_compilations()
        assert bool(jax.config.jax_compilation_cache_dir) == kept
    finally:
        jax.config.update("jax_compilation_cache_dir", before)


@pytest.mark.parametrize(
    ("action", "flags", "platforms"),
    [
        ("serve", "--kit kit", "cpu"),
        ("submit", "--kit kit --model model --workdir run", "cpu"),
        ("demo", "", "cpu"),
        ("join", "--kit kit", "cuda,cpu"),
    ],
)
def test_of_a_consortiums_parties_only_a_site_may_use_a_gpu(action, flags, platforms, cli, monkeypatch):
    def tell(*given, **named):
        raise InputError(f"on {jax.config.jax_platforms}.")

    monkeypatch.setattr(f"octjax.commands.consortium.{action}", tell)
    monkeypatch.setattr("octjax.runtime.cpu.keep_freed_memory", lambda: None)
    jax.config.update("jax_platforms", "cuda,cpu")
    try:
        assert f"on {platforms}." in cli(f"consortium {action} {flags}").err
    finally:
        jax.config.update("jax_platforms", "cpu")
