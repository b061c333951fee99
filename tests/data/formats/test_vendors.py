"""Heidelberg, Topcon and Zeiss files: eyepy's sample exports, and files laid out here byte by byte."""

import datetime
import io
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from octjax import InputError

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


def e2e(volumes):
    """Volumes of (patient, eye, date), whose B-scan number n holds 2^-(2n+2) everywhere."""
    records = []
    for series, (patient, eye, date) in enumerate(volumes):
        person = int(patient)
        ticks = (date - datetime.date(1601, 1, 1)).days * 864 * 10**9 + 10**11
        records.append(((person, -1, -1, -1), 9, struct.pack("<101xc25s", b"F", patient.encode())))
        records.append(((person, series, series, -1), 11, struct.pack("<14xc", eye.encode())))
        for number in range(3):
            place = (person, series, series, 2 * number)
            records.append((place, 10004, struct.pack("<4x2I52x2I16xQ100x", 8, 6, 3, number, ticks)))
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


def topcon(kind, bscans):
    chunks = {
        b"@PATIENT_INFO_02": struct.pack("<32s583x", b"007"),
        b"@CAPTURE_INFO_02": struct.pack("<B105x6H", 1, 2021, 4, 3, 10, 15, 0),
        b"@PARAM_SCAN_04": struct.pack("<12x3d18x", 6.0, 4.5, 2.6),
        **bscans,
    }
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
