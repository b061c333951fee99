"""What a killed command leaves is removed by a later one, and what a running command holds is not."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import octjax
from octjax.common.files import whole_file, write_whole
from octjax.inference.encoder import Encoder
from octjax.ingest.staging import remove_abandoned, staged_folder, temporary_folder

RELEASE = Path(__file__).parents[1] / "fixtures" / "release_v1"
KILLED = """
import os, signal
from pathlib import Path
from octjax.common.files import whole_file
from octjax.ingest.staging import staged_folder, temporary_folder

with (
    temporary_folder() as scratch,
    whole_file(Path("out/model.safetensors")) as file,
    whole_file(Path("cache/octjax/features/features.npz")),
    staged_folder(Path("out/maps"), "maps") as maps,
):
    for folder in scratch, maps:
        (folder / "scan.png").write_text("pixels")
    file.write(b"half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def _folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("tmp", "out", "cache/octjax/features"):
        Path(name).mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))


def names(folder):
    return sorted(entry.name for entry in Path(folder).iterdir())


def test_any_later_command_removes_what_a_kill_left(cli, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -9
    assert len(list(Path().rglob("scan.png"))) == 2 and len(list(Path().rglob("*.partial"))) == 4
    assert next(Path("tmp").iterdir()).stat().st_mode & 0o077 == 0
    assert cli("simulate oct --out out/cohort --patients 1 --size 32x40").code == 0
    assert names("out") == ["cohort"] and names("tmp") == names("cache/octjax/features") == []


def test_the_partial_files_of_the_release_go_when_their_file_is_written_and_other_programs_stay():
    theirs = [".notes.txt.0a1b2c3d.partial", ".download.partial"]
    Path("out/.model.safetensors.0a1b2c3d.partial").touch()
    Path("out", theirs[0]).touch()
    for name in "lock", "new", "thesis.tex":
        Path("out", theirs[1], name).mkdir(parents=True)
    write_whole(Path("out/model.safetensors"), b"whole")
    remove_abandoned(Path("out"))
    assert names("out") == sorted([*theirs, "model.safetensors"])


def test_what_is_in_use_stays():
    with (
        temporary_folder() as scratch,
        whole_file(Path("out/table.csv")) as file,
        staged_folder(Path("out/maps"), "maps") as maps,
    ):
        file.write(b"rows")
        for entry in Path("out").iterdir():
            os.utime(entry, (0, 0))
        for folder in "tmp", "out":
            remove_abandoned(Path(folder))
        assert scratch.is_dir() and maps.is_dir()
    assert names("out") == ["maps", "table.csv"] and names("tmp") == []


def test_what_another_host_is_writing_stays_though_its_locks_are_not_seen(monkeypatch):
    with (
        whole_file(Path("out/table.csv")),
        staged_folder(Path("out/maps"), "maps"),
        monkeypatch.context() as patch,
    ):
        patch.setattr("fcntl.flock", lambda *_: None)
        patch.setattr("socket.gethostname", lambda: "another-host")
        remove_abandoned(Path("out"))
        assert len(names("out")) == 2
    assert names("out") == ["maps", "table.csv"]


def test_a_store_that_was_killed_between_its_two_renames_is_put_back():
    shutil.copytree(RELEASE / "store", "out/.store.partial/old")
    Path("out/.store.partial/new").mkdir()
    Path("out/.store.partial/lock").touch()
    remove_abandoned(Path("out"))
    assert names("out") == ["store"] and len(octjax.open_store("out/store")) == 72


@pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
def test_predict_has_no_scans_on_the_disk_while_it_embeds(monkeypatch):
    pixels, embed = np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8), Encoder.embed
    Image.fromarray(pixels).save("scan.png")

    def watched(encoder, images):
        assert sorted(file.name for file in Path("tmp").rglob("*") if file.is_file()) == [
            "lock",
            "lock.lease",
        ]
        np.testing.assert_array_equal(images[0, ..., 0], pixels)
        return embed(encoder, images)

    monkeypatch.setattr(Encoder, "embed", watched)
    assert len(octjax.predict(RELEASE / "supervised", pd.DataFrame({"path": ["scan.png"]}))) == 1
