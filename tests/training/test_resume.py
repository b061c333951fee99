import json
import logging
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from causes import refused, warned
from filelock import FileLock

import octjax
from octjax.configs import simclr_me
from octjax.errors import InputError
from octjax.runtime.devices import DataMesh
from octjax.training.checkpoints import Checkpoints

# Dies in the middle of step 5's logging, perhaps with step 4's checkpoint half written.
KILLED = """
import gc, os, signal
gc.disable()  # its sweeps would only slow so short a process
from octjax.__main__ import main
from octjax.training.log import Log

write = Log.write
def write_then_die(self, step, values):
    write(self, step, values)
    if step == 5:
        os.kill(os.getpid(), signal.SIGKILL)
Log.write = write_then_die
main(arguments)
"""

# No file may grow beyond the encoder's size, which is less than a checkpoint's, from the last save on.
FULL = """
import gc, resource, sys
gc.set_threshold(100_000)
from octjax.__main__ import main
from octjax.training.checkpoints import Checkpoints

save = Checkpoints.save
def save_on_a_full_disk(self, step, state):
    if step == 6:
        self._manager.wait_until_finished()
        resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, -1))
    save(self, step, state)
Checkpoints.save = save_on_a_full_disk
sys.exit(main(sys.argv[1:]))
"""

# What happens by chance after a failed write: others fail unheard, or end after their event loop.
LATE = """
import asyncio, sys, weakref
import tensorstore
from octjax.__main__ import main

main(["inspect", sys.argv[1]])
write, written = tensorstore.Promise.new()
loop = asyncio.new_event_loop()
waiting = asyncio.ensure_future(written, loop=loop)
loop.run_until_complete(asyncio.sleep(0))
loop.create_future().set_exception(OSError("unheard"))
loop.close()
write.set_result(None)

unrelated = set()
watch = weakref.ref(unrelated, lambda _: 1 / 0)
del unrelated
"""


def config(name="simclr_me", **overrides):
    return octjax.load_config(f"{name}:smoke", {"log_every": 1, "checkpoint_every": 2, **overrides})


def weights(run):
    return (Path(run) / "encoder.safetensors").read_bytes()


def losses(run):
    return run.metrics[["step", "loss"]].to_numpy().tolist()


@pytest.fixture(scope="module")
def finished(store, tmp_path_factory):
    return octjax.pretrain(config(), store, tmp_path_factory.mktemp("finished"))


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


# One of each kind of state and sampler. `test_step.py` has every method.
@pytest.mark.parametrize("method", ["simclr_me", "byol_me", "tc", "essl"])
def test_a_killed_run_resumes_to_bitwise_the_same_weights(method, store, tmp_path, caplog, start_process):
    whole = octjax.pretrain(config(method, checkpoint_every=6), store, tmp_path / "whole")
    flags = [f"--config={method}:smoke", "--config.log_every=1", "--config.checkpoint_every=2"]
    process = start_process(KILLED, ["pretrain", *flags, "--data", store.path, "--workdir", tmp_path / "run"])
    process.join(300)
    assert process.exitcode == -signal.SIGKILL

    with caplog.at_level("INFO", "octjax"):
        resumed = octjax.pretrain(config(method), store, tmp_path / "run")
    assert "Resuming from step" in caplog.text
    assert weights(resumed) == weights(whole)
    assert losses(resumed) == losses(whole) and len(losses(whole)) == 6


def test_a_checkpoint_from_4_devices_opens_on_1(set_up, tmp_path):
    _, state, _ = set_up("byol_me:smoke")
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(3, jax.device_put(state, DataMesh().whole))
    one = DataMesh(jax.devices()[:1]).whole
    with Checkpoints(tmp_path) as checkpoints:
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=one), state)
        restored = checkpoints.restore(like)
    assert restored.step.devices() == {jax.devices()[0]}
    jax.tree.map(np.testing.assert_array_equal, restored, state)


def test_a_run_of_format_1_from_one_device_embeds_as_it_did_and_resumes_on_four(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    run, store = (
        shutil.copytree(fixtures / "run_v1", tmp_path / "run"),
        octjax.open_store(fixtures / "store_v1"),
    )
    encoder = octjax.load_encoder(run)
    expected = np.load(fixtures / "run_v1_features.npy")
    np.testing.assert_allclose(
        encoder.advance(encoder.embed(store.images), 180), expected, rtol=1e-4, atol=1e-6
    )
    with warned("longer-run", "from 6 to 8", "learning rate jumps"):
        longer = octjax.pretrain(octjax.load_config("tc:smoke", {"steps": 8}), store, run)
    assert longer.metrics["step"].tolist() == [2, 4, 6, 8]


def truncate(folder):
    for path in folder.rglob("d/*"):
        path.write_bytes(path.read_bytes()[:100])


def flip_bits(folder):
    for path in folder.rglob("d/*"):
        data = np.frombuffer(path.read_bytes(), np.uint8).copy()
        data[len(data) // 2] ^= 1
        path.write_bytes(data.tobytes())


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize("damage", [truncate, flip_bits, empty])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, copy, finished, store):
    damage(copy / "checkpoints" / "6")
    (copy / "encoder.safetensors").unlink()
    with warned("damaged-checkpoint", "step 6 is", "from step 4"):
        resumed = octjax.pretrain(config(), store, copy)
    assert weights(resumed) == weights(finished) and losses(resumed) == losses(finished)


def test_a_run_with_no_readable_checkpoint_is_left_as_it_is(copy, finished, store):
    for step in ("4", "6"):
        truncate(copy / "checkpoints" / step)
    with refused("damaged-checkpoint") as refusal:
        octjax.pretrain(config(), store, copy)
    assert "tensorstore_spec" not in str(refusal.value)
    assert weights(copy) == weights(finished) and (copy / "checkpoints" / "6").is_dir()


def test_a_full_disk_is_explained_and_the_run_resumes(finished, store, tmp_path):
    flags = ["--config=simclr_me:smoke", "--config.log_every=1", "--config.checkpoint_every=2"]
    command = [sys.executable, "-c", FULL, "pretrain", *flags, "--data", store.path, "--workdir", tmp_path]
    outcome = subprocess.run(command, timeout=300, capture_output=True, text=True)
    assert outcome.returncode == 1 and "Make room on the disk" in outcome.stderr
    assert "File too large" in outcome.stderr and "Traceback" not in outcome.stderr
    assert weights(octjax.pretrain(config(), store, tmp_path)) == weights(finished)


def test_abandoned_writes_show_no_traceback_but_other_faults_do(store):
    outcome = subprocess.run([sys.executable, "-c", LATE, store.path], capture_output=True, text=True)
    assert outcome.stderr.count("Traceback") == 1 and "ZeroDivisionError" in outcome.stderr
    assert "unheard" not in outcome.stderr


def test_a_second_command_in_one_process_adds_no_filter_or_hook(cli, store):
    def installed():
        return [sys.unraisablehook, *logging.getLogger("absl").filters, *logging.getLogger("asyncio").filters]

    cli(f"inspect {store.path}")
    first = installed()
    cli(f"inspect {store.path}")
    assert installed() == first


def test_a_run_without_its_checkpoints_is_not_started_over(copy, finished, store):
    shutil.rmtree(copy / "checkpoints")
    with refused("lost-checkpoints", "its checkpoints"):
        octjax.pretrain(config(), store, copy)
    assert weights(copy) == weights(finished)


def test_a_finished_run_is_not_trained_again(copy, finished, store):
    (copy / "encoder.safetensors").unlink()
    again = octjax.pretrain(config(log_every=3), store, copy)
    assert weights(again) == weights(finished) and again.logged_rows() == finished.logged_rows()


@pytest.mark.parametrize(
    ("overrides", "difference"),
    [
        ({"optimizer.learning_rate": 0.1}, "config.optimizer.learning_rate: 0.0005 → 0.1"),
        ({"steps": 5}, "config.steps: 6 → 5"),
        ({"steps": 9, "seed": 1}, "config.seed: 0 → 1"),
    ],
)
def test_another_config_is_refused_with_the_difference(overrides, difference, copy, finished, store):
    with pytest.raises(InputError, match=difference):
        octjax.pretrain(config(**overrides), store, copy)
    assert (copy / "config.json").read_text() == (finished.path / "config.json").read_text()


@pytest.fixture
def later_defaults(monkeypatch):
    """As if a later release changed the bundled config."""
    bundled = simclr_me.get_config

    def get_config(size):
        changed = bundled(size)
        changed.optimizer.learning_rate, changed.views.size = 0.1, (24, 24)
        return changed

    monkeypatch.setattr(simclr_me, "get_config", get_config)


def test_a_run_keeps_the_defaults_that_it_began_with(copy, finished, store, later_defaults):
    for _ in range(2):  # The first writes the record again.
        with warned("old-defaults", "(optimizer.learning_rate=0.0005, views"):
            again = octjax.pretrain(config(), store, copy)
        assert again.record == finished.record and again.logged_rows() == finished.logged_rows()


@pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
def test_a_users_choice_is_never_taken_for_a_default(copy, store, later_defaults):
    edited = config()
    edited.optimizer.learning_rate = 0.2
    for given, difference in [
        (config(**{"optimizer.learning_rate": 0.1}), "0.0005 → 0.1"),  # a flag that gives the new default
        (edited, "0.0005 → 0.2"),
        (config("simclr"), "config.pairs.rule"),  # another bundled config of the same method
    ]:
        with pytest.raises(InputError, match=difference):
            octjax.pretrain(given, store, copy)


def test_another_store_is_refused(copy):
    with pytest.raises(InputError, match="the store's scans"):
        octjax.pretrain(config(), Path(__file__).parents[1] / "fixtures" / "store_v1", copy)


def test_a_second_process_is_refused(copy, store):
    with FileLock(copy / ".lock"), refused("locked"):
        octjax.pretrain(config(), store, copy)


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_a_users_folder_is_never_written_in(name, store, tmp_path):
    (tmp_path / name).write_text("{}")
    with refused("not-a-run"):
        octjax.pretrain(config(), store, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name] and (tmp_path / name).read_text() == "{}"


def test_a_record_with_a_value_of_the_wrong_type_is_called_damaged(copy, finished, store):
    (copy / "config.json").write_text(json.dumps(finished.record | {"steps": "many"}))
    with refused("not-a-run", "config.json"):
        octjax.pretrain(config(), store, copy)


def test_a_newer_format_is_refused_by_name(copy, store):
    record = json.loads((copy / "config.json").read_text())
    record["octjax"]["format_version"] = 99
    (copy / "config.json").write_text(json.dumps(record))
    for attempt in (lambda: octjax.pretrain(config(), store, copy), lambda: octjax.load_encoder(copy)):
        with refused("later-format", "run format 99"):
            attempt()
