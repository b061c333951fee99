"""A change beside a kill, a full disk, a reader and a linked copy."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import octjax
from octjax.storage import store as store_module

# A kill leaves the files as they were at that moment, so a copy of the store before each step stands for it.
COPIED_AT_EVERY_STEP = """
import os, shutil, sys
import octjax

copies, last, busy = 0, None, False
def hook(event, arguments):
    global copies, last, busy
    steps = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate")
    if not busy and event in steps:
        busy = True
        files = [os.path.join(folder, name) for folder, _, names in os.walk("store") for name in names]
        state = {file: open(file, "rb").read() for file in files if "scratch" not in file}
        if state != last:
            copies, last = copies + 1, state
            shutil.copytree("store", f"killed/{copies:03}")
        busy = False

sys.addaudithook(hook)
octjax.prepare("store", add="new.csv")
octjax.prepare("store", withdraw="anna")
"""

ON_A_FULL_DISK = """
import json, pathlib, resource
from octjax.__main__ import main

def files():
    return {file: file.read_bytes() for file in pathlib.Path("store").rglob("*")}

before, outcomes = files(), []
# To a writer, a limit on the size of files is a full disk. Each stops it at another file.
ADD, WITHDRAW = "--add new.csv", "--withdraw anna"
for limit, change in [(100, ADD), (350, ADD), (2_000, ADD), (200, WITHDRAW), (2_000, WITHDRAW)]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    outcomes.append([main(f"prepare store {change}".split()), files() == before])
print(json.dumps(outcomes))
"""


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_change_is_whole_or_absent_wherever_a_kill_strikes(trio, visits, picture, files):
    picture("mask.png", np.eye(8, dtype=np.uint8))
    visits("dora", mask_path="mask.png").to_csv("new.csv", index=False)
    pixels = octjax.open_store("store").images.copy()
    python(COPIED_AT_EVERY_STEP)
    last = octjax.open_store("store")
    pixels = np.concatenate([pixels, last.images[-1:]])
    Path("ehr.csv").write_text("patient_id,note\nbert,seen")

    versions = []
    for path in sorted(Path("killed").iterdir()):
        versions.append(version := len((store := octjax.open_store(path)).history))
        rows = [slice(3), slice(4), slice(1, 4)][version]
        assert store.scans["patient_id"].tolist() == ["anna", "bert", "cleo", "dora"][rows]
        assert (store.masks is None) == (version == 0)
        np.testing.assert_array_equal(store.images, pixels[rows])
        # The next writer finishes or undoes it, and leaves plain files.
        assert octjax.prepare(path, labels="ehr.csv").fingerprint == store.fingerprint
        assert (path / "images.npy").read_bytes()[128:] == pixels[rows].tobytes()
        assert len(np.load(path / "images.npy")) == len(store) and not list(path.glob(".*"))
    assert versions == sorted(versions) and min(map(versions.count, range(3))) >= 4


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on the size of files")
def test_a_full_disk_changes_nothing(trio, visits):
    visits("dora").to_csv("new.csv", index=False)
    assert json.loads(python(ON_A_FULL_DISK)) == [[1, True]] * 5


def test_a_running_job_keeps_the_scans_that_it_opened(trio, visits):
    running = octjax.open_store("store")
    pixels = running.images.copy()
    octjax.prepare("store", add=visits("dora"))
    octjax.prepare("store", withdraw="anna")
    np.testing.assert_array_equal(running.images, pixels)


def test_a_job_that_is_opening_the_store_gets_one_version_of_it(trio, visits, monkeypatch):
    """The store changes after its table is read, and comes back to the same shape."""
    new, fingerprint = visits("dora"), store_module.fingerprint

    def interrupted(scans):
        monkeypatch.setattr(store_module, "fingerprint", fingerprint)
        octjax.prepare("store", add=new)
        octjax.prepare("store", withdraw="anna")
        return fingerprint(scans)

    monkeypatch.setattr(store_module, "fingerprint", interrupted)
    opened, now = octjax.open_store("store"), octjax.open_store("store")
    pd.testing.assert_frame_equal(opened.scans, now.scans)
    np.testing.assert_array_equal(opened.images, now.images)


def test_a_linked_backup_other_files_and_permissions_stay(trio, visits, files, monkeypatch):
    Path("backup").mkdir()
    for file in Path("store").iterdir():
        file.chmod(0o600)
        os.link(file, Path("backup", file.name))
    Path("store/notes.txt").write_text("mine")
    before = files("backup")
    assert len(octjax.prepare("store", add=visits("dora"))) == 4
    assert files("backup") == before and Path("store/scans.parquet").stat().st_mode & 0o777 == 0o600
    monkeypatch.chdir("store")
    assert len(octjax.prepare(".", withdraw="anna")) == 3 and Path("notes.txt").read_text() == "mine"
