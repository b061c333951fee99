"""Heidelberg, Topcon and Zeiss files: eyepy's sample exports, and files laid out here byte by byte."""

import datetime
import io
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import octjax
from octjax import InputError
from octjax.errors import OctjaxWarning
from octjax.ingest import formats
from octjax.ingest.options import Options

VOLUME = np.random.default_rng(0).integers(256, size=(3, 8, 6), dtype=np.uint8)


@pytest.fixture
def eyepy():
    return pytest.importorskip("eyepy", reason="needs the heidelberg extra")


def facts(store):
    return store.scans[["patient_id", "eye", "day", "frame"]].to_numpy().tolist()


def test_heyex_exports_give_the_central_bscan_that_eyepy_shows(eyepy, real_data, prepare):
    samples = real_data / "heyex_samples"
    volumes = {
        "heyex_vol": eyepy.import_heyex_vol(samples / "heyex_vol/test_volume.vol"),
        "heyex_xml": eyepy.import_heyex_xml(samples / "heyex_xml/test_volume"),
    }
    for folder, volume in volumes.items():
        store = prepare(samples / folder, size=volume.shape[1:])
        assert facts(store) == [["Study-01", "R", 10957, len(volume) // 2]]  # 1 January 2000.
        np.testing.assert_array_equal(store.images[0, ..., 0], volume.data[len(volume) // 2])
        assert store.spacing_um == pytest.approx((1000 * volume.scale_y, 1000 * volume.scale_x))


def test_a_vol_header_beyond_the_limits_is_refused(eyepy, prepare):
    Path("a.vol").write_bytes(struct.pack("<12s3I", b"HSF-OCT-103", 512, 2**31, 496))
    with pytest.raises(InputError, match="limit of 10,000 frames"):
        prepare("a.vol")


def e2e(volumes, pattern=3):
    """Volumes of (patient, eye, date), whose B-scan number n holds 2^-(2n+2) everywhere."""
    records = []
    for series, (patient, eye, date) in enumerate(volumes):
        person = int(patient)
        ticks = (date - datetime.date(1601, 1, 1)).days * 864 * 10**9 + 10**11
        records.append(((person, -1, -1, -1), 9, struct.pack("<101xc25s", b"F", patient.encode())))
        records.append(((person, series, series, -1), 11, struct.pack("<14xc", eye.encode())))
        for number in range(3):
            place = (person, series, series, 2 * number)
            records.append((place, 10004, struct.pack("<4x2I52x3I12xQ100x", 8, 6, 3, number, pattern, ticks)))
            pixels = np.full(48, (63 - 2 * number - 2) << 10, "<u2").tobytes()
            records.append((place, 1 << 30, struct.pack("<5I", 96, 35652097, 48, 8, 6) + pixels))
    start = 36 + 52 + 52 + 44 * len(records)
    index, data = b"", b""
    for place, kind, body in records:
        index += struct.pack("<4I4i2H2I", 0, start + len(data), len(body), 0, *place, 1, 0, kind, 0)
        data += struct.pack("<12s5I4i2H2I", b"MDbData", 0, 0, 0, len(body), 0, *place, 1, 0, kind, 0) + body
    directory = struct.pack("<12s24xI12x", b"MDbDir", len(records))
    return struct.pack("<12s24x", b"CMDb") + directory + directory + index + data


def test_each_volume_of_an_e2e_keeps_its_own_patient_eye_and_date(eyepy, prepare):
    april, may = datetime.date(2021, 4, 3), datetime.date(2021, 5, 3)
    whole = e2e([("11", "L", april), ("11", "R", may), ("12", "L", may)])
    Path("a.E2E").write_bytes(whole)
    store = prepare("a.E2E", size=(8, 6))
    assert facts(store) == [["11", "L", 18720, 1], ["11", "R", 18750, 4], ["12", "L", 18750, 7]]
    assert (store.images == round(255 * (np.log(2**-4 + 2.44e-4) + 8.3) / 8.285)).all()
    assert store.spacing_um is None

    Path("a.E2E").write_bytes(whole[:-600])
    with pytest.raises(InputError, match=r"a.E2E' cannot be read"):
        prepare("a.E2E")


def topcon(kind, others):
    chunks = {
        b"@PATIENT_INFO_02": struct.pack("<32s583x", b"007"),
        b"@CAPTURE_INFO_02": struct.pack("<B105x6H", 1, 2021, 4, 3, 10, 15, 0),
        b"@PARAM_SCAN_04": struct.pack("<12x3d18x", 6.0, 4.5, 2.6),
        **others,
    }
    chunks = {name: data for name, data in chunks.items() if data}
    body = b"".join(
        bytes([len(name)]) + name + struct.pack("<I", len(data)) + data for name, data in chunks.items()
    )
    return b"FOCT" + kind + struct.pack("<2I", 2, 1000) + body + b"\0"


def test_topcon_files_give_their_header_and_central_bscan(prepare):
    pytest.importorskip("oct_converter", reason="needs the topcon extra")
    wavelets = struct.pack("<9x3I4x", 6, 8, 3)
    for bscan in VOLUME:
        Image.fromarray(bscan).save(file := io.BytesIO(), "JPEG2000")
        wavelets += struct.pack("<i", file.tell()) + file.getvalue()
    raw = struct.pack("<x4I5x", 6, 8, 16, 3) + (VOLUME.astype("<u2") * 257).tobytes()
    Path("a.fda").write_bytes(topcon(b"FDA", {b"@IMG_JPEG": wavelets}))
    Path("a.fds").write_bytes(topcon(b"FDS", {b"@IMG_SCAN_03": raw}))
    for name in ("a.fda", "a.fds"):
        store = prepare(name, size=(8, 6))
        assert facts(store) == [["007", "L", 18720, 1]]
        assert store.spacing_um == pytest.approx((2.6, 1000))
        np.testing.assert_array_equal(store.images[0, ..., 0], VOLUME[1])


def test_a_cirrus_export_gives_one_upright_cube(prepare):
    cube = np.random.default_rng(0).integers(256, size=(3, 1024, 4), dtype=np.uint8)
    Path("export").mkdir()
    stem = "export/P007_Macular Cube 4x3_4-3-2021_10-15-0_OS_sn1234"
    for ending in ("cube_z", "cube_raw", "lslo"):
        Path(f"{stem}_{ending}.img").write_bytes(cube.tobytes()[::-1])
    store = prepare("export", size=(1024, 4))
    assert facts(store) == [["P007", "L", 18720, 1]]
    np.testing.assert_array_equal(store.images[0, ..., 0], cube[1])

    Path(f"{stem}_cube_z.img").write_bytes(b"cut")
    with pytest.raises(InputError, match="has 3 bytes, not the 12,288 of its cube"):
        prepare("export")


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.vol", "eyepy.io.he", "heidelberg"), ("a.fda", "oct_converter.readers.fda", "topcon")],
)
def test_a_missing_extra_names_its_install_command(name, module, extra, monkeypatch, prepare):
    Path(name).write_bytes(b"scan")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install '\.\[{extra}\]'"):
        prepare(name, skip_bad=True)


def raw_chunk(volume, pattern=2):
    return struct.pack("<B4I5x", pattern, 6, 8, 16, 3) + (volume.astype("<u2") * 257).tobytes()


@pytest.fixture
def converter():
    return pytest.importorskip("oct_converter", reason="needs the topcon extra")


@pytest.mark.parametrize(
    ("name", "chunks"),
    [
        ("a.fds", {b"@IMG_MOT_COMP_03": raw_chunk(~VOLUME), b"@IMG_SCAN_03": raw_chunk(VOLUME)}),
        ("a.fds", {b"@IMG_MOT_COMP_03": raw_chunk(VOLUME)}),
        ("a.fda", {b"@IMG_MOT_COMP_03": raw_chunk(VOLUME)}),
    ],
)
def test_topcon_bscans_come_from_the_chunk_that_oct_converter_takes(name, chunks, converter, prepare):
    Path(name).write_bytes(topcon(name[-3:].upper().encode(), chunks))
    np.testing.assert_array_equal(prepare(name, size=(8, 6), slices="all").images[..., 0], VOLUME)


def test_a_topcon_name_is_never_decoded_and_an_unreadable_id_is_said_to_be_so(converter, prepare):
    def write(**chunks):
        others = {f"@{name}".encode(): data for name, data in chunks.items()}
        Path("p1.fds").write_bytes(topcon(b"FDS", {b"@IMG_SCAN_03": raw_chunk(VOLUME), **others}))
        return "p1.fds"

    latin = struct.pack("<32s32s32s519x", b"007", b"J\xf6rg", b"M\xfcller")
    labelled = struct.pack("<B5x100s6H", 1, b"Kontrolle f\xfcr", 2021, 4, 3, 10, 15, 0)
    assert facts(prepare(write(PATIENT_INFO_02=latin, CAPTURE_INFO_02=labelled))) == [["007", "L", 18720, 1]]
    with pytest.raises(InputError, match="patient id that cannot be read, as it is not text"):
        prepare(write(PATIENT_INFO_02=b"\x01\x92" * 308))
    with pytest.raises(InputError, match=r"id that cannot be read, as @PATIENT_INFO_03 .* --pattern"):
        prepare(write(PATIENT_INFO_02=None, PATIENT_INFO_03=b"\x9f" * 615))
    assert facts(prepare("p1.fds", pattern="{patient_id}.fds")) == [["p1", "L", 18720, 1]]
    with pytest.warns(OctjaxWarning, match="date is a placeholder"):
        store = prepare(write(CAPTURE_INFO_02=struct.pack("<B105x6H", 1, 1900, 1, 1, 0, 0, 0)))
    assert store.scans["day"].isna().all()


def test_topcon_protocols_are_the_pattern_and_the_fixation(converter, prepare):
    Path("export").mkdir()
    for number, (pattern, fixation) in enumerate([(2, 2), (2, 1), (1, 1)]):
        scan = struct.pack("<3xB8x3d18x", fixation, 6.0, 4.5, 2.6)
        chunks = {b"@IMG_SCAN_03": raw_chunk(VOLUME + number, pattern), b"@PARAM_SCAN_04": scan}
        Path(f"export/{number}.fds").write_bytes(topcon(b"FDS", chunks))
    assert prepare("export").scans["protocol"].tolist() == ["3D, macula", "3D, disc", "circle, disc"]


def test_a_heidelberg_circle_never_pairs_with_a_volume(eyepy, prepare):
    Path("export").mkdir()
    Path("export/a.e2e").write_bytes(e2e([("11", "L", datetime.date(2021, 4, 3))], pattern=3))
    Path("export/b.e2e").write_bytes(e2e([("11", "L", datetime.date(2021, 7, 3))], pattern=2))
    Path("export/c.e2e").write_bytes(e2e([("11", "L", datetime.date(1970, 1, 1))], pattern=4))
    store = prepare("export")
    assert store.scans["protocol"].tolist() == ["volume", "circle", "volume"]
    assert store.scans["day"].isna().tolist() == [False, False, True]
    assert octjax.inspect(store)["pairs"]["inf"] == 0


CUBE = np.random.default_rng(0).integers(256, size=(3, 1024, 4), dtype=np.uint8)


def cirrus(name, date="4-3-2021"):
    Path("export").mkdir(exist_ok=True)
    path = Path(f"export/P_1_{name}_{date}_10-15-0_OD_sn1_cube_z.img")
    path.write_bytes(CUBE.tobytes()[::-1])
    return path


@pytest.mark.parametrize("name", ["MacularCube4x3", "Macular_Cube_4x3", "Macular Cube 4 x 3"])
def test_a_cirrus_name_is_read_in_any_spelling(name, prepare):
    store = prepare(cirrus(name), size=(1024, 4), cube_shape=(3, 4))  # The name outranks the flag.
    assert facts(store) == [["P_1", "R", 18720, 1]] and store.scans["protocol"][0] == "Macular Cube"
    np.testing.assert_array_equal(store.images[0, ..., 0], CUBE[1])


def test_a_cirrus_name_with_the_day_first_puts_the_others_in_doubt(prepare):
    for date in ("25-4-2021", "3-4-2021"):
        cirrus("MacularCube4x3", date)
    with pytest.raises(InputError, match="--swapped-dates mend"):
        prepare("export")
    assert sorted(prepare("export", swapped_dates="mend").scans["day"]) == [18720, 18742]


def test_underscores_in_a_cirrus_name_do_not_lengthen_the_patient_id(prepare):
    scans = prepare(cirrus("ONH_Angiography_4.5x4.5_mm"), cube_shape=(4, 3)).scans
    assert scans.loc[0, ["patient_id", "protocol"]].tolist() == ["P_1", "ONH Angiography 4.5x4.5 mm"]


def test_a_cirrus_name_without_a_shape_needs_the_flag(prepare, cli):
    cirrus("Angio (6mmx6mm)")
    with pytest.raises(InputError, match=r"its 12,288 bytes.* --cube-shape"):
        prepare("export")
    with pytest.raises(InputError, match="12,288 bytes, not the 20,480"):
        prepare("export", cube_shape=(4, 5))
    assert cli("prepare export --out store --size 1024x4 --cube-shape 4x3").code == 0
    store = octjax.open_store("store")
    assert facts(store) == [["P_1", "R", 18720, 1]] and store.scans["protocol"][0] == "Angio (6mmx6mm)"
    np.testing.assert_array_equal(store.images[0, ..., 0], CUBE[1])


def test_cirrus_angiography_cubes_are_known_by_their_size():
    with cirrus("Angiography 3x3 mm").open("r+b") as file:
        file.truncate(245 * 245 * 1024)
    assert octjax.inspect("export", images=False, slices="all")["scans"] == 245


def test_cubes_of_the_macula_and_the_disc_never_pair():
    for date in ("4-3-2021", "7-3-2021"):
        cirrus("Macular Cube 4x3", date)
        cirrus("Optic Disc Cube 4x3", date)
    summary = octjax.inspect("export")
    assert (list(summary["by_protocol"]), summary["pairs"]["inf"]) == (["Macular Cube", "Optic Disc Cube"], 2)


@pytest.mark.parametrize(
    ("pattern", "fixation", "expected"),
    [(2, 2, "macular raster"), (2, 0, "raster"), (2, 1, "other"), (2, 3, "other")]
    + [(pattern, 2, "other") for pattern in (0, 1, 3, 4, 5, 6)],
)
def test_only_a_horizontal_topcon_cube_of_the_macula_is_a_macular_raster(
    pattern, fixation, expected, converter
):
    scan = struct.pack("<3xB8x3d18x", fixation, 6.0, 4.5, 2.6)
    chunks = {b"@IMG_SCAN_03": raw_chunk(VOLUME, pattern), b"@PARAM_SCAN_04": scan}
    Path("a.fds").write_bytes(topcon(b"FDS", chunks))
    [series] = formats.describe(Path("a.fds"), Options())
    assert (series.pattern, series.slice_step_um) == (expected, 1500 if pattern == 2 else None)
