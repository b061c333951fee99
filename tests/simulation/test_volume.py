from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from causes import refused
from scipy.ndimage import map_coordinates

import octjax
from octjax.simulation import cohort, volume
from octjax.simulation.disease import lesions

TINY = {"patients": 2, "size": (26, 32)}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return octjax.simulate("oct", tmp_path_factory.mktemp("volumes") / "cohort", slices=5, **TINY)


def solid(patients, wanted):
    """Yields the patients whose first eye is `wanted`, in three dimensions and with their scans."""
    rng = np.random.default_rng(0)
    for patient in patients:
        if wanted(patient.eyes[0]):
            patient = volume.in_three_dimensions(rng, patient)
            yield patient, list(volume.with_fixation(rng, cohort.draw_scans(rng, patient)))


def is_late(eye, kind):
    return eye.course.stage(0) == "late" and eye.course.late_type == kind


@pytest.mark.parametrize("scenario", ["clinic", "trial"])
def test_volumes_are_of_the_same_eyes_and_visits(tmp_path, scenario):
    flat, deep = (
        pd.read_csv(octjax.simulate("oct", tmp_path / str(n), scenario=scenario, slices=n, **TINY))
        for n in (None, 2)
    )
    same = flat.columns.drop(["path", "acuity_letters"])
    pd.testing.assert_frame_equal(deep[same], flat[same])


def test_a_seed_gives_the_same_volumes(manifest, tmp_path):
    octjax.simulate("oct", tmp_path, slices=5, **TINY)
    for path in manifest.parent.rglob("*.*"):
        assert path.read_bytes() == (tmp_path / path.relative_to(manifest.parent)).read_bytes()


def test_prepare_reads_the_slices_with_their_geometry_surfaces_and_masks(manifest, tmp_path):
    listed = pd.read_csv(manifest)
    store = octjax.prepare(manifest, tmp_path / "store", size=TINY["size"], slices="all")
    assert store.scans["volume_place"].tolist() == [*range(5)] * len(listed)
    assert set(store.scans["spacing_z_um"]) == {1198.08}
    np.testing.assert_allclose(
        store.layers[:5], np.load(manifest.parent / listed["layers_path"][0]), atol=1e-3
    )
    assert len(store.masks) == 5 * len(listed)


def test_only_oct_has_volumes(tmp_path):
    with refused("bad-option"):
        octjax.simulate("rop", tmp_path, slices=5)


def test_the_pit_lies_at_the_true_fovea(patients):
    healthy = solid(patients[:60], lambda eye: eye.course.stage(0) == "healthy")
    sides = set()
    for patient, (first, *_) in healthy:
        surfaces = volume.render(np.random.default_rng(0), patient, first, (16, 65), 65).surfaces
        inner = surfaces[:, 5] - surfaces[:, 0]
        found_um = (np.array(np.unravel_index(inner.argmin(), inner.shape)) - 32) * volume.FIELD_UM / 65
        true_um = [first.labels["true_fovea_z_um"], first.labels["true_fovea_x_um"]]
        np.testing.assert_allclose(found_um, true_um, atol=50)  # Half a step is 46 µm.
        if len(sides := sides | {first.eye.side}) == 2:
            return
    raise AssertionError("Both a right and a left eye are needed.")


@pytest.mark.parametrize("side", "RL")
def test_the_true_shift_and_rotation_lay_one_visit_on_the_other(patients, side):
    patient, scans = next(solid(patients, lambda eye: eye.side == side and len(eye.days) > 8))
    first = scans[0]
    later = max((x for x in scans if x.eye is first.eye), key=lambda x: abs(x.labels["true_rotation_deg"]))
    # Both are of one day. The outer plexiform layer is uneven, and so shows a rotation.
    before, after = (
        volume.render(np.random.default_rng(0), patient, replace(x, day=0), (16, 128), 128).surfaces
        for x in (first, later)
    )
    step_um = volume.FIELD_UM / 128
    places = (np.mgrid[32:96, 32:96][::-1].T - 63.5) * step_um  # (x, z)
    fovea = np.array([first.labels["true_fovea_x_um"], first.labels["true_fovea_z_um"]])
    shift = np.array([later.labels["true_shift_x_um"], later.labels["true_shift_z_um"]])

    def error(turn):
        moved = (
            fovea + shift + (places - fovea) @ [[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]]
        )
        there = map_coordinates(after[:, 5] - after[:, 4], (moved / step_um + 63.5).T[::-1])
        return np.abs(there - (before[:, 5] - before[:, 4])[32:96, 32:96]).mean()

    turn = np.radians(later.labels["true_rotation_deg"])
    assert error(turn) < 0.1 * min(error(0), error(-turn))


def test_the_central_slice_misses_some_atrophy_that_the_volume_has(patients):
    x_um, z_um = np.meshgrid(*[np.linspace(-3000, 3000, 61)] * 2)
    dry = solid(patients, lambda eye: is_late(eye, "dry"))
    found = np.array([lesions(patient.eyes[0].course, x_um, 0, z_um).atrophy for patient, _ in dry])
    assert (found.max(axis=(1, 2)) == 1).all()
    assert 0.2 < (found[:, 30].max(axis=1) == 0).mean() < 0.8


def test_masks_mark_the_fluid_and_deposits_and_vessels_cast_shadows(patients):
    patient, (first, *_) = next(solid(patients, lambda eye: is_late(eye, "wet") and eye.course.oedema_um))
    images, surfaces, masks, fluid_mm3 = volume.render(
        np.random.default_rng(0), patient, first, (104, 128), 16
    )
    assert set(np.unique(masks)) == {0, 1, 2, 3}
    np.testing.assert_allclose((masks == 1).sum(axis=1), surfaces[:, 10] - surfaces[:, 9], atol=1.5)
    assert (masks > 1).sum() * 14 * 46.8 * 374.4 / 1e9 == pytest.approx(fluid_mm3, rel=0.05)
    assert images[masks > 1].mean() < 0.6 * images[masks == 1].mean()

    tree = first.eye.anatomy.vessel_tree
    bare = replace(first.eye.anatomy, vessel_tree=replace(tree, radius_um=np.full_like(tree.radius_um, 1e-3)))
    unshaded = replace(first, eye=replace(first.eye, anatomy=bare))
    lit = volume.render(np.random.default_rng(0), patient, unshaded, (104, 128), 16).images
    epithelium = surfaces[:, 8:9].round().astype(int) + 1
    dimmed = np.take_along_axis(images / np.maximum(lit, 1), epithelium, axis=1)
    assert 0.02 < (dimmed < 0.8).mean() < 0.3
