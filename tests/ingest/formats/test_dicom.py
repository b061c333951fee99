"""Files written here from the standard: PS3.3 A.52 (ophthalmic tomography) and A.41 (photography)."""

import io
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from causes import refused, warned
from PIL import Image
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.encaps import encapsulate
from pydicom.tag import Tag

import octjax
from octjax import InputError
from octjax.errors import OctjaxWarning
from octjax.ingest import formats
from octjax.ingest.options import Options

VOLUME = np.random.default_rng(0).integers(256, size=(5, 8, 8), dtype=np.uint8)


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def scan(pixels=VOLUME, photometric="MONOCHROME2", bits=8, **tags):
    measures = item(PixelSpacing=[0.0039, 0.0117], SliceThickness=0.12)
    dataset = item(
        SOPClassUID=uid.OphthalmicTomographyImageStorage,
        Modality="OPT",
        PatientID="007",
        StudyDate="20210401",
        AcquisitionDateTime="20210403101500.25",
        ImageLaterality="R",
        SeriesInstanceUID=uid.generate_uid(),
        SharedFunctionalGroupsSequence=[item(PixelMeasuresSequence=[measures])],
    )
    dataset.set_pixel_data(pixels, photometric, bits)
    dataset.update(tags)
    return dataset


def photograph(pixels, photometric="RGB"):
    kind = uid.OphthalmicPhotography8BitImageStorage
    return scan(pixels, photometric, SOPClassUID=kind, Modality="OP", SharedFunctionalGroupsSequence=[])


def save(dataset, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def compressed(dataset, frames, syntax, **saving):
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, **saving)
    dataset.PixelData = encapsulate([file.getvalue() for file in files])
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def test_a_folder_needs_no_manifest(prepare):
    save(scan(), "export/a.dcm")
    later = scan(VOLUME[::-1][:3].copy(), AcquisitionDateTime="", StudyDate="20210503")
    save(later, "export/DATA/1.2.840.7")
    report = item(SOPClassUID=uid.EncapsulatedPDFStorage, SOPInstanceUID=uid.generate_uid(), Modality="DOC")
    report.save_as("export/report.dcm", enforce_file_format=True, implicit_vr=True)

    store = prepare("export")
    scans = store.scans[["path", "patient_id", "eye", "day", "frame"]]
    assert scans.to_numpy().tolist() == [
        ["DATA/1.2.840.7", "007", "R", 18750, 1],
        ["a.dcm", "007", "R", 18720, 2],
    ]
    np.testing.assert_array_equal(store.images[..., 0], VOLUME[[3, 2]])
    assert store.spacing_um == pytest.approx((3.9, 11.7))
    assert octjax.inspect(store)["pairs"]["0.5"] == 1


def test_eye_and_spacing_may_be_given_for_each_frame(prepare):
    groups = [
        item(
            FrameAnatomySequence=[item(FrameLaterality="L")],
            PixelMeasuresSequence=[item(PixelSpacing=[0.002, 0.01])],
        )
        for _ in VOLUME
    ]
    dataset = scan(
        ImageLaterality="", SharedFunctionalGroupsSequence=[], PerFrameFunctionalGroupsSequence=groups
    )
    store = prepare(save(dataset, "a.dcm"), size=(4, 8))
    assert (store.scans["eye"][0], store.spacing_um) == ("L", pytest.approx((4, 10)))


def test_a_file_for_each_slice_is_one_volume(prepare):
    series = uid.generate_uid()
    for number, name in enumerate("edabc"):
        save(scan(VOLUME[number], SeriesInstanceUID=series, InstanceNumber=number + 1), f"export/{name}.dcm")
    np.testing.assert_array_equal(prepare("export").images[..., 0], VOLUME[[2]])


def test_monochrome1_and_stored_bits_are_honoured(pixels_of):
    inverted = scan(np.round((255 - VOLUME) * (4095 / 255)).astype(np.uint16), "MONOCHROME1", bits=12)
    np.testing.assert_array_equal(pixels_of(save(inverted, "a.dcm"))[..., 0], VOLUME[2])
    signed = scan((VOLUME.astype(int) * 257 - 32768).astype(np.int16), bits=16)
    np.testing.assert_array_equal(pixels_of(save(signed, "b.dcm"))[..., 0], VOLUME[2])


def test_lossless_compression_changes_nothing(pixels_of):
    run_length, deflated = scan(), scan()
    run_length.compress(uid.RLELossless)
    deflated.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    wavelet = compressed(scan(), VOLUME, uid.JPEG2000Lossless, format="JPEG2000", no_jp2=True)
    for dataset in (run_length, deflated, wavelet):
        np.testing.assert_array_equal(pixels_of(save(dataset, "a.dcm"))[..., 0], VOLUME[2])


def test_a_jpeg_photograph_comes_back_in_rgb(pixels_of):
    orange = np.full((8, 8, 3), (200, 100, 30), np.uint8)
    dataset = compressed(photograph(orange), [orange], uid.JPEGBaseline8Bit, format="JPEG", quality=100)
    dataset.PhotometricInterpretation = "YBR_FULL_422"
    np.testing.assert_allclose(pixels_of(save(dataset, "a.dcm")), orange, atol=1)


def test_volumes_and_photographs_are_not_mixed_unasked(prepare):
    save(scan(), "export/oct.dcm")
    save(photograph(VOLUME[0], "MONOCHROME2"), "export/localiser.dcm")
    with refused("modality", "1 OP, 1 OPT", "--modality"):
        prepare("export")
    assert prepare("export", modality="OPT").scans["path"].tolist() == ["oct.dcm"]
    with pytest.raises(InputError, match="no known pixel spacing"):
        prepare("export", modality="op", spacing_um=(7, 20))


def test_a_manifest_outranks_the_tags_and_may_name_a_slice(prepare):
    table = pd.DataFrame(
        {"path": [save(scan(), "a.dcm")], "patient_id": "P1", "eye": "L", "week": 2, "slice": 4}
    )
    with pytest.raises(InputError, match=r"one eye and the file's header the other.* --accept eyes"):
        prepare(table)
    store = prepare(table, accept="eyes")
    assert store.scans.loc[0, ["patient_id", "eye", "day"]].tolist() == ["P1", "L", 14]
    np.testing.assert_array_equal(store.images[0, ..., 0], VOLUME[4])
    with pytest.raises(InputError, match="has no slice 5: its 5 slices count from 0"):
        prepare(table.assign(slice=5))


def test_damaged_files_are_listed_together(prepare):
    whole = Path(save(scan(), "export/good.dcm")).read_bytes()
    Path("export/cut.dcm").write_bytes(whole[:-200])
    Path("export/text.dcm").write_text("not DICOM")
    save(scan(NumberOfFrames=2_000_000), "export/endless.dcm")
    save(scan(PatientID=""), "export/anonymous.dcm")
    with pytest.raises(InputError) as error:
        prepare("export")
    anonymous, cut, endless, text, verdict = str(error.value).splitlines()
    assert 'anonymous.dcm, column "patient_id": is blank' in anonymous
    assert "'cut.dcm' cannot be read" in cut
    assert "limit of 10,000 frames" in endless
    assert "is not a DICOM file" in text
    assert verdict.startswith("4 of 5")
    assert prepare("export", skip_bad=True).scans["path"].tolist() == ["good.dcm"]


def test_a_missing_extra_names_its_install_command(monkeypatch, cli):
    save(scan(), "export/a.dcm")
    monkeypatch.setitem(sys.modules, pydicom.__name__, None)
    outcome = cli("prepare export --out store --skip-bad")
    assert outcome.code == 2 and "pip install '.[dicom]'" in outcome.err


def as_written(dataset, **tags):
    """Gives a dataset values that pydicom would not write."""
    dataset = pydicom.dcmread(save(dataset, "plain.dcm"))
    for keyword, value in tags.items():
        value += b" " * (len(value) % 2)
        kind = pydicom.datadict.dictionary_VR(keyword)
        dataset[keyword] = RawDataElement(Tag(keyword), kind, len(value), value, 0, False, True)
    return dataset


def told(action, *arguments, **options):
    """Returns a call's result, and its warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return action(*arguments, **options), "\n".join(str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("tags", "day", "doubt"),
    [
        ({"AcquisitionDateTime": b"00010101010101.000000+0000"}, 18718, None),
        ({"AcquisitionDateTime": b"19000101", "SeriesDate": b"19700101"}, 18718, None),
        ({"AcquisitionDateTime": b"2021"}, 18718, None),
        ({"AcquisitionDateTime": b"", "StudyDate": b"2021.04.03"}, 18720, None),
        ({"AcquisitionDateTime": b"2021-04-03T10:15"}, 18720, None),
        ({"AcquisitionDateTime": b"", "StudyDate": b"00000000"}, None, "is a placeholder"),
        ({"AcquisitionDateTime": b"", "StudyDate": b"20211399"}, None, "not in the calendar"),
        ({"AcquisitionDateTime": b"", "StudyDate": b"03/04/2021"}, None, "not a whole date"),
    ],
)
def test_the_date_is_the_first_real_one_and_a_doubt_is_told(tags, day, doubt, prepare):
    store, messages = told(prepare, save(as_written(scan(), **tags), "a.dcm"))
    assert store.scans["day"].to_numpy(object, na_value=None).tolist() == [day]
    assert doubt in messages if doubt else "date" not in messages

    store, messages = told(prepare, pd.DataFrame({"path": ["a.dcm"], "date": "2021-05-03"}))
    assert store.scans["day"][0] == 18750 and not (doubt and "date" in messages)


@pytest.mark.parametrize(
    ("tags", "day"), [({"ContentDate": "20210403"}, 18720), ({"SeriesDate": "21700101"}, 200 * 365 + 49)]
)
def test_a_date_that_may_not_be_the_visits_stops_until_it_is_used_or_blanked(tags, day, prepare):
    path = save(scan(AcquisitionDateTime="", StudyDate="", **tags), "a.dcm")
    with pytest.raises(InputError, match="--doubtful-dates use"):
        prepare(path)
    assert prepare(path, doubtful_dates="use").scans["day"][0] == day
    assert prepare(path, doubtful_dates="blank").scans["day"].isna().all()
    assert prepare(pd.DataFrame({"path": [path], "date": "2021-05-03"})).scans["day"][0] == 18750


def test_a_tables_date_that_swaps_the_headers_day_and_month_stops(prepare):
    table = pd.DataFrame({"path": [save(scan(), "a.dcm")], "date": "2021-03-04"})
    with pytest.raises(InputError, match="--swapped-dates mend"):
        prepare(table)
    assert [prepare(table, swapped_dates=way).scans["day"][0] for way in ("mend", "keep")] == [18720, 18690]


@pytest.mark.parametrize(
    ("spacing", "expected"),
    [
        (b"0.002,0.012", (2, 12)),
        (b"0,002\\0,012", (2, 12)),
        (b"0.002,0.012\0\x17junk", (2, 12)),
        (b"2e-3\\1.2E-2", (2, 12)),
        (b"1,5", None),
        (b"0.047,0.012,0.002", None),
    ],
)
def test_a_header_that_bends_the_standard_is_read(spacing, expected, prepare):
    plain = scan(SharedFunctionalGroupsSequence=[], ImageLaterality="")
    dataset = as_written(plain, PixelSpacing=spacing, Laterality=b"OS", InstanceNumber=b"one")
    store, messages = told(prepare, save(dataset, "a.dcm"))
    assert (store.scans["eye"][0], store.spacing_um) == ("L", expected and pytest.approx(expected))
    assert ("spacing is unknown" in messages) == (expected is None) and "VR" not in messages


def test_a_file_that_names_no_class_is_still_a_scan(prepare):
    whole = Path(save(scan(), "export/a.dcm")).read_bytes()
    kind = uid.OphthalmicTomographyImageStorage.encode()
    Path("export/b.dcm").write_bytes(whole.replace(kind, b"\0" * len(kind), 1))
    Path("export/c.dcm").write_bytes(whole.replace(kind, b"\0" * len(kind)))
    assert prepare("export").scans["path"].tolist() == ["a.dcm", "b.dcm", "c.dcm"]


def test_no_damage_raises_past_skip_bad(prepare):
    whole = np.frombuffer(Path(save(scan(), "export/good.dcm")).read_bytes(), np.uint8)
    rng = np.random.default_rng(0)
    for number in range(150):
        damaged = whole.copy()
        damaged[rng.integers(132, len(whole) - VOLUME.size, size=2)] = rng.choice(list(b"\0\\\x04\xff9"), 2)
        Path(f"export/{number}.dcm").write_bytes(damaged.tobytes().replace(b"007", b"%03d" % number))
    options = {"skip_bad": True, "modality": "OPT", "similar_ids": "different"}
    store, _ = told(prepare, "export", **options)
    assert "good.dcm" in set(store.scans["path"]) and len(store.record["skipped"]) > 10


def test_only_bscans_are_taken_from_an_angiography_export(prepare):
    save(scan(), "export/oct.dcm")
    save(
        scan(SOPClassUID=uid.OphthalmicOpticalCoherenceTomographyBscanVolumeAnalysisStorage),
        "export/flow.dcm",
    )
    for name in ("deep", "superficial"):
        kind = uid.OphthalmicOpticalCoherenceTomographyEnFaceImageStorage
        save(scan(VOLUME[0], SOPClassUID=kind), f"export/maps/{name}.dcm")
    save(
        scan(VOLUME[1], SOPClassUID=uid.SecondaryCaptureImageStorage, Modality="OT"), "export/maps/report.dcm"
    )
    with pytest.warns(
        OctjaxWarning, match="Left out 4 .*: 2 .* En Face Image, 1 .* Volume Analysis, 1 Secondary"
    ):
        assert prepare("export").scans["path"].tolist() == ["oct.dcm"]
    with pytest.warns(OctjaxWarning, match="Taken instead: 2 .* En Face Image"):
        assert prepare("export/maps").scans["path"].tolist() == ["deep.dcm", "superficial.dcm"]


def test_files_without_a_readable_scan_say_what_they_are(prepare):
    raw = scan(SOPClassUID=uid.RawDataStorage)
    with pytest.raises(InputError, match=r"class Raw Data, .* \.img cube"):
        prepare(save(raw, "export/raw.dcm"))
    with pytest.raises(InputError, match=r"holds no scans .* 1 of Raw Data.* \.img cube"):
        prepare("export")

    scrambled = scan(Manufacturer="Carl Zeiss Meditec", PixelData=encapsulate([b"scrambled!" * 9] * 5))
    scrambled.file_meta.TransferSyntaxUID = uid.JPEG2000
    with pytest.raises(InputError, match=r"Cirrus scrambles them.* \.img cube"):
        prepare(save(scrambled, "a.dcm"))


@pytest.mark.parametrize(
    ("pixels", "photometric", "seen"),
    [
        (VOLUME.astype(np.uint16) % 101, "MONOCHROME2", (0, 100)),
        (VOLUME.astype(np.uint16) % 101, "MONOCHROME1", (0, 100)),
        (VOLUME.astype(np.int16) * 2, "MONOCHROME2", (0, 510)),
    ],
)
def test_a_scan_that_comes_out_blank_is_refused_with_its_range(pixels, photometric, seen, pixels_of):
    save(scan(pixels, photometric, bits=16), "a.dcm")
    with pytest.raises(
        InputError, match=f"blank: its pixels run from {pixels[2].min()} to {pixels[2].max()}"
    ):
        pixels_of("a.dcm")
    assert np.ptp(pixels_of("a.dcm", pixel_range=seen)) > 200


def test_blank_slices_do_not_join_patients(prepare):
    for name, volume in {"a": VOLUME[:3].copy(), "b": VOLUME[2:].copy()}.items():
        volume[0] = 0
        save(scan(volume, PatientID=name), f"export/{name}.dcm")
    with warned("blank-scans", "2 blank"):
        scans = prepare("export", slices="all").scans
    assert scans[["group_id", "slice"]].to_numpy().tolist() == [["a", 1], ["a", 2], ["b", 1], ["b", 2]]


@pytest.mark.parametrize(
    ("ids", "births", "expected"),
    [
        (["Anonymous"] * 3, [""] * 3, "'Anonymous' (3 scans) looks like a placeholder"),
        (["STUDY"] * 3, [""] * 3, "'STUDY' has all 3 files"),
        (["7", "7", "8"], ["19500203", "19610405", ""], "'7' has 2 dates of birth"),
        (["7", "7", "8"], ["19500203", "19500203", ""], None),
    ],
)
def test_one_id_for_several_people_is_pointed_out(ids, births, expected, prepare):
    for number, (name, born) in enumerate(zip(ids, births, strict=True)):
        save(scan(VOLUME[number], PatientID=name, PatientBirthDate=born), f"export/person{number}/a.dcm")
    try:
        messages = told(prepare, "export")[1]
    except InputError as error:
        messages = str(error)
        assert len(prepare("export", accept="patient-ids")) == 3
    assert ("--accept patient-ids" in messages) == (bool(expected) and ids[0] != "STUDY")
    assert messages.count("--pattern") == bool(expected) and (expected or "") in messages
    assert "--pattern" not in told(prepare, "export", pattern="{patient_id}/*")[1]


@pytest.mark.parametrize(
    ("bits", "dtype", "scale"),
    [(8, "u1", 1), (8, "<u2", 1), (16, "<u2", 1), (8, "<u2", 257), (16, "<u2", 257)],
)
def test_a_palette_gives_its_colours_however_it_is_stored(bits, dtype, scale, pixels_of):
    colours = np.stack([np.arange(256), np.arange(256) // 2, np.arange(256)[::-1]], axis=-1)
    dataset = scan(VOLUME[0], "PALETTE COLOR")
    for name, table in zip(("Red", "Green", "Blue"), colours.T, strict=True):
        dataset.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [256, 0, bits])
        dataset.add_new(f"{name}PaletteColorLookupTableData", "OW", (table * scale).astype(dtype).tobytes())
    np.testing.assert_array_equal(
        pixels_of(save(dataset, "a.dcm"), pixel_range=(0, 4095)), colours[VOLUME[0]]
    )


ADOBE_YCBCR = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\x01"


@pytest.mark.parametrize(
    ("photometric", "marker", "saving"),
    [
        ("RGB", b"", {"subsampling": "4:2:0"}),
        ("RGB", b"", {"subsampling": "4:2:2"}),
        ("YBR_FULL_422", ADOBE_YCBCR, {}),
        ("RGB", None, {"keep_rgb": True}),
        ("RGB", b"", {"subsampling": "4:4:4"}),
    ],
)
def test_a_jpeg_has_its_colours_whatever_the_header_calls_them(photometric, marker, saving, pixels_of):
    red = np.full((8, 8, 3), (174, 73, 25), np.uint8)
    Image.fromarray(red).save(file := io.BytesIO(), "JPEG", quality=98, **saving)
    jpeg = file.getvalue()
    dataset = photograph(red)
    dataset.PixelData = encapsulate([jpeg if marker is None else jpeg[:2] + marker + jpeg[20:]])  # No JFIF.
    dataset.file_meta.TransferSyntaxUID, dataset.PhotometricInterpretation = uid.JPEGBaseline8Bit, photometric
    if saving == {"subsampling": "4:4:4"}:
        with pytest.raises(InputError, match="colours are in doubt"):
            pixels_of(save(dataset, "a.dcm"))
    else:
        np.testing.assert_allclose(pixels_of(save(dataset, "a.dcm")), red, atol=1)


@pytest.mark.parametrize(
    ("macula", "disc", "names"),
    [
        ({"ProtocolName": "Macular Cube"}, {"ProtocolName": "Disc Cube"}, ["Macular Cube", "Disc Cube"]),
        ({"SeriesDescription": "Volume (OD)"}, {"SeriesDescription": "OD_RNFL"}, ["Volume", "RNFL"]),
        (
            {"ProtocolName": "3D", "AnatomicRegionSequence": [item(CodeMeaning="Retina")]},
            {"ProtocolName": "3D", "AnatomicRegionSequence": [item(CodeMeaning="Optic nerve head")]},
            ["3D", "3D, Optic nerve head"],
        ),
        (
            {"ScanPatternTypeCodeSequence": [item(CodeMeaning="Cube")]},
            {
                "SharedFunctionalGroupsSequence": [
                    item(OphthalmicFrameLocationSequence=[item(OphthalmicImageOrientation="NONLINEAR")])
                ]
            },
            ["Cube", "circle"],
        ),
    ],
)
def test_the_header_gives_the_protocol(macula, disc, names, prepare):
    save(scan(**macula), "export/a.dcm")
    save(scan(VOLUME + 1, AcquisitionDateTime="20210703", **disc), "export/b.dcm")
    store = prepare("export")
    assert store.scans["protocol"].tolist() == names and octjax.inspect(store)["pairs"]["inf"] == 0
    table = pd.DataFrame({"path": ["export/a.dcm", "export/b.dcm"], "protocol": "one"})
    assert octjax.inspect(table)["pairs"]["inf"] == 1


@pytest.mark.parametrize("kind", ["66.4", "66.5", "66.7", "66.8"])
def test_a_segmentation_object_is_no_scan(kind, prepare):
    save(scan(), "export/a.dcm")
    save(scan(VOLUME // 128, SOPClassUID=f"1.2.840.10008.5.1.4.1.1.{kind}"), "export/heights.dcm")
    assert prepare("export").scans["path"].tolist() == ["a.dcm"]
    with pytest.raises(InputError, match=r"Segmentation, which holds no scan"):
        prepare("export/heights.dcm")


@pytest.mark.parametrize("spacing", [[3.9, 11.7], [1, 1], [0.2646, 0.2646], [3.9e-6, 11.7e-6]])
def test_a_pixel_spacing_that_no_scan_has_is_unknown(spacing, prepare):
    save(scan(SharedFunctionalGroupsSequence=[], PixelSpacing=spacing), "a.dcm")
    with pytest.warns(OctjaxWarning, match="not two plausible sizes in mm.* --source-spacing-um"):
        assert prepare("a.dcm").spacing_um is None
    assert prepare("a.dcm", source_spacing_um=(4, 12)).spacing_um == (4, 12)


def located(ends, **tags):
    """B-scans between these rows and columns of a localiser."""
    places = [item(OphthalmicFrameLocationSequence=[item(ReferenceCoordinates=each)]) for each in ends]
    return scan(PerFrameFunctionalGroupsSequence=places, **tags)


def test_the_header_gives_the_pattern_step_and_start():
    def geometry(dataset):
        [series] = formats.describe(Path(save(dataset, "a.dcm")), Options())
        return series.pattern, series.slice_step_um, series.first_slice

    # Eight columns of 11.7 µm lie on 16 of the localiser's pixels, and the B-scans are 4 of those apart.
    upwards, step_um = [[50 - 4 * n, 10, 50 - 4 * n, 26] for n in range(5)], pytest.approx(23.4)
    assert geometry(located(upwards)) == ("raster", step_um, "inferior")
    for place, pattern in {"Macula centered": "macular raster", "Disc centered": "other"}.items():
        dataset = located(upwards[::-1], RelativeImagePositionCodeSequence=[item(CodeMeaning=place)])
        assert geometry(dataset) == (pattern, step_um, "superior")
    vertical = [[10, 4 * n, 26, 4 * n] for n in range(5)]
    radial = [[20 - n, 10, 20 + n, 26] for n in range(5)]
    uneven = [[n * n, 10, n * n, 26] for n in range(5)]
    for ends in vertical, radial, uneven:
        assert geometry(located(ends, ProtocolName="Macular Cube")) == ("other", None, None)
    stated = scan(ProtocolName="Macular Cube", SharedFunctionalGroupsSequence=[], SpacingBetweenSlices=0.047)
    assert geometry(stated) == ("macular raster", 47, None) and geometry(scan()) == (None, None, None)
