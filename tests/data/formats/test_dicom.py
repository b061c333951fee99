"""Files written here from the standard: PS3.3 A.52 (ophthalmic tomography) and A.41 (photography)."""

import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

import octjax
from octjax import InputError
from octjax.errors import OctjaxWarning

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
    with pytest.raises(InputError, match=r"1 OP, 1 OPT .* --modality"):
        prepare("export")
    assert prepare("export", modality="OPT").scans["path"].tolist() == ["oct.dcm"]
    with pytest.raises(InputError, match="no known pixel spacing"):
        prepare("export", modality="op", spacing_um=(7, 20))


def test_a_manifest_outranks_the_tags_and_may_name_a_slice(prepare):
    table = pd.DataFrame(
        {"path": [save(scan(), "a.dcm")], "patient_id": "P1", "eye": "L", "week": 2, "slice": 4}
    )
    with pytest.warns(OctjaxWarning, match="table's eye is used where the file's header gives another"):
        store = prepare(table)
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
