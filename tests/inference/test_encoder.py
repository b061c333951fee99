from dataclasses import replace

import numpy as np
import pytest
from causes import refused, warned

import octjax
from octjax.errors import InputError, OctjaxWarning


@pytest.fixture(scope="module")
def encoder(tc_run):
    return octjax.load_encoder(tc_run)


def test_a_run_stores_its_preprocessing_with_its_weights(tc_run, encoder, store):
    alone = octjax.load_encoder(tc_run.path / "encoder.safetensors")
    assert (alone.preprocessing.size, alone.preprocessing.mean) == ((16, 16), 0.202)
    inputs = np.stack([alone.preprocessing(scan) for scan in store.images[:3]])
    expected = alone.network.apply(alone.variables["encoder"], inputs)
    np.testing.assert_allclose(encoder.embed(store.images[:3]), expected, atol=1e-5)


@pytest.mark.parametrize("count", [0, 1, 5, 259])
def test_each_scan_is_embedded_once_whatever_its_batch(count, encoder, store):
    whole = encoder.embed(store.images)
    np.testing.assert_allclose(encoder.embed(store.images[7 : 7 + count]), whole[7 : 7 + count], atol=1e-5)


def test_grey_stored_as_colour_has_the_same_features(encoder, store):
    scans = store.images[:4]
    np.testing.assert_allclose(encoder.embed(scans.repeat(3, axis=3)), encoder.embed(scans), atol=1e-5)


def test_float_pixels_are_refused(encoder, store):
    with refused("bad-pixels", "uint8"):
        encoder.embed(store.images[:2] / 255)


def test_advance_takes_one_gap_or_one_a_row(encoder, store):
    features = encoder.embed(store.images[:2])
    each = encoder.advance(features, [60, 300])
    np.testing.assert_allclose(each[1], encoder.advance(features, np.timedelta64(300, "D"))[1], rtol=1e-6)
    assert not np.array_equal(each[0], encoder.advance(features, 300)[0])


@pytest.mark.parametrize("days", [0, 29, [90, 361]])
def test_a_gap_outside_the_trained_range_is_warned_of(days, encoder):
    with pytest.warns(OctjaxWarning, match=r"outside the 3\d to 3\d\d days"):
        encoder.advance(np.ones((2, 8)), days)


def test_the_trained_range_is_that_of_the_cohorts_own_gaps(store, tmp_path):
    visit = store.scans.groupby(["patient_id", "eye"])["day"].rank(method="dense") - 1
    close = replace(store, scans=store.scans.assign(day=45 * visit.where(visit < 3)))
    encoder = octjax.load_encoder(
        octjax.pretrain(octjax.load_config("tc:smoke", {"steps": 0}), close, tmp_path)
    )
    with warned("extrapolated", "45 to 90 days"):
        encoder.advance(np.ones((2, 8)), 180)


@pytest.mark.parametrize("days", [-30, np.nan, [30, 60, 90], "soon"])
def test_what_is_no_gap_is_refused(days, encoder):
    with refused("bad-days"):
        encoder.advance(np.ones((2, 8)), days)


def test_only_a_time_equivariant_run_advances():
    with refused("no-forecaster", "`tc`"):
        octjax.load_encoder("random:resnet_tiny").advance(np.ones((2, 8)), 90)


def test_the_command_writes_features_and_paths_and_spares_other_files(tc_run, encoder, store, cli, tmp_path):
    command = f"embed --encoder {tc_run.path} --data {store.path} --out {tmp_path}/"
    assert cli(command + "features.npz").code == cli(command + "features.npz").code == 0
    written = np.load(tmp_path / "features.npz")
    np.testing.assert_array_equal(written["features"], encoder.embed(store.images))
    assert written["path"].tolist() == store.scans["path"].tolist()
    np.savez(tmp_path / "mine.npz", notes=[1])
    assert cli(command + "mine.npz").code == 2 and list(np.load(tmp_path / "mine.npz")) == ["notes"]


def test_a_truncated_weights_file_is_explained(tc_run, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes((tc_run.path / "encoder.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        octjax.load_encoder(tmp_path / "cut.safetensors")
