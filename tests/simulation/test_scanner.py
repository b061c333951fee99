from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import pearsonr

from octjax.simulation.anatomy import draw_fellow_eyes, healthy_thickness_um
from octjax.simulation.cohort import Scan, render
from octjax.simulation.disease import lesions
from octjax.simulation.scanner import SITES, _paint, columns_um, draw_acquisition
from octjax.simulation.tissue import Optics, Slab

SIZE = (208, 64)
ILM, ELLIPSOID, RPE_TOP, RPE_BOTTOM, BRUCH = 0, 7, 8, 9, 10


def take(patient, eye, seed=0, size=SIZE, site=SITES[0], **settings):
    """A scan at the first visit: its image, its surfaces, and where its columns lie."""
    rng = np.random.default_rng(seed)
    acquisition = replace(draw_acquisition(rng, site), **settings)
    image, surfaces = render(rng, patient, Scan(eye, 0, 0, acquisition, {}), size)
    return image.astype(float), surfaces, columns_um(acquisition, eye.side, size)


def grey_at(image, rows):
    return np.array(
        [np.interp(row, range(len(image)), line) for row, line in zip(rows, image.T, strict=True)]
    )


def having(patients, stage, late_type=None):
    found = [(patient, eye) for patient in patients for eye in patient.eyes if eye.course.stage(0) == stage]
    return [(patient, eye) for patient, eye in found if late_type in (None, eye.course.late_type)]


def test_a_slab_fills_the_share_of_each_pixel_that_it_covers():
    # Rows are 10 µm high. The first column's slab spans 5 to 22 µm; the second's starts above the frame.
    slab = Slab(np.array([0.0, -30.0]), np.array([17.0, 1.0]), Optics(grey=2.0))
    grey, _, _ = _paint([slab], bruch_um=np.array([5.0, 3.0]), rows=4, row_um=10.0)
    np.testing.assert_allclose(grey.T, [[1.0, 2.0, 0.4, 0.0], [0.8, 0.0, 0.0, 0.0]], atol=1e-6)


def test_surfaces_are_ordered_and_inside_the_frame(patients):
    for seed, patient in enumerate(patients[:100]):
        _, surfaces, _ = take(patient, patient.eyes[0], seed, size=(32, 48))
        assert np.diff(surfaces, axis=0).min() >= 0
        assert surfaces.min() > 0 and surfaces.max() < 31


def test_surfaces_lie_on_the_edges_in_the_image(patients):
    # Sampled finely enough that neighbouring edges do not blur together.
    size, site = (832, 32), replace(SITES[0], blur_um=(1.0, 1.0), gamma=1.0, looks=1000, noise=0.0)
    offsets = np.linspace(-2, 2, 17)
    brightens = np.array([1, -1, 1, -1, 1, -1, 1, 1, 1, -1, -1])
    profiles = []
    for seed, (patient, eye) in enumerate(having(patients, "healthy")[:4]):
        image, surfaces, _ = take(patient, eye, seed, size, site)
        profiles.append([[grey_at(image, rows + offset).mean() for offset in offsets] for rows in surfaces])
    grey = np.mean(profiles, axis=0) * brightens[:, None]
    # Without drusen the epithelium's underside touches Bruch's membrane, and is no edge.
    for surface in np.delete(grey, RPE_BOTTOM, axis=0):
        slope = np.diff(surface)
        assert surface[-1] - surface[0] > 10
        assert abs(np.average(offsets[1:] - 0.125, weights=slope.clip(0))) < 0.3


def test_tilt_and_shift_move_the_surfaces(patients):
    patient, eye = next(pair for pair in having(patients, "healthy") if pair[1].side == "R")
    _, level, x_um = take(patient, eye, tilt=0.0, shift_y_um=0.0)
    _, moved, _ = take(patient, eye, tilt=0.02, shift_y_um=35.0)
    np.testing.assert_allclose(moved - level, np.tile(5 + 0.02 * x_um / 7, (11, 1)), atol=1e-3)


def test_the_retina_has_a_pit_and_a_human_thickness(patients):
    scans = [take(patient, eye, shift_x_um=0.0) for patient, eye in having(patients, "healthy")[:20]]
    thickness_um = np.mean([7 * (surfaces[BRUCH] - surfaces[ILM]) for _, surfaces, _ in scans], axis=0)
    assert thickness_um.argmin() in (31, 32)
    assert 190 < thickness_um.min() < 260 and 300 < thickness_um.max() < 370


def test_fellow_eyes_mirror_each_other(patients):
    pairs = [[take(p, eye, shift_x_um=0.0)[1] for eye in p.eyes] for p in patients[:50] if len(p.eyes) == 2]
    right, left = np.array([[surfaces[1] - surfaces[0] for surfaces in pair] for pair in pairs]).swapaxes(
        0, 1
    )
    # The nerve fibre layer is thick towards the nose.
    assert (right[:, -1] > 2 * right[:, 0]).all() and (left[:, 0] > 2 * left[:, -1]).all()
    assert np.abs(right - left[:, ::-1]).mean() < 0.5 * np.abs(right - np.roll(left, 1, 0)[:, ::-1]).mean()


def test_an_eye_is_recognised_by_its_choroid_at_another_scan(patients):
    def choroid(patient, eye, seed):
        image, surfaces, _ = take(patient, eye, seed, size=(104, 128), shift_x_um=0.0)
        return np.concatenate([np.diff(grey_at(image, surfaces[BRUCH] + depth)) for depth in (4, 6, 8, 10)])

    chosen = having(patients, "healthy")[:8]
    first, second = ([choroid(*pair, seed + i) for i, pair in enumerate(chosen)] for seed in (0, 100))
    likeness = np.corrcoef(first, second)[:8, 8:]
    assert likeness.argmax(axis=1).tolist() == list(range(8))
    assert likeness.max() < 0.99


def test_atrophy_lets_light_into_the_choroid(patients):
    for patient, eye in having(patients, "late", "dry")[:5]:
        image, surfaces, x_um = take(patient, eye, vignette=0.0)
        atrophy = lesions(eye.course, x_um, 0).atrophy
        below = np.mean([grey_at(image, surfaces[BRUCH] + depth) for depth in range(2, 40)], axis=0)
        assert below[atrophy == 1].mean() > 1.2 * below[atrophy == 0].mean()


def test_fluid_is_a_dark_gap_above_the_epithelium(patients):
    for patient, eye in having(patients, "late", "wet")[:5]:
        image, surfaces, x_um = take(patient, eye)
        column = lesions(eye.course, x_um, 0).subretinal_fluid_um.argmax()
        top, bottom = surfaces[[ELLIPSOID, RPE_TOP], column].round().astype(int)
        assert image[top:bottom, column].min() < image[:3].mean() + 15


def test_sites_differ_in_their_background_and_noise(patients):
    vitreous = [take(patients[0], patients[0].eyes[0], site=site)[0][:4] for site in SITES]
    assert [round(pixels.mean() / 255, 2) for pixels in vitreous] == pytest.approx(
        [0.07, 0.03, 0.12], abs=0.011
    )
    assert vitreous[2].std() > 1.5 * vitreous[0].std()


def test_age_and_sex_leave_a_faint_trace(patients):
    x_um = np.linspace(-3000, 3000, 16)
    bands = [healthy_thickness_um(patient.eyes[0].anatomy, x_um, patient.first_age) for patient in patients]
    ages = [patient.first_age for patient in patients]
    assert -0.6 < pearsonr(ages, [band["choroid"].mean() for band in bands]).statistic < -0.2
    male = [patient.sex == "M" for patient in patients]
    assert 0.1 < pearsonr(male, [band["inner_nuclear"].mean() for band in bands]).statistic < 0.5
    man, woman = (draw_fellow_eyes(np.random.default_rng(0), male=sex)[0] for sex in (True, False))
    assert man.pit_width_um < woman.pit_width_um
