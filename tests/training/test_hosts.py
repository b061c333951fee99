"""Two real processes of two CPU devices each, on loopback, against this one process."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import octjax
from octjax.runtime.devices import DataMesh
from octjax.storage.run import Run

pytestmark = pytest.mark.slow
SGD = "--config.optimizer.name=sgd --config.optimizer.learning_rate=0.02"  # Adam would magnify rounding
PRETRAIN = f"pretrain --config byol_me:smoke {SGD} --config.log_every=1"
FEDERATE = f"federate --config supervised:smoke --label sex {SGD} --config.federation.algorithm=fedbn"
FEDERATE += " --config.federation.send=best --config.federation.local_epochs=1"
FEDERATE += " --config.federation.min_patients=1"

# Runs commands one after another, joined by the first. It notes the scans that it reads and the files that
# it writes. In the last command, it sends itself any signal that it is told to once step 2 or 5 is logged.
HOST = """
import gc, json, os, sys
gc.set_threshold(100_000)
from octjax.__main__ import main
from octjax.data import loader
from octjax.training.log import Log

commands, notes, blow = json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3])
read, signalled, written, read_rows, write = [], [], set(), loader.read_rows, Log.write

class Watched:
    def __init__(self, array):
        self.array, self.shape = array, array.shape
    def __getitem__(self, rows):
        read.append(len(rows) if self.array.ndim == 4 else 0)
        return self.array[rows]

def write_then_signal(log, step, values):
    write(log, step, values)
    if blow and len(outcomes) == len(commands) - 1 and step in (2, 5) and not signalled:
        signalled.append(step)
        os.kill(os.getpid(), blow)

def note_writes(event, arguments):
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        written.add(str(arguments[0]))

loader.read_rows = lambda array, *rest: read_rows(Watched(array), *rest)
Log.write = write_then_signal
sys.addaudithook(note_writes)
outcomes = []
for command in commands:
    outcomes.append({"code": main(command.split()), "scans_read": sum(read)})
    read.clear()
    with open(notes, "w") as file:
        json.dump({"outcomes": outcomes, "written": sorted(written)}, file)
"""


def on_two_hosts(commands, folder, blow, slurm=False, timeout=30):
    """Each host's exit code, output and notes. Only the second gets the signal."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    shared |= {"JAX_NUM_CPU_DEVICES": "2", "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    hosts = []
    for number in range(2):
        flags, own = f"--coordinator 127.0.0.1:{port} --num-processes 2 --process-id {number}", {}
        if slurm:
            flags, own = (
                "--distributed slurm",
                {"JAX_COORDINATOR_PORT": port, "SLURM_STEP_NODELIST": "127.0.0.1"},
            )
            own |= {"SLURM_JOB_ID": 1, "SLURM_NTASKS": 2, "SLURM_PROCID": number, "SLURM_LOCALID": number}
        lines = [line.format(host=number) for line in commands]
        lines[0] += f" {flags} --host-timeout-seconds {timeout}"
        arguments = [json.dumps(lines), folder / f"{number}.json", str(number * blow)]
        with (folder / f"{number}.log").open("w") as log:
            environment = shared | {name: str(value) for name, value in own.items()}
            hosts.append(
                subprocess.Popen(
                    [sys.executable, "-c", HOST, *arguments], env=environment, stdout=log, stderr=log
                )
            )
    try:
        codes = [hosts[1].wait(600)]
        codes.insert(0, hosts[0].wait(timeout + 15))
    finally:
        for host in hosts:
            host.kill()
    return codes, [(folder / f"{number}.log").read_text() for number in range(2)]


def weights(run):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(octjax.load_encoder(run).variables)])


@pytest.fixture(scope="module")
def alone(store, tmp_path_factory):
    overrides = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.02, "log_every": 1}
    return octjax.pretrain(
        octjax.load_config("byol_me:smoke", overrides), store, tmp_path_factory.mktemp("a")
    )


@pytest.fixture(scope="module")
def together(store, alone, tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("together"), f"--data {store.path}"
    shutil.copytree(alone.path, folder / "older")
    shutil.rmtree(folder / "older/checkpoints/6")
    commands = [
        f"{PRETRAIN} {data} --workdir {folder}/run",
        f"embed --encoder {alone.path} {data} --out {folder}/features.npz",
        f"{FEDERATE} {data} --workdir {folder}/federated",
        f"{PRETRAIN} {data} --workdir {folder}/older",
        f"{PRETRAIN} {data} --workdir {folder}/other --config.seed={{host}}",
        f"{PRETRAIN} {data} --workdir {folder}/run --config.seed=1",
        f"{PRETRAIN} {data} --workdir {folder}/stopped --config.checkpoint_every=100",
    ]
    codes, logs = on_two_hosts(commands, folder, signal.SIGTERM, slurm=True)
    assert codes == [143, 143], logs
    return folder, logs, [json.loads((folder / f"{number}.json").read_text()) for number in range(2)]


def test_pretraining_equals_one_process_and_each_host_reads_its_share(together, alone):
    folder, logs, notes = together
    assert "on 4 × cpu" in logs[0] and "Training" not in logs[1]
    np.testing.assert_allclose(weights(folder / "run"), weights(alone), atol=1e-4)
    np.testing.assert_allclose(Run(folder / "run").metrics["loss"], alone.metrics["loss"], rtol=1e-4)
    # Half of each of six batches of eight pairs, and of the first three times more, before training.
    assert [own["outcomes"][0] for own in notes] == [{"code": 0, "scans_read": (6 + 3) * 8 // 2}] * 2


def test_only_the_first_host_writes_logs_and_results(together):
    folder, _, notes = together
    first, second = ([path for path in own["written"] if path.startswith(str(folder))] for own in notes)
    assert f"{folder}/run/metrics.jsonl" in first
    assert not [path for path in second if "/checkpoints/" not in path and path != f"{folder}/1.json"]


def test_embedding_equals_one_process(together, alone, store):
    expected = octjax.load_encoder(alone).embed(store.images)
    np.testing.assert_allclose(np.load(together[0] / "features.npz")["features"], expected, atol=1e-5)


def test_federation_equals_one_process(together, store, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("octjax.commands.federate.DataMesh", lambda: DataMesh(jax.devices()[:1]))
    assert cli(f"{FEDERATE} --data {store.path} --workdir {tmp_path}").code == 0
    np.testing.assert_allclose(weights(together[0] / "federated"), weights(tmp_path), atol=1e-5)
    found, expected = (
        Run(run).metrics.filter(regex="loss|validation") for run in (together[0] / "federated", tmp_path)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_one_processs_checkpoint_goes_on_on_two(together, alone):
    assert "Resuming from step 4" in together[1][0]
    np.testing.assert_allclose(weights(together[0] / "older"), weights(alone), atol=1e-4)


def test_success_and_refusals_reach_every_host(together):
    for log, notes in zip(*together[1:], strict=True):
        assert [outcome["code"] for outcome in notes["outcomes"]] == [0, 0, 0, 0, 2, 2]
        assert "The hosts differ" in log and "config.seed: 0 → 1" in log


def test_sigterm_to_one_host_saves_on_both_and_one_process_goes_on(together, store, alone, cli):
    folder, logs, _ = together
    assert "Stopped by SIGTERM at step 5" in logs[0] and "Traceback" not in "".join(logs), logs
    assert "Resuming from step 5" in cli(f"{PRETRAIN} --data {store.path} --workdir {folder}/stopped").err
    np.testing.assert_allclose(weights(folder / "stopped"), weights(alone), atol=1e-4)


def test_when_a_host_dies_the_other_exits_and_a_restart_resumes(store, alone, cli, tmp_path):
    shutil.rmtree(shutil.copytree(alone.path, tmp_path / "run") / "checkpoints/6")
    command = f"{PRETRAIN} --data {store.path} --workdir {tmp_path}/run"
    codes, logs = on_two_hosts([command], tmp_path, signal.SIGKILL, timeout=6)
    assert codes[1] == -signal.SIGKILL and codes[0] != 0, logs
    assert "Resuming from step 4" in cli(command).err
    np.testing.assert_array_equal(weights(tmp_path / "run"), weights(alone))
