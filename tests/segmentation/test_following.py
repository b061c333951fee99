"""The fovea, the registration of an eye's visits, and maps of change: on phantoms and simulated eyes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from causes import refused, warned
from phantoms import RETINA, Phantom, measure

import octjax
from octjax.data.partners import PartnerIndex
from octjax.data.registration import Motion, Plane
from octjax.reporting.segmentation_pages import write_measurements
from octjax.targets.segmentation import Masks
from octjax.targets.segmentation.fovea import Fovea, find_fovea
from octjax.targets.segmentation.maps import Raster
from octjax.training.config.reading import read_spec
from octjax.training.tasks.planning import plan_task

EYE = Phantom(vessels=12, noise=12, slope=3 - 2j)
ASIDE, CENTRAL = 420 - 560j, "thickness_total_central_um"


def listed(folder, scans, **columns):
    return pd.DataFrame([EYE.saved(folder, 30 * n, scan) for n, scan in enumerate(scans)]).assign(**columns)


def followed(folder, table, target=RETINA, **options):
    measure(target, table, folder / "out", Raster(), (160, 128), **options)
    return (pd.read_csv(folder / "out" / f"{name}.csv") for name in ("volumes", "visits"))


def foveas(volumes):
    return (volumes["fovea_x_um"] + 1j * volumes["fovea_z_um"]).to_numpy()


@pytest.mark.parametrize("first_slice", ["superior", "inferior"])
def test_an_unchanged_eye_that_looks_aside_has_not_changed(first_slice, tmp_path):
    table = listed(tmp_path, [EYE.scan(), EYE.scan(ASIDE, 3, seed=1)], first_slice=first_slice)
    volumes, visits = followed(tmp_path, table[::-1], draw=write_measurements)
    volumes = volumes.sort_values("day")
    assert abs(foveas(volumes) - [0, ASIDE]).max() < 30 and set(volumes["fovea"]) == {"layers"}
    assert abs(visits[f"{CENTRAL}_change"][1]) < 1.5
    later = volumes.iloc[1]
    assert abs(complex(later["shift_x_um"], later["shift_z_um"]) - ASIDE) < 30
    assert later["rotation_deg"] == pytest.approx(3, abs=0.5) and later["registration"] == "registered"
    change = np.load(tmp_path / "out" / later["change_map"])
    assert np.nanmax(abs(change)) < 12 and 0.1 < np.isnan(change).mean() < 0.3
    assert "Change since" in (tmp_path / "out/measurements.html").read_text("utf-8")


def test_another_visit_places_the_fovea_under_oedema_and_the_map_shows_that_where_it_is(tmp_path):
    wet = replace(EYE, oedema_um=250, oedema_at=300 + 0j)
    volumes, visits = followed(tmp_path, listed(tmp_path, [wet.scan(ASIDE), EYE.scan(seed=1)]))
    assert list(volumes["fovea"]) == ["another visit", "layers"]
    assert abs(foveas(volumes) - [ASIDE, 0]).max() < 60 and -210 < visits[f"{CENTRAL}_change"][1] < -180
    change = Plane(np.load(tmp_path / "out" / volumes["change_map"][1]), 250, 6_000 / 128)
    assert abs(change.places.ravel()[np.nanargmin(change.values)] - ASIDE - 300) < 200


def test_without_a_pit_there_is_no_change_unless_the_manifest_places_the_fovea(tmp_path):
    flat = replace(EYE, depth_um=0)
    table = listed(tmp_path, [flat.scan(), flat.scan(ASIDE, seed=1)])
    with warned("no-fovea", "fovea_x_um"):
        volumes, visits = followed(tmp_path, table)
    assert set(volumes["fovea"]) == {"not found"} and np.isnan(foveas(volumes)).all()
    assert visits.filter(like="_change").isna().all(axis=None) and visits[CENTRAL].notna().all()

    volumes, visits = followed(tmp_path, table.assign(fovea_x_um=[0, None], fovea_z_um=[0, None]))
    assert list(volumes["fovea"]) == ["manifest", "another visit"] and abs(foveas(volumes)[1] - ASIDE) < 40
    assert abs(visits[f"{CENTRAL}_change"][1]) < 1
    with refused("bad-fovea", "both"):
        followed(tmp_path, table.assign(fovea_x_um=0))


def test_another_eye_is_not_registered_and_a_lesions_map_needs_no_fovea(tmp_path):
    table = listed(tmp_path, [EYE.scan(), replace(EYE, seed=5).scan(seed=1), EYE.scan(ASIDE, seed=2)])
    with warned("not-registered"):
        volumes, _ = followed(tmp_path, table, Masks(("tissue",), (True,)))
    assert list(volumes["registration"][1:]) == ["failed", "registered"] and "fovea" not in volumes
    assert list(volumes["change_map"].notna()) == [False, False, True]


def test_a_retake_without_a_fovea_is_left_out_of_its_visit(tmp_path):
    blank = replace(EYE, depth_um=0, vessels=0).scan(seed=2)
    table = listed(tmp_path, [EYE.scan(), EYE.scan(ASIDE, seed=1), blank], day=[0, 30, 30])
    with warned("no-fovea"):
        _, visits = followed(tmp_path, table)
    assert abs(visits[f"{CENTRAL}_change"][1]) < 1.5 and list(visits["scans"]) == [25, 25]


@pytest.mark.parametrize(
    ("confidence", "error_um", "source"), [(0.9, 150, "layers"), (0.6, 500, "not found")]
)
def test_a_registration_that_the_foveas_contradict_has_failed(
    confidence, error_um, source, tmp_path, monkeypatch
):
    found = iter([Fovea("layers", 0j, 1.0), Fovea("layers", ASIDE + error_um, confidence)])
    monkeypatch.setattr("octjax.targets.segmentation.following.find_fovea", lambda _: next(found))
    with warned("not-registered"):
        volumes, _ = followed(tmp_path, listed(tmp_path, [EYE.scan(), EYE.scan(ASIDE, seed=1)]))
    assert (volumes["registration"][1], volumes["fovea"][1]) == ("failed", source)


def test_the_inner_layers_show_the_pit_where_the_total_is_thinner_elsewhere():
    places = Plane(np.empty((0, 25, 60)), 250, 100).places
    inner = 100 - 80 * np.exp(-(abs((places - ASIDE) / 500) ** 2))
    outer = 200 + 200 * np.exp(-(abs((places - ASIDE) / 900) ** 2)) - 150 * (abs(places + 900) < 500)
    assert abs(find_fovea(Plane(np.array([inner + outer, inner, outer]), 250, 100)).place_um - ASIDE) < 10
    assert not find_fovea(Plane(np.full((3, 25, 60), np.nan), 250, 100)).found
    assert not find_fovea(Plane(inner[None, ::3], 750, 100)).found


def test_motions_compose_and_undo():
    one, other = Motion(3 + 1j, 1j), Motion(-2j, -1)
    assert one.then(other)(5) == other(one(5)) == -3 - 8j and one.inverse(one(5)) == 5


@pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning")
@pytest.mark.parametrize(
    ("config", "changes", "order", "shift"),
    [("byol_me:smoke", {}, 1, -2), ("tc:smoke", {}, -1, -2), ("tc:smoke", {"pairs.register": False}, 1, 0)],
)
def test_pairs_join_the_slices_that_show_the_same_place(config, changes, order, shift, tmp_path):
    sides = ["superior", "superior" if order == 1 else "inferior"]
    table = listed(tmp_path, [EYE.scan(), EYE.scan(ASIDE, seed=1)[::order]], split="train", first_slice=sides)
    store = octjax.prepare(table, tmp_path / "store", (80, 128), slices="all")
    task = plan_task(read_spec(octjax.load_config(config, changes), "pretrain"), store)
    first, later = PartnerIndex(task.table(task.rows("train")), task.model.rule).partners(np.arange(25))
    assert len(first) == 25 + shift and set(np.arange(25)[::order][later - 25] - first) == {shift}
