"""Thickness, ETDRS sectors and volumes: on phantoms, and against eyepy."""

import numpy as np
import pandas as pd
import pytest
from causes import refused
from phantoms import RETINA, measure
from PIL import Image

import octjax
from octjax.errors import InputError, OctjaxWarning
from octjax.reporting.segmentation_pages import write_measurements
from octjax.storage.migrations.store import with_whole_volumes
from octjax.storage.options import StoreOptions
from octjax.storage.store_record import StoreRecord
from octjax.storage.volumes import pattern_of
from octjax.targets.segmentation import Masks
from octjax.targets.segmentation.base import Scale, scales
from octjax.targets.segmentation.maps import SECTORS, Raster, sector_means

SLICES, HEIGHT, WIDTH = 13, 80, 25
SPACINGS = {"spacing_y_um": 5.0, "spacing_x_um": 250.0}


def phantom(folder, eye, date, extra=0):
    """It is 200 µm thick in the middle, and gains 20 µm a mm to the right and 10 µm a mm downwards."""
    rows = []
    for number in range(SLICES):
        thickness = 40 + extra + (np.arange(WIDTH) - 12) + (number - 6)
        depth = np.arange(HEIGHT)[:, None] - 5
        Image.fromarray((depth >= 0) & (depth < thickness)).convert("L").save(
            folder / f"{eye}{date}-{number}.png"
        )
        rows.append({"path": f"{eye}{date}-{number}.png", "eye": eye, "date": date, "slice": number})
    return pd.DataFrame(rows).assign(patient_id="007", protocol="Macular Cube", **SPACINGS)


MIDDLE = {"fovea_x_um": 0, "fovea_z_um": 0}  # That phantom has no pit.


def predict(target, table, folder, raster, **options):
    measure(target, table, folder / "out", raster, root=folder, **options)
    return {file.stem: pd.read_csv(file) for file in (folder / "out").glob("*.csv")}


def test_a_phantoms_thickness_sectors_and_course_are_those_worked_by_hand(tmp_path):
    visits = [("R", "2021-01-01", 0), ("R", "2021-03-02", 4), ("L", "2021-01-01", 0)]
    table = pd.concat([phantom(tmp_path, *visit) for visit in visits], ignore_index=True).assign(**MIDDLE)
    tables = predict(RETINA, table, tmp_path, Raster(500, "superior"), draw=write_measurements)
    assert "Maps of 3 of 3 volumes" in (tmp_path / "out/measurements.html").read_text("utf-8")
    assert list(tables["measurements"]["thickness_total_um"][:SLICES]) == list(range(170, 235, 5))

    # A quarter ring's centroid lies (4√2 / 3π) (R³ - r³) / (R² - r²) from the middle.
    wanted = [200.0]
    for inner, outer in (0.5, 1.5), (1.5, 3.0):
        mm = 4 * 2**0.5 / (3 * np.pi) * (outer**3 - inner**3) / (outer**2 - inner**2)
        wanted += [200 - 10 * mm, 200 + 20 * mm, 200 + 10 * mm, 200 - 20 * mm]
    right, later, left = tables["volumes"][[f"thickness_total_{x}_um" for x in SECTORS]].to_numpy()
    assert right == pytest.approx(wanted, abs=0.1) and later == pytest.approx(right + 20)
    assert left == pytest.approx(right[[0, 1, 4, 3, 2, 5, 8, 7, 6]])

    course = tables["visits"][["eye", "days_since_first", "thickness_total_central_um_change"]]
    assert course.to_numpy().tolist() == [["R", 0, 0], ["R", 60, pytest.approx(20)]]
    upwards = predict(RETINA, table[:SLICES], tmp_path, Raster(500, "inferior"))["volumes"]
    assert upwards["thickness_total_inner_superior_um"][0] == pytest.approx(wanted[3], abs=0.1)


def test_a_lesions_area_and_volume_are_those_worked_by_hand(tmp_path):
    table = phantom(tmp_path, "R", "2021-01-01").assign(spacing_z_um=500)
    tables = predict(
        Masks(("fluid",), (True,)), table, tmp_path, Raster(None, "superior"), draw=write_measurements
    )
    assert tables["measurements"]["area_fluid_mm2"][6] == pytest.approx(0.2 * 6.25)
    assert tables["volumes"]["volume_fluid_mm3"][0] == pytest.approx(0.2 * 6.25 * 6.5)


@pytest.mark.parametrize(
    ("change", "raster", "warning"),
    [
        (lambda x: x, Raster(), "distance between their B-scans is unknown"),
        (lambda x: x.drop(columns=list(SPACINGS)), Raster(500), "no one known size of pixel"),
        (lambda x: x.assign(protocol="radial"), Raster(500), "not a raster"),
        (lambda x: x.assign(protocol="Radial"), Raster(500, "superior", True), "not a raster"),
        (lambda x: x.drop(columns="protocol"), Raster(500, "superior"), "pass --macular-raster"),
        (lambda x: x.assign(spacing_z_um=0.5), Raster(), "is not in µm. Pass --slice-spacing-um"),
        (lambda x: x, Raster(3000), "would not fit in an eye"),
        (lambda x: x[:5], Raster(500), "only some of their volume's slices.* --volume-slices"),
        (lambda x: x[2:], Raster(500), "only some of their volume's slices"),
        (lambda x: x[::2], Raster(500), "only some of their volume's slices"),
        (lambda x: x[3:9], Raster(500, volume_slices=SLICES), "no clear places among 13"),
    ],
)
def test_nothing_is_mapped_on_a_guess(change, raster, warning, tmp_path):
    with pytest.warns(OctjaxWarning, match=warning):
        tables = predict(RETINA, change(phantom(tmp_path, "R", "2021-01-01")), tmp_path, raster)
    assert "volumes" not in tables


PROTOCOLS = {
    "macular raster": "Macular Cube 512x128; MacularCube; 3D, macula; Optical coherence tomography, macula; "
    "Makula Volumen; Posterior Pole; Macular volume, 49 lines; Macula (Stargardt), cross-sectional; "
    "Macular Cube v2; Raster centred on the fovea",
    "raster": "volume; 3D, centre; HD 5 Line Raster; Cube B-scan pattern",
    "other": "Radial; Macula Radial 6 lines; Star; MACULA_STAR; RNFL cube; Optic Disc Cube; ONHCube; "
    "3D vertical, macula; 3D Macula(V); cross, macula; line, macula; volume, optic nerve head; Papille; "
    "Anterior Segment Cube; Disc-macula centered; circle; 3D, wide",
    None: "OCT; Angio (6mmx6mm); Optical coherence tomography; extramacular",
}


@pytest.mark.parametrize("pattern", PROTOCOLS)
def test_a_protocols_words_give_its_pattern(pattern):
    names = PROTOCOLS[pattern].split("; ")
    assert {name: pattern_of(name) for name in names} == dict.fromkeys(names, pattern)


@pytest.mark.parametrize("first", [0, 1])
def test_a_store_that_kept_some_slices_is_mapped_at_their_true_places(first, tmp_path):
    """It keeps the traced slices and the central one. Their own middle is 190 µm thick."""
    table = phantom(tmp_path, "R", "2021-01-01").assign(slice=np.arange(SLICES) + first, spacing_z_um=500)
    np.save(tmp_path / "traced.npy", np.full((2, WIDTH), [[5.0], [45.0]]))
    table["layers_path"] = pd.Series("traced.npy", range(1, 8))
    store = octjax.prepare(table, tmp_path / "store", (HEIGHT, WIDTH), root=tmp_path)
    for source, out in (store, tmp_path / "one"), (tmp_path / "one/manifest.csv", tmp_path / "two"):
        with pytest.warns(OctjaxWarning, match="lack some slices"):
            measure(RETINA, source, out, Raster(None, "superior"))
        found = pd.read_csv(out / "volumes.csv").iloc[0]
        assert (found["slices"], found["thickness_total_central_um"]) == (7, pytest.approx(200))
        assert np.isnan(found["thickness_total_inner_inferior_um"])


@pytest.mark.parametrize(("slices", "counts"), [("all", {SLICES}), ("central", set())])
def test_an_earlier_store_has_whole_volumes_only_if_it_kept_all_slices(slices, counts, tmp_path):
    record = StoreRecord(options=StoreOptions(slices=slices))
    scans = with_whole_volumes(phantom(tmp_path, "R", "2021-01-01"), record)
    assert set(scans.get("volume_slices", ())) == counts


def test_flags_settle_the_pattern_and_the_number_of_slices(tmp_path):
    table = phantom(tmp_path, "R", "2021-01-01").drop(columns="protocol")[:8]
    with pytest.warns(OctjaxWarning, match="lack some slices"):
        tables = predict(RETINA, table, tmp_path, Raster(500, "superior", True, SLICES))
    assert tables["volumes"]["thickness_total_central_um"][0] == pytest.approx(200)


def test_a_spacing_in_mm_gives_the_right_thickness_or_a_stop(tmp_path):
    table = phantom(tmp_path, "R", "2021-01-01")[6:7].assign(spacing_y_um=0.005, spacing_x_um=0.25)
    with pytest.raises(InputError, match=r"'0.005' is not a pixel's size in µm.* --source-spacing-um"):
        predict(RETINA, table, tmp_path, Raster())
    with refused("bad-spacing", "--source-spacing-um"):
        predict(RETINA, table, tmp_path, Raster(), source_spacing_um=(0.005, 0.25))
    with pytest.raises(InputError, match="--slice-spacing-um takes 2 to 3,000 µm"):
        Raster(0.5)
    settled = predict(RETINA, table, tmp_path, Raster(), source_spacing_um=(5, 250))
    headers = {"spacing_y_um": "Axial (mm)", "spacing_x_um": "Lateral (mm)"}
    converted = predict(RETINA, table.rename(columns=headers), tmp_path, Raster(), columns=headers)
    assert [x["measurements"]["thickness_total_um"][0] for x in (settled, converted)] == [200, 200]
    assert scales(table) == [Scale(None, None)]  # as an earlier release stored it


def test_a_change_is_not_one_of_coverage(tmp_path):
    table = pd.concat([phantom(tmp_path, "R", "2021-01-01"), phantom(tmp_path, "R", "2021-03-02")[:8]])
    with pytest.warns(OctjaxWarning, match="those changes are blank"):
        later = predict(RETINA, table.assign(volume_slices=SLICES, **MIDDLE), tmp_path, Raster(500))[
            "visits"
        ].iloc[1]
    assert np.isnan(later["thickness_total_um_change"])
    assert later["thickness_total_central_um_change"] == pytest.approx(0)


def test_no_table_holds_a_formula_and_the_text_comes_back(tmp_path):
    texts = ["=cmd|' /C calc'!A0", "+", "-", "@x", "'quoted", "'=1", "\uff1d1", "plain"]
    ids = [f"-{number}a" for number in range(len(texts))]
    table = phantom(tmp_path, "R", "2021-01-01")[: len(texts)].drop(columns="slice")
    # A table's own apostrophe before a sign is a spreadsheet's mark of text, and is written twice to keep it.
    table = table.assign(patient_id=ids, note=[x.replace("'=", "''=") for x in texts])
    for written in predict(RETINA, table, tmp_path, Raster()).values():
        assert not written.select_dtypes("str").stack().str.match("[=+@\uff1d-]").any()
    labels = {"labels": tmp_path / "out/measurements.csv"}
    again = octjax.prepare(tmp_path / "out/manifest.csv", tmp_path / "store", (8, 8))
    joined = octjax.prepare(table, tmp_path / "joined", (8, 8), root=tmp_path, **labels)
    assert again.scans["note"].tolist() == texts and again.scans["patient_id"].equals(table["patient_id"])
    assert joined.scans["thickness_total_um"].tolist() == list(range(170, 210, 5))


def test_superior_is_never_guessed_and_a_blank_margin_is_not_measured(tmp_path):
    table = phantom(tmp_path, "R", "2021-01-01")
    for file in table["path"]:
        Image.open(tmp_path / file).crop((-5, 0, WIDTH + 5, HEIGHT)).save(tmp_path / file)
    with pytest.warns(OctjaxWarning, match="do not say where they start"):
        found = measure(RETINA, table, tmp_path / "out", Raster(500), (HEIGHT, WIDTH + 10), root=tmp_path)
    blank = pd.read_csv(tmp_path / "out" / "volumes.csv").filter(like="thickness").isna().iloc[0]
    assert found["thickness_total_um"][6] == 200 and list(blank) == [x.endswith("ior") for x in SECTORS]


def test_a_volume_files_tables_join_as_labels_and_its_manifest_keeps_its_raster(write_vol, tmp_path):
    tissue = np.arange(HEIGHT)[None, :, None] < 30 + np.arange(SLICES)[:, None, None] + np.zeros(WIDTH)
    write_vol(file := tmp_path / "a.vol", tissue, {})

    def sectors(source, out, macular=True):
        measure(RETINA, source, tmp_path / out, Raster(macular_raster=macular))
        return pd.read_csv(tmp_path / out / "volumes.csv").filter(like="thickness").to_numpy()[0]

    # Its header does not say whether it lies on the macula or on the disc.
    with pytest.warns(OctjaxWarning, match="no ETDRS sectors.* --macular-raster"):
        assert np.isnan(sectors(file, "unplaced", macular=False)).all()
    assert sectors(file, "one") == pytest.approx(sectors(tmp_path / "one", "two"), abs=1e-3)
    store = octjax.prepare(
        file, tmp_path / "s", (8, 8), slices="all", labels=tmp_path / "one/measurements.csv"
    )
    assert store.scans["thickness_total_um"].to_numpy() == pytest.approx(4 * (30 + np.arange(SLICES)))
    # The grid stays on the middle of the whole volume, though the table lists only part of it.
    listed = pd.DataFrame({"path": str(file), "slice": range(9), "protocol": "Macula"})
    kept = octjax.prepare(listed, tmp_path / "kept", (HEIGHT, WIDTH), slices="all")
    for part in sectors(listed, "part", macular=False), sectors(kept, "stored", macular=False):
        assert part[0] == pytest.approx(4 * 36) and np.isnan(part[SECTORS.index("outer_superior")])


def test_a_sector_that_was_not_scanned_or_has_no_side_is_blank():
    means = dict(zip(SECTORS, sector_means(np.full((1, 7, 61), 3.0), 500, 100, None)[0], strict=True))
    known = {"central": 3, "inner_superior": 3, "inner_inferior": 3}
    assert {name: x for name, x in means.items() if not np.isnan(x)} == pytest.approx(known)


@pytest.mark.parametrize("side", ["OD", "OS"])
def test_a_heidelberg_volumes_thickness_and_sectors_equal_eyepys(side, write_vol, tmp_path):
    down, right = np.meshgrid(np.linspace(3.1, -3.1, 83), np.linspace(-3.1, 3.1, 247), indexing="ij")
    rows = np.rint(45 + 4 * right + 3 * down - 15 * np.exp(-(right**2 + down**2)) + np.sin(2 * right * down))
    depth = np.arange(HEIGHT)[None, :, None] - 5
    tissue = (depth >= 0) & (depth < rows[:, None])
    volume = write_vol(tmp_path / "a.vol", tissue, {"ILM": 0 * rows + 4.5, "BM": rows + 4.5}, side)

    measure(RETINA, tmp_path / "a.vol", tmp_path / "out", Raster(macular_raster=True), tissue.shape[1:])
    ours, row_um = pd.read_csv(tmp_path / "out" / "volumes.csv").iloc[0], 1000 * volume.scale_y
    thickness = (volume.layers["BM"].data - volume.layers["ILM"].data) * row_um
    assert np.load(tmp_path / "out" / ours["map"])[0] == pytest.approx(thickness[::-1])

    grid = {"radii": (0.5, 1.5, 3), "n_sectors": (1, 4, 4), "rotation": (0, 45, 45)}
    retina = volume.add_pixel_annotation(tissue, name="retina", **grid)
    theirs = [row_um * np.average(retina.enface[x > 0], weights=x[x > 0]) for x in retina.masks.values()]
    # It counts sectors from the nasal side, over the top, and takes the nearest B-scan, with no tie.
    sides = "superior", "temporal", "inferior", "nasal"
    names = ["central", *(f"{ring}_{side}" for ring in ("inner", "outer") for side in sides)]
    assert [ours[f"thickness_total_{name}_um"] for name in names] == pytest.approx(theirs, abs=0.5)
