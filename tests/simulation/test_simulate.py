import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import octjax
from octjax.__main__ import main
from octjax.commands import simulate as workflow
from octjax.errors import InputError

TINY = {"patients": 3, "size": (26, 32)}


def contents(manifest):
    folder = manifest.parent
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return octjax.simulate("oct", tmp_path_factory.mktemp("simulated") / "cohort", **TINY)


def test_the_manifest_describes_the_files(manifest):
    scans = pd.read_csv(manifest)
    assert " ".join(scans) == (
        "path patient_id eye date site layers_path spacing_y_um spacing_x_um simulated "
        "stage late_type acuity_letters age sex conversion_date follow_up_end hour"
    )
    assert scans["patient_id"].nunique() == 3 and scans["simulated"].tolist() == [True] * len(scans)
    # An eighth of 208×256 pixels of 7.0×23.4 µm.
    assert set(scans["spacing_y_um"]) == {56.0} and set(scans["spacing_x_um"]) == {187.2}
    assert len(contents(manifest)) == 2 * len(scans) + 1
    for scan in scans.itertuples():
        image, layers = Image.open(manifest.parent / scan.path), np.load(manifest.parent / scan.layers_path)
        assert (np.shape(image), image.mode) == ((26, 32), "L")
        assert (layers.shape, layers.dtype) == ((11, 32), np.float32)


@pytest.mark.parametrize("cores", [1, 4])
def test_a_seed_gives_the_same_bytes_on_any_number_of_cores(manifest, tmp_path, monkeypatch, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    assert contents(octjax.simulate("oct", tmp_path, **TINY)) == contents(manifest)


def test_another_seed_shares_no_patient_and_no_file(manifest, tmp_path):
    other = octjax.simulate("oct", tmp_path, seed=1, **TINY)
    assert set(pd.read_csv(other)["patient_id"]).isdisjoint(pd.read_csv(manifest)["patient_id"])
    assert set(contents(other).values()).isdisjoint(contents(manifest).values())


def test_fewer_patients_at_another_size_are_the_same_patients(manifest, tmp_path):
    fewer = pd.read_csv(octjax.simulate("oct", tmp_path, patients=2, size=(52, 32)), dtype=str)
    whole = pd.read_csv(manifest, dtype=str).head(len(fewer))
    pd.testing.assert_frame_equal(fewer.drop(columns="spacing_y_um"), whole.drop(columns="spacing_y_um"))
    fine, coarse = (np.load(folder / fewer["layers_path"][0]) for folder in (tmp_path, manifest.parent))
    np.testing.assert_allclose(fine + 0.5, 2 * (coarse + 0.5), atol=1e-4)


def test_prepare_accepts_the_manifest(manifest, tmp_path):
    store = octjax.prepare(manifest, tmp_path / "store", size=TINY["size"])
    scans = pd.read_csv(manifest)
    assert len(store.scans) == len(scans) and store.scans["day"].notna().all()
    np.testing.assert_array_equal(store.images[0, ..., 0], Image.open(manifest.parent / scans["path"][0]))


def test_the_command_prints_the_manifest_it_wrote(manifest, tmp_path, capsys):
    assert main(["simulate", "oct", "--out", str(tmp_path), "--patients", "3", "--size", "26x32"]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'manifest.csv'}\n"
    assert contents(tmp_path / "manifest.csv") == contents(manifest)


def test_an_unguarded_script_can_fill_its_working_directory_without_jax(tmp_path):
    script = (
        "import sys, octjax; manifest = octjax.simulate('oct', '.', patients=2, size=(16, 16));"
        "print(manifest.exists(), 'jax' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "True False\n", done.stderr


@pytest.mark.parametrize("out", [".", "notes.txt", "notes.txt/cohort"])
def test_existing_files_are_left_alone(tmp_path, out):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="Choose a"):
        octjax.simulate("oct", tmp_path / out, **TINY)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("out", [".", "cohort"])
@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_run_that_fails_halfway_leaves_nothing(tmp_path, monkeypatch, out, failure):
    write_patient = workflow._write_patient

    def fail_at_the_second(folder, number, **settings):
        if number == 1:
            raise failure
        return write_patient(folder, number, **settings)

    monkeypatch.setattr(workflow, "_write_patient", fail_at_the_second)
    with pytest.raises(failure):
        octjax.simulate("oct", tmp_path / out, **TINY)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kind", "mri"),
        ("patients", 0),
        ("patients", 2.5),
        ("seed", -1),
        ("seed", None),
        ("size", (8, 256)),
        ("size", (208, 256, 1)),
        ("size", "208x256"),
        ("slices", 1),
        ("slices", 0),
        ("slices", 4.5),
    ],
)
def test_a_bad_argument_is_quoted_and_nothing_is_written(tmp_path, name, value):
    with pytest.raises(InputError) as error:
        octjax.simulate(**{"kind": "oct", "out": tmp_path / "cohort", **TINY, name: value})
    assert repr(value) in str(error.value)
    assert not list(tmp_path.iterdir())


def test_the_command_shows_how_to_write_a_size(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["simulate", "oct", "--out", str(tmp_path), "--size", "208"])
    assert "like 208x256" in capsys.readouterr().err
