"""Bad rows, bad files, a killed process, a full disk, and input beyond the limits."""

import json
import signal
import struct
import subprocess
import sys
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from causes import refused

import octjax
from octjax import InputError
from octjax.ingest.staging import workspace


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_all_faults_are_listed_in_one_pass_and_skipping_records_them(clinic, cli):
    clinic.loc[0, ["eye", "date"]] = "X", "soon"
    clinic.loc[1, "patient_id"] = None
    clinic.assign(visit=range(8)).to_csv("clinic.csv", index=False)
    with Path("clinic.csv").open("a") as file:
        file.write(",,,,,,total\n")
    Path("scans/0.png").unlink()
    Path("scans/2.png").write_bytes(Path("scans/2.png").read_bytes()[:70])
    Path("scans/3.png").write_text("<html>")
    expected = [
        "clinic.csv, row 2, column \"eye\": 'X' is not an eye",
        "clinic.csv, row 2, column \"date\": 'soon' is not a date",
        "clinic.csv, row 2: 'scans/0.png' is missing",
        'clinic.csv, row 3, column "patient_id": is blank',
        "clinic.csv, row 4: 'scans/2.png' cannot be read (image file is truncated",
        "clinic.csv, row 5: 'scans/3.png' is not a picture",
        'clinic.csv, row 10, column "path": is blank',
        'clinic.csv, row 10, column "patient_id": is blank',
    ]
    before = set(Path().iterdir())
    outcome = cli("prepare clinic.csv --out store")
    assert outcome.code == 2 and set(Path().iterdir()) == before
    assert all(line in outcome.err for line in [*expected, "5 of 9 rows", "--skip-bad"])

    assert cli("prepare clinic.csv --out store --skip-bad --size 8x8").code == 0
    store = octjax.open_store("store")
    assert store.scans["visit"].tolist() == [4, 5, 6, 7] and len(store.images) == 4
    assert all(map(str.startswith, store.record["skipped"], expected))
    assert len(store.record["skipped"]) == len(expected)


def test_a_flood_of_faults_shows_a_few_of_each_kind_and_a_count():
    table = pd.DataFrame({"patient_id": "1", "eye": [f"X{n}" * 100 for n in range(999)] + ["L"], "week": "0"})
    table.loc[998, "week"] = "soon"
    with pytest.raises(InputError) as error:
        octjax.inspect(table)
    message = str(error.value)
    assert message.count("is not an eye") == 5 and len(message) < 2000
    assert all(part in message for part in ("'soon' is not a number", "and 994 more", "999 of 1,000 rows"))


def test_nothing_is_overwritten_unasked(clinic):
    def prepare(out, **options):
        return octjax.prepare(clinic, out, size=(8, 8), **options)

    for out in ("scans", "clinic.csv", "."):
        with refused("out-taken"):
            prepare(out, overwrite=True)
    Path("store").mkdir()
    first = prepare("store").fingerprint
    with refused("out-exists", "--overwrite"):
        prepare("store")
    with pytest.raises(InputError, match="no known pixel spacing"):
        prepare("store", overwrite=True, spacing_um=(7, 20))
    assert (
        octjax.open_store("store").fingerprint
        == first
        != prepare("store", overwrite=True, split="1/0/0").fingerprint
    )
    Path("store/notes.txt").write_text("mine")
    with refused("out-taken", "a store"):
        prepare("store", overwrite=True)


def test_a_second_writer_is_refused(clinic, tmp_path):
    with (
        workspace(tmp_path.resolve() / "store"),
        refused("locked"),
    ):
        octjax.prepare(clinic, "store")


KILLED_AT_EVERY_STEP = """
import itertools, json, os, pathlib, signal, sys
import octjax
from octjax.ingest.staging import workspace

def state():
    return octjax.open_store("store").images.shape[1] if os.path.exists("store") else None

def die_at(step):
    steps = itertools.count()
    def hook(event, arguments):
        touches = event in ("open", "os.rename") and ".store.partial" in str(arguments[0]) + str(arguments[1])
        if touches and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

octjax.prepare("clinic.csv", "store", size=(4, 4))
states = []
for step in itertools.count():
    if (child := os.fork()) == 0:
        die_at(step)
        octjax.prepare("clinic.csv", "store", size=(8, 8), overwrite=True)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    after_kill = state()
    with workspace(pathlib.Path("store").resolve()):
        states.append([code, after_kill, state()])
    if code != -signal.SIGKILL:
        break
print(json.dumps(states))
"""


def test_a_store_is_whole_or_absent_wherever_a_kill_strikes(clinic):
    """The size of the pixels tells the old store (4) from the new one (8)."""
    done = python(KILLED_AT_EVERY_STEP)
    assert done.returncode == 0, done.stderr
    *killed, finished = json.loads(done.stdout)
    assert finished == [0, 8, 8]
    # Between the two renames there is no store, and the next writer first puts the old one back.
    assert {tuple(state) for state in killed} == {
        (-signal.SIGKILL, *sizes) for sizes in [(4, 4), (None, 4), (8, 8)]
    }
    assert not Path(".store.partial").exists()


def png_header(height, width):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">2I5B", width, height, 8, 6, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(bytes(1000)))


UNDER_LIMITS = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
from octjax.__main__ import main
for source in ("huge", "rows.csv", "rows.parquet", "rows.xlsx"):
    assert main(["prepare", source, "--out", "refused", "--patient-per-image"]) == 2
assert main("prepare clinic.csv --out store --size 8x8".split()) == 0

# To a writer, a limit on the size of files is a full disk.
for size_bytes, size in [(100_000, "208x256"), (2_000, "4x4")]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes,) * 2)
    assert main(f"prepare clinic.csv --out store --overwrite --size {size}".split()) == 1
assert main("prepare store --labels ehr.csv".split()) == 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
def test_limits_refuse_within_2_gb_and_a_full_disk_spoils_nothing(clinic):
    Path("huge").mkdir()
    Path("huge/a.png").write_bytes(png_header(8_001, 8_000))
    Path("huge/b.png").write_bytes(png_header(100_000, 100_000))
    Path("rows.csv").write_bytes(b"path\n" + b"a\n" * 5_000_001)
    pd.DataFrame({"path": np.zeros(5_000_001, bool)}).to_parquet("rows.parquet")
    with zipfile.ZipFile("rows.xlsx", "w") as archive:
        archive.writestr("xl/sharedStrings.xml", "")
        archive.filelist[0].file_size = 2 * 10**9
    Path("ehr.csv").write_text("patient_id,va\n007,60")

    done = python(UNDER_LIMITS)
    assert done.returncode == 0, done.stderr
    counts = {"64,000,000": 2, "limit of 5,000,000 rows": 2, "limit for a table": 1, "File too large": 3}
    assert {message: done.stderr.count(message) for message in counts} == counts
    store = octjax.open_store("store")
    assert store.images.shape == (8, 8, 8, 1) and "va" not in store.scans
    assert not list(Path().glob(".*")) and not Path("refused").exists()


def test_pixels_do_not_gather_in_memory(clinic, prepare, monkeypatch):
    monkeypatch.setattr("octjax.common.threads.MAX_THREADS", 2)
    many = pd.concat([clinic] * 50)
    tracemalloc.start()
    store = prepare(many, size=(256, 256))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < store.images.nbytes / 5
