"""The benchmark for an accelerator survives its parts, notices wrong results, and names nobody."""

import getpass
import platform
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerator import VARIANT_GROUPS, Turn, take_turns
from device_checks.commands import COMMANDS, STAGES
from device_checks.comparison import compare
from device_checks.kernels import count_kernels
from device_checks.parts import Part, run_parts
from device_checks.privacy import anonymous
from device_checks.targets import targets
from device_checks.variants import attention_outputs, tolerance
from filelock import FileLock

from octjax.networks.kernels.attention import attend
from octjax.runtime.variants import VARIANTS

PARTS = """
import subprocess, sys, time
from pathlib import Path

def works():
    yield {"answer": 42}

def fails():
    yield {"answer": 1}
    raise RuntimeError(f"Cannot read {Path.home()}/scans/a.png")

def hangs(lock):
    hold = "import filelock, sys, time\\nwith filelock.FileLock(sys.argv[1]): print(); time.sleep(99)"
    subprocess.Popen([sys.executable, "-c", hold, lock], stdout=subprocess.PIPE).stdout.readline()
    yield {"answer": 2}
    time.sleep(99)
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "made_up.py").write_text(PARTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return tmp_path


def test_a_failing_part_costs_only_its_row(scratch):
    parts = [Part("bad", "made_up:fails"), Part("good", "made_up:works")]
    before, failure, other = sorted(run_parts(parts, time.time() + 60, scratch), key=lambda row: row["part"])
    assert (before, other) == ({"part": "bad", "answer": 1}, {"part": "good", "answer": 42})
    assert failure["error"] == "failed with status 1"
    assert failure["log"][-1] == "RuntimeError: Cannot read <folder>/a.png"


def test_a_hanging_part_is_killed_with_its_workers_and_the_next_runs(scratch, monkeypatch):
    lock, now = scratch / "held", time.time
    rows = run_parts([Part("stuck", "made_up:hangs", {"lock": str(lock)})], now() + 60, scratch)
    assert next(rows) == {"part": "stuck", "answer": 2}
    with pytest.raises(TimeoutError):
        FileLock(lock).acquire(timeout=0)
    monkeypatch.setattr(time, "time", lambda: now() + 60)  # the deadline passes, however slow the machine
    (failure,) = rows
    assert failure["error"] == "out of time"
    with FileLock(lock, timeout=20):  # only the worker's death frees it
        pass
    assert list(run_parts([Part("next", "made_up:works")], time.time() + 60, scratch)) == [
        {"part": "next", "answer": 42}
    ]


def test_a_part_without_time_is_reported_and_not_started(scratch):
    (row,) = run_parts([Part("last", "made_up:works")], time.time() - 1, scratch)
    assert row["error"].startswith("not started")


def test_turns_that_use_all_their_time_end_by_the_deadline(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "time", lambda: clock[0])

    def hang(deadline):
        clock[0] = deadline
        yield deadline

    def deadlines(*shares):
        clock[0] = 0.0
        return list(take_turns([Turn("stuck", share, hang) for share in shares], seconds=400, end=390))

    assert deadlines(0.25, 0.5, 0.5, 0.25) == [100, 300, 390, 390]
    assert deadlines(0.25, 0.25) == [290, 390]  # what the last cannot need goes to the first


def test_every_variant_is_timed_once():
    assert sorted(name for group in VARIANT_GROUPS for name in group) == sorted(VARIANTS)


REFERENCE = {"loss": np.array([4.0, np.nan, 2.0]), "task": np.array(["early", "late"])}


def test_rounding_is_within_the_tolerance():
    row = compare(REFERENCE | {"loss": np.array([4.0, np.nan, 2.002])}, REFERENCE, 1e-3)
    assert row == {
        "tolerance": 1e-3,
        "largest_difference": 5e-4,
        "largest_in": "loss",
        "within_tolerance": True,
    }


@pytest.mark.parametrize(
    "wrong",
    [
        {"loss": np.array([4.0, np.nan, 2.01])},
        {"loss": np.array([np.nan, np.nan, 2.0])},
        {"loss": np.array([4.0, 3.0, 2.0])},
        {"loss": np.array([[4.0, np.nan, 2.0]])},
        {"task": np.array(["late", "early"])},
        {"extra": np.zeros(1)},
    ],
)
def test_the_comparison_notices_a_wrong_result(wrong):
    row = compare(REFERENCE | wrong, REFERENCE, 1e-3)
    assert not row["within_tolerance"] and next(iter(wrong)) in row["error"]


def unmasked_padding(*heads):
    padded = (jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in heads)
    return jax.nn.dot_product_attention(*padded)[:, :-1]


def test_in_bfloat16_another_attention_passes_and_broken_ones_fail():
    library, plain = jax.nn.dot_product_attention, partial(attend, fused=False)
    reference, allowed = attention_outputs(plain, "bfloat16"), tolerance("fused_attention", "bfloat16")
    attentions = {
        "right": library,
        "unmasked padding": unmasked_padding,
        "a scale that is a tenth too large": partial(library, scale=1.1 / 8),
        "the last key left out": lambda query, key, value: library(query, key[:, :-1], value[:, :-1]),
        "no gradient for the keys": lambda query, key, value: library(
            query, jax.lax.stop_gradient(key), value
        ),
    }
    rows = {
        name: compare(attention_outputs(f, "bfloat16"), reference, allowed) for name, f in attentions.items()
    }
    assert [name for name, row in rows.items() if row["within_tolerance"]] == ["right"]


def test_every_command_has_one_place_in_the_stages():
    assert sorted(name for stage in STAGES for chain in stage for name in chain) == sorted(COMMANDS)


def test_two_empty_results_do_not_agree():
    assert not compare({}, {}, 1e-3)["within_tolerance"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('File "/home/ada l/env/lib/site-packages/jax/api.py"', 'File "<packages>/jax/api.py"'),
        ("No space on /scratch/eye-clinic/run/x.npy", "No space on <folder>/x.npy"),
        ("In /home/ada l, torchinductor_ada is locked", "In ~, torchinductor_<user> is locked"),
        ("NCCL on node7.clinic.example:12 failed", "NCCL on <host>:12 failed"),
        ("adamw gave 3 images/s", "adamw gave 3 images/s"),
    ],
)
def test_a_log_names_no_user_host_or_folder(line, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada l")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "node7.clinic.example")
    assert anonymous(line) == expected


def test_targets_are_judged_only_on_an_h100_and_only_where_measured():
    speeds = {"octjax": 950, "octjax-step": 1_000, "torch-tuned": 1_900}
    rows = [{"method": "tc", "system": name, "images_per_second": speed} for name, speed in speeds.items()]
    rows.append({"method": "tc", "system": "torch-usual", "images_per_second": None, "error": "failed"})
    rows.append({"model": "resnet50", "system": "octjax", "images_per_second": 4_100})
    rows += [
        {"model": "vit_small", "system": "octjax", "images_per_second": 7_700},
        {"model": "vit_small", "system": "torch-tuned", "images_per_second": 7_000},
        {"model": "vit_base", "system": "torch-tuned", "skipped": "torch is not installed"},
        {"part": "main_job", "system": "octjax", "seconds": 20},
        {"part": "main_job", "system": "torch-tuned", "seconds": 50},
    ]
    judged = [(row["measured"], row["met"]) for row in targets(rows, ["tc"], "NVIDIA H100 80GB HBM3")]
    assert judged[:4] == [(0.5, False), (None, None), (0.95, True), (4_100, True)]
    assert judged[4:] == [(7_700, False), (1.1, True), (None, None), (None, None), (2.5, True)]
    assert {row["met"] for row in targets(rows, ["tc"], "cpu")} == {None}


def test_kernels_and_their_bytes_are_those_counted_by_hand():
    program = """
%sliced (p: f32[100], q: f32[10]) -> bf16[10] {
  %p = f32[100]{0} parameter(0)
  %q = f32[10]{0} parameter(1)
  %part = f32[10]{0} slice(%p), slice={[0:10]}
  %sum = f32[10]{0} add(%part, %q)
  ROOT %narrow = bf16[10]{0} convert(%sum)
}

ENTRY %main (x: f32[100], y: f32[10]) -> f32[5] {
  %x = f32[100]{0} parameter(0)
  %y = f32[10]{0} parameter(1)
  %fused = bf16[10]{0} fusion(%x, %y), kind=kLoop, calls=%sliced
  %conv = (f32[5]{0}, u8[0]{0}) custom-call(%fused, %x), custom_call_target="__cudnn$convForward"
  %first = f32[5]{0} get-tuple-element(%conv), index=0
  %start = ((f32[5]{0}), f32[5]{0}) all-reduce-start(%first), channel_id=1
  ROOT %done = f32[5]{0} all-reduce-done(%start)
}
"""
    assert count_kernels(program)["by_kind"] == {
        "other": {"kernels": 1, "bytes_moved": 40 + 40 + 20},
        "convolution": {"kernels": 1, "bytes_moved": 20 + 400 + 20},
        "all-reduce": {"kernels": 1, "bytes_moved": 20 + 20},
    }
