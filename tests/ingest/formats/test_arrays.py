"""Volumes as NIfTI, NumPy and MATLAB files, with their stacks of masks and surfaces."""

import ast
import gzip
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import tifffile
from causes import warned
from PIL import Image
from scipy.io import savemat

import octjax
from octjax.errors import InputError
from octjax.ingest.formats.array_files import open_arrays

SIZE = (32, 48)
VOLUME = np.random.default_rng(0).integers(10, 50, (5, *SIZE), np.uint8)
VOLUME[:, 10:23] += 140
MASKS = np.zeros_like(VOLUME)
for page in range(5):
    MASKS[page, 4 + page : 9 + page, 8 : 10 + 4 * page], MASKS[page, 20:24, 30:33] = 1, 2
SURFACES = np.array([9.0, 15, 22])[:, None] + np.arange(5)[:, None, None] + np.linspace(0, 2, 48)
ITK = np.diag([-0.0114, -0.0039, 0.12, 1]) + np.outer([3, 2, 1, 0], [0, 0, 0, 1])


def nifti(name, array, affine=ITK):
    nibabel.save(nibabel.Nifti1Image(array, affine), name)
    return name


def npy(name, array):
    np.save(name, array)
    return name


def mat(name, **arrays):
    savemat(name, arrays, do_compression=True)
    return name


def tiff(name, array, **how):
    tifffile.imwrite(name, array, **{"photometric": "minisblack", **how})
    return name


def as_matlab(stack):
    return np.moveaxis(stack, 0, -1)


@pytest.fixture
def stored(prepare):
    def read(path, mask_path=None, layers_path=None, **options):
        table = pd.DataFrame([{"path": path, "mask_path": mask_path, "layers_path": layers_path}])
        return prepare(table.assign(patient_id="a"), **{"size": SIZE, "slices": "all", **options})

    return read


def test_a_volume_is_the_same_however_it_was_saved(stored):
    np.savez("a.npz", volume=VOLUME, mask=MASKS, age=70)
    files = [
        "a.npz",
        npy("a.npy", VOLUME),
        npy("last.npy", as_matlab(VOLUME)),
        npy("fractions.npy", VOLUME / 255),
        npy("deep.npy", (VOLUME.astype(np.uint16) * 257).astype(">u2")),
        npy("rgb.npy", VOLUME[..., None].repeat(3, axis=-1)),
        mat("a.mat", images=as_matlab(VOLUME).astype(float), Age=70, layerMaps=SURFACES),
        mat("struct.mat", study={"bscans": as_matlab(VOLUME), "eye": "OD"}),
        nifti("itk.nii.gz", VOLUME.T),
        nifti("rows_first.nii", as_matlab(VOLUME).astype(np.int16), np.diag([0.0039, 0.0114, 0.12, 1])),
        nifti("slices_first.nii", VOLUME, np.diag([0.12, 0.0039, 0.0114, 1])),
    ]
    for file in files:
        store = stored(file)
        np.testing.assert_array_equal(store.images[..., 0], VOLUME, file)
        assert store.record["spacing_um"] == (pytest.approx([3.9, 11.4]) if ".nii" in file else None)
    assert len(stored(nifti("no_step.nii", VOLUME.T, np.diag([11.4, 3.9, 1, 1])))) == len(VOLUME)
    np.testing.assert_array_equal(stored(nifti("from_numpy.nii", VOLUME, np.eye(4))).images[..., 0], VOLUME)
    assert stored(nifti("unit.nii", VOLUME.T, np.eye(4))).record["spacing_um"] is None


def test_what_a_file_leaves_in_doubt_takes_a_flag(stored):
    doubts = {
        nifti("side.nii", as_matlab(VOLUME), np.eye(4)): ("side", {"volume_axes": "rows,columns,slices"}),
        npy("middle.npy", VOLUME.swapaxes(0, 1)): ("doubt", {"volume_axes": "rows,slices,columns"}),
        mat("two.mat", raw=0 * as_matlab(VOLUME), clean=as_matlab(VOLUME)): (
            "raw",
            {"variables": "scan=clean"},
        ),
        tiff("double.tif", VOLUME / 255): ("float64", {"pixel_range": (0, 1)}),
        npy("twelve.npy", VOLUME.astype(np.int16) * 16): ("int16", {"pixel_range": (0, 4080)}),
    }
    for file, (cause, option) in doubts.items():
        with pytest.raises(InputError, match=f"{cause}.*--{next(iter(option)).replace('_', '-')}"):
            stored(file)
        np.testing.assert_array_equal(stored(file, **option).images[..., 0], VOLUME, file)


def test_version_7_3_has_its_axes_reversed(stored):
    h5py = pytest.importorskip("h5py", reason="needs the matlab extra")
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["images"], file["layers"] = as_matlab(VOLUME).T, as_matlab(SURFACES + 1).T
    with Path("a.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    store = stored("a.mat", layers_path="a.mat")
    np.testing.assert_array_equal(store.images[..., 0], VOLUME)
    np.testing.assert_allclose(store.layers, SURFACES, rtol=1e-6)


def test_a_header_that_claims_too_much_is_refused_unread(stored):
    header = nibabel.Nifti1Image(VOLUME.T, ITK).header
    header.set_data_shape((2000, 2000, 500))
    Path("a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    with Path("a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (10**6,) * 3}
        )
    for name, message in {"a.nii.gz": "cut short", "a.npy": "the limit is"}.items():
        for roles in ({"path": name}, {"path": npy("b.npy", VOLUME), "mask_path": name}):
            with pytest.raises(InputError, match=message):
                stored(**roles)


def test_arrays_beside_a_folders_pictures_are_not_scans(picture, prepare):
    picture("mixed/a.png")
    Path("arrays").mkdir()
    npy("mixed/a.npy", SURFACES[0]), nifti("arrays/a.nii.gz", VOLUME.T)
    assert prepare("mixed", patient_per_image=True).scans["path"].tolist() == ["a.png"]
    with pytest.raises(InputError, match="no value above 2, as a mask has"):
        prepare(nifti("labels.nii", MASKS.T), patient_per_image=True)
    assert prepare("arrays", patient_per_image=True).scans["path"].tolist() == ["a.nii.gz"]


def test_each_slice_gets_its_own_page(stored):
    for page in MASKS:
        tifffile.imwrite("appended.tif", page, append=True)
    first, *others = map(Image.fromarray, MASKS)
    first.save("lzw.tif", save_all=True, append_images=others, compression="tiff_lzw")
    files = [
        "lzw.tif",
        "appended.tif",
        tiff("a.tif", MASKS.astype(np.int64), compression="zlib"),
        tiff("fiji.tif", MASKS.astype(np.float32), imagej=True, truncate=True),
        npy("a.npy", MASKS),
        npy("one_hot.npy", np.eye(3, dtype=bool)[MASKS].transpose(0, 3, 1, 2)),
        mat("a.mat", labels=as_matlab(MASKS)),
        nifti("itk.nii.gz", MASKS.T.astype(np.uint16)),
        nifti("rows_first.nii", as_matlab(MASKS), np.eye(4)),
    ]
    for file in files:
        np.testing.assert_array_equal(stored(tiff("scan.tif", VOLUME), file).masks, MASKS, file)
    np.testing.assert_array_equal(stored("scan.tif", "a.tif", slices="central").masks, MASKS[2:3])
    for stack, message in ((MASKS[:4], "a page for each slice"), (MASKS[2], "Say which, as `slice`")):
        with pytest.raises(InputError, match=message):
            stored("scan.tif", tiff("few.tif", stack), slices="central")


def test_a_stack_beside_one_bscan_is_not_taken_for_channels(stored):
    sparse = MASKS[:3] * (np.arange(3) == 1)[:, None, None]
    for stack in (sparse, np.uint8(sparse == 1)):
        for file in (nifti("a.nii", stack.T), mat("a.mat", mask=as_matlab(stack)), npy("a.npy", stack)):
            with pytest.raises(InputError, match="a page for each slice"):
                stored(npy("scan.npy", VOLUME[0]), file)


def test_listed_slices_get_their_pages_in_any_order(picture, prepare):
    order = [3, 0, 4, 1, 2]
    drawn = {"patient_id": "a", "mask_path": tiff("m.tif", MASKS), "layers_path": npy("s.npy", SURFACES)}
    for number in order:
        picture(f"{number}.png", VOLUME[number])
    pictures = pd.DataFrame({"path": [f"{n}.png" for n in order], "slice": np.add(order, 1), **drawn})
    for table in (pictures, pd.DataFrame({"path": tiff("v.tif", VOLUME), "slice": order, **drawn})):
        store = prepare(table, size=SIZE)
        np.testing.assert_array_equal(store.masks, MASKS[order])
        np.testing.assert_allclose(store.layers, SURFACES[order], rtol=1e-6)
    for part in (pictures[:4], pictures[:1]):
        with pytest.raises(InputError, match="list them all, each with its `slice`"):
            prepare(part, size=SIZE)


def test_a_nifti_mask_follows_its_scan_through_the_world(stored):
    scan, image = nifti("scan.nii.gz", VOLUME.T), nibabel.Nifti1Image(MASKS.T, ITK)
    turned = image.as_reoriented([[2, -1], [0, 1], [1, -1]])
    for mask in (nibabel.as_closest_canonical(image), turned, image.slicer[8:33, 4:24]):
        nibabel.save(mask, "mask.nii")
        np.testing.assert_array_equal(stored(scan, "mask.nii").masks, MASKS)
    with pytest.raises(InputError, match="does not lie on its scan's voxels"):
        stored(scan, nifti("mask.nii", MASKS.T, ITK + np.outer([0, 0, 0.24, 0], [0, 0, 0, 1])))


def test_a_square_mask_is_turned_as_its_scan_is(stored):
    scan, mask = (as_matlab(stack[..., :32]) for stack in (VOLUME, MASKS))
    files = nifti("a.nii", scan, np.eye(4)), nifti("b.nii", mask, np.eye(4))
    store = stored(*files, size=(32, 32), volume_axes="rows,columns,slices")
    np.testing.assert_array_equal(store.masks, MASKS[..., :32])


def test_dukes_files_hold_the_scan_and_its_tracings(stored):
    images = as_matlab(VOLUME)
    mat("amd.mat", images=images, layerMaps=SURFACES.transpose(0, 2, 1) + 1, Age=70)
    np.testing.assert_allclose(stored("amd.mat", layers_path="amd.mat").layers, SURFACES, rtol=1e-6)

    layers, fluid = as_matlab(SURFACES + 1), as_matlab(MASKS).astype(float)
    layers[..., 0] = fluid[..., 0] = np.nan
    mat("dme.mat", images=images, manualLayers1=layers, manualLayers2=layers + 1, manualFluid1=fluid)
    with pytest.raises(InputError, match="--variables layers=manualLayers1"):
        stored("dme.mat", "dme.mat", "dme.mat")
    store = stored("dme.mat", "dme.mat", "dme.mat", variables="layers=manualLayers2")
    np.testing.assert_allclose(store.layers[1:], SURFACES[1:] + 1, rtol=1e-6)
    np.testing.assert_array_equal(store.masks[1:], MASKS[1:] > 0)
    assert np.isnan(store.layers[0]).all() and (store.masks[0] == 255).all()


def test_surfaces_may_each_be_an_array_of_their_own(stored):
    scan, file = npy("a.npy", VOLUME), mat("a.mat", BM=SURFACES[:, 2] + 1, ILM=SURFACES[:, 0] + 1)
    with pytest.raises(InputError, match=r"layers=ILM\+RPE"):
        stored(scan, None, file)
    np.testing.assert_allclose(
        stored(scan, None, file, variables="layers=ILM+BM").layers, SURFACES[:, ::2], 1e-6
    )


def test_pandas_counts_are_not_taken_for_two_surfaces_points(stored):
    pd.DataFrame(SURFACES[0, :2]).to_csv("rows.csv")
    pd.DataFrame(SURFACES[0, :2].T).to_csv("columns.csv", index=False)
    for file in ("rows.csv", "columns.csv"):
        np.testing.assert_allclose(
            stored(npy("a.npy", VOLUME[0]), None, file).layers[0], SURFACES[0, :2], 1e-6
        )


def test_dim_integers_and_pages_written_one_by_one_are_read(stored):
    for page in MASKS:
        tiff("masks.tif", page.astype(np.int64), append=True)
    store = stored(npy("a.npy", VOLUME.astype(np.int64) // 2), "masks.tif")
    np.testing.assert_array_equal(store.images[..., 0], VOLUME // 2)
    np.testing.assert_array_equal(store.masks, MASKS)


def test_as_many_surfaces_as_slices_are_told_apart(stored):
    scan = npy("scan.npy", VOLUME[:3])
    for file in (npy("a.npy", SURFACES[:3]), mat("a.mat", layers=as_matlab(SURFACES[:3] + 1))):
        np.testing.assert_allclose(stored(scan, layers_path=file).layers, SURFACES[:3], rtol=1e-6)


def test_a_table_of_surfaces_is_read_however_it_was_saved(stored):
    rows, scan = SURFACES[0].round(2), npy("scan.npy", VOLUME[0])
    rows[:, :2] = rows[:, -3:] = rows[1] = np.nan
    table = pd.DataFrame(rows, ["ILM", "ELM", "BM"])
    np.savetxt("spaces.txt", rows, header="rows of the scan")
    table.to_csv("named.csv")
    table.to_csv("bare.csv", header=False, index=False)
    table.reset_index(drop=True).to_csv("counted.csv")
    table.T.to_csv("down.csv", index_label="x", encoding="utf-16", sep="\t")
    table.T.to_csv("excel.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig")
    table.T.to_excel("book.xlsx")
    for file in ("spaces.txt", "named.csv", "bare.csv", "counted.csv", "down.csv", "excel.csv", "book.xlsx"):
        np.testing.assert_allclose(stored(scan, layers_path=file).layers[0], rows, rtol=1e-6, err_msg=file)
    Path("bad.csv").write_text(Path("bare.csv").read_text().replace("9.09", "9.o9"))
    with pytest.raises(InputError, match=r"'9\.o9' in column 3"):
        stored(scan, layers_path="bad.csv")
    for wrong_unit in (rows * 3.9, rows / 32):
        with pytest.raises(InputError, match="in pixels from the top"):
            stored(scan, layers_path=npy("unit.npy", wrong_unit))


@pytest.mark.parametrize("code", [0, -1, 65535])
def test_a_code_for_untraced_is_not_a_row(code, stored):
    rows = SURFACES[0].round()
    rows[:, :10] = rows[2, 30:] = np.nan
    rows[0, 20:27] = 6, 3, 1, 0, 0, 1, 4  # It really touches the top.
    with warned("ungraded", "48 points"):
        store = stored(npy("a.npy", VOLUME[0]), layers_path=npy("b.npy", np.nan_to_num(rows, nan=code)))
    np.testing.assert_array_equal(store.layers[0], rows)


def test_added_volumes_are_read_as_the_stores_were(stored):
    first, second = (mat(f"{n}.mat", a=as_matlab(VOLUME + n), b=as_matlab(VOLUME)) for n in (0, 1))
    store = stored(first, npy("m.npy", MASKS), variables="scan=a")
    more = pd.DataFrame({"path": [second], "mask_path": npy("n.npy", MASKS[::-1]), "patient_id": "b"})
    store = octjax.prepare(store, add=more)
    np.testing.assert_array_equal(store.images[5:, ..., 0], VOLUME + 1)
    np.testing.assert_array_equal(store.masks, [*MASKS, *MASKS[::-1]])


def test_no_two_threads_parse_a_numpy_header_at_once(monkeypatch):
    """Python's parser fails then, before 3.11.8."""
    np.save("a.npy", np.ones((2, 8)))
    inside, seen, parse = [], [], ast.literal_eval

    def slowly(text):
        inside.append(text)
        time.sleep(0.002)
        seen.append(len(inside))
        return parse(inside.pop())

    monkeypatch.setattr(ast, "literal_eval", slowly)
    with ThreadPoolExecutor(4) as pool:
        sums = list(
            pool.map(lambda path: open_arrays(path, "layers", ())[0].load().sum(), [Path("a.npy")] * 8)
        )
    assert sums == [16] * 8 and set(seen) == {1}
