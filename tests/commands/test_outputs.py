"""What commands write, and what they leave alone, when disks, signals and paths are against them."""

import errno
import resource
import shutil
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused, warned
from PIL import Image

import octjax
from octjax.common.files import whole_file
from octjax.errors import InputError, OctjaxWarning
from octjax.runtime.compilations import keep_compilations
from octjax.training import diagnostics

pytestmark = pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")


@pytest.fixture
def project(tmp_path):
    """The release's runs, beside a manifest of two scans and a table of their labels."""
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "release_v1", tmp_path / "project")
    for name in "ab":
        Image.fromarray(np.full((16, 16), ord(name), np.uint8)).save(folder / f"{name}.png")
    (folder / "scans.csv").write_text("path,patient_id\na.png,1\nb.png,2\n")
    (folder / "labels.csv").write_text("patient_id,age\n1,70\n2,80\n")
    (folder / "link.csv").symlink_to(folder / "scans.csv")
    return folder


@pytest.mark.parametrize(
    ("out", "reason"),
    [
        ("scans.csv", "is read by this command"),
        ("link.csv", "is read by this command"),
        ("tc/../labels.csv", "is read by this command"),
        ("evaluation/results.csv", "belongs to the run"),
        ("evaluation/predictions.csv", "belongs to the run"),
        ("study/sites.csv", "belongs to the run"),
        ("store/risks.csv", "lies in a store"),
    ],
)
def test_predict_spares_its_inputs_and_the_files_of_runs(project, out, reason):
    before = {file: file.read_bytes() for file in project.rglob("*.csv")}
    with pytest.raises(InputError, match=reason):
        scans, labels = project / "scans.csv", project / "labels.csv"
        octjax.predict(project / "supervised", scans, project / out, overwrite=True, labels=labels)
    assert {file: file.read_bytes() for file in project.rglob("*.csv")} == before


def test_predict_spares_the_manifest_of_a_folder_that_it_reads(project):
    manifest = (project / "scans.csv").rename(project / "manifest.csv")
    with refused("out-is-input"):
        octjax.predict(project / "supervised", project, manifest, overwrite=True)


def test_predict_replaces_its_own_earlier_table_even_in_a_run(project):
    (out := project / "supervised" / "risks.csv").write_text("earlier")
    octjax.predict(project / "supervised", project / "scans.csv", out, overwrite=True)
    assert pd.read_csv(out)["path"].tolist() == ["a.png", "b.png"]


def test_an_export_and_vessel_maps_do_not_replace_their_source(project):
    with refused("out-is-input"):
        octjax.export(project / "export.safetensors", project / "export.safetensors", overwrite=True)
    maps = project / "maps"
    octjax.predict(project / "unet", project / "scans.csv", maps)
    (project / "again.csv").write_text(f"path\n{next(maps.rglob('*.png'))}\n")
    for source in maps, maps / "manifest.csv", project / "again.csv":
        with refused("out-is-input"):
            octjax.predict(project / "unet", source, maps, overwrite=True)
    assert len(list(maps.rglob("*.png"))) == 2


def test_a_risk_says_whose_it_is(project, cli):
    outcome = cli(f"predict --model {project}/federated --data {project}/store --out {project}/risks.csv")
    table = pd.read_csv(project / "risks.csv")
    assert table["grade=plus risk of plus"].equals(table["grade=plus risk"])
    assert "the positive class, whose risk is given, is 'plus'" in outcome.err


def test_a_store_that_shows_another_part_of_the_retina_is_not_predicted_unasked(project):
    store = octjax.open_store(project / "store")
    cropped = replace(
        store, recorded=replace(store.recorded, options=replace(store.recorded.options, spacing_um=(7, 20)))
    )
    with pytest.raises(octjax.InputError, match=r"the whole scan, .* show 112×320 µm.*--accept spacing"):
        octjax.predict(project / "supervised", cropped)
    assert len(octjax.predict(project / "supervised", cropped, accept="spacing")) == len(store)


def test_sigterm_leaves_no_pixels_in_the_temporary_folder(project, tmp_path, monkeypatch):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def terminated(*_):
        assert any(scratch.rglob("images.npy")) and signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("octjax.ingest.update.add.cohort_warnings", terminated)
    with pytest.raises(SystemExit, match="143"):
        octjax.predict(project / "supervised", project / "scans.csv")
    assert not any(scratch.iterdir()) and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_two_writers_of_one_file_both_finish(tmp_path):
    with whole_file(tmp_path / "features.npy") as first:
        first.write(b"first")
        with whole_file(tmp_path / "features.npy") as second:
            second.write(b"the second")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"first"]


def test_a_limit_on_file_size_is_named_with_the_file(project, cli):
    command = f"export {project}/tc --out {project}/new.safetensors"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000, limits[1]))
    try:
        outcome = cli(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome.code == 1 and not list(project.glob("*new.safetensors*"))
    assert f"Cannot write {project}/new.safetensors: File too large. `ulimit -f`" in outcome.err


def test_a_cache_of_compilations_that_cannot_be_written_only_warns(tmp_path, monkeypatch):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    kept = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    monkeypatch.setattr(Path, "mkdir", read_only)
    try:
        with warned("no-cache", "Read-only file system", "XDG_CACHE_HOME"):
            keep_compilations()
        assert not jax.config.jax_compilation_cache_dir
    finally:
        jax.config.update("jax_compilation_cache_dir", kept)


def test_a_run_that_ends_nearly_collapsed_says_so(store, tmp_path, monkeypatch):
    health = {"feature_spread": 0.012, "effective_rank": 5.0}
    monkeypatch.setattr(diagnostics, "feature_health", lambda _: health)
    with pytest.warns(OctjaxWarning, match="ended with features that have nearly collapsed"):
        octjax.pretrain("tc:smoke", store, tmp_path)
