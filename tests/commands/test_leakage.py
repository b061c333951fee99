"""The verdict on test patients seen in training, and what the report says was compared."""

import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from causes import refused, warned

import octjax
from octjax.errors import InputError, OctjaxWarning
from octjax.storage.learnt_from import identities
from octjax.storage.options import StoreOptions
from octjax.storage.overlap import check_overlap
from octjax.storage.store import Store
from octjax.storage.store_record import StoreRecord

pytestmark = [
    pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning"),
    pytest.mark.usefixtures("blank_figures"),
]
QUICK = {"subsets.sizes": (100,), "subsets.seeds": 1, "resamples": 20}


def cohort(name, ids, files="a", size=8, sourced=True, **options):
    """A store with a scan of each patient. A scan's hashes follow from `files`, its number and the size."""
    sources = [f"{files}{number}" for number in range(len(ids))] if isinstance(files, str) else files
    scans = pd.DataFrame({"patient_id": list(map(str, ids)), "source_hash": sources})
    scans = scans.assign(path=scans["source_hash"] + ".png", pixel_hash=scans["source_hash"] + f"@{size}")
    scans["source_hash"] = scans["source_hash"].where(pd.Series(sourced, scans.index))
    scans = scans.dropna(axis=1, how="all")
    record = StoreRecord(cohort=name, options=StoreOptions(**options))
    return Store(Path(), scans, np.zeros((len(ids), size, size, 1)), None, None, record)


def verdict(trained, tested, rows=range(10, 20), release=False, allow=False, **keywords):
    """The model learnt from the first ten scans of `trained`."""
    seen = identities(trained, slice(10))
    if release:
        seen.loc[:, ["source_hash", "preparation"]] = np.nan
    return check_overlap("m", seen, tested, np.array(rows), allow, **keywords)


def test_a_scan_is_recognised_under_another_id_cohort_and_size():
    with pytest.raises(InputError, match=r"3 of the test patients \(0 .* 3 by their source files, and 0"):
        verdict(cohort("A", range(20)), cohort("B", range(100, 120), size=4), rows=range(7, 20))


@pytest.mark.parametrize(
    ("tested", "release", "status", "compared"),
    [
        (cohort("A", range(20), size=4, sourced=False), True, "checked", "Compared patient ids."),
        (
            cohort("B", range(50, 70), "b", size=4),
            False,
            "checked",
            "Compared the pixels of the source files.",
        ),
        (cohort("B", range(50, 70), "b", sourced=False), False, "checked", "Compared the pixels as stored."),
        (cohort("B", range(50, 70), sourced=False), True, "checked", "Compared the pixels as stored."),
        (cohort("B", range(50, 70), size=4), True, "unchecked", "only at the same size"),
        (cohort("B", range(50, 70), size=4, sourced=False), False, "unchecked", "only at the same size"),
        # An older store that has gained scans, of which only the new ones have a digest of their source.
        (
            cohort("B", range(50, 70), "b", 4, np.arange(20) > 14),
            False,
            "unchecked",
            "files (for some scans)",
        ),
    ],
)
def test_the_verdict_names_only_what_could_have_matched(tested, release, status, compared):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        found = verdict(cohort("A", range(20)), tested, release=release)
    assert found.status == status and compared in found.compared
    assert len(told) == ("could not be checked for 10 of 10" in found.caution) == (status == "unchecked")


def test_one_cohort_name_with_other_ids_is_no_comparison():
    per_image = cohort("A", [f"a{n}.png" for n in range(20)])
    found = verdict(per_image, cohort("A", range(20), size=4), rows=range(5, 15), release=True)
    assert found.status == "unchecked" and "patient ids" not in found.compared


@pytest.mark.parametrize(
    ("span", "status"), [((0, 4096), "unchecked"), (None, "unchecked"), ([0.0, 4095.0], "checked")]
)
def test_source_files_are_compared_only_at_one_pixel_range(span, status):
    trained = cohort("A", range(20), pixel_range=(0, 4095))
    found = verdict(trained, cohort("B", range(50, 70), "b", 4, pixel_range=span))
    assert found.status == status and ("source files" in found.compared) == (status == "checked")


@pytest.mark.parametrize("sites", [("", "north/"), ("north/", "")])
def test_ids_are_compared_without_a_site_that_only_one_side_has(sites):
    ours, theirs = ([f"{site}P{n}" for n in range(20)] for site in sites)
    trained, rows = cohort("A", ours), range(4, 14)
    assert verdict(trained, cohort("B", theirs, "b"), rows, allow=True).status == "doubt"
    assert verdict(trained, cohort("A", theirs, "b", 4), release=True).status == "checked"
    with_twins = cohort("B", theirs, ["a0", "a1", *(f"b{n}" for n in range(18))])
    for tested, word in (
        (cohort("A", theirs, "b"), "unknown"),
        (cohort("B", theirs, "b"), "same"),
        (with_twins, "unknown"),
    ):
        with refused("leakage", "from 6 of"):
            verdict(trained, tested, rows, shared_ids=word)


@pytest.mark.parametrize(("spelling", "status"), [("south/{}", "checked"), ("North/00{}", "doubt")])
def test_ids_that_both_have_a_site_match_only_within_it(spelling, status):
    trained = cohort("A", [f"north/{n}" for n in range(20)])
    assert (
        verdict(
            trained, cohort("A", [spelling.format(n) for n in range(20)], "b"), range(10), allow=True
        ).status
        == status
    )


def test_missing_digests_do_not_match_each_other():
    half = np.arange(20) % 2 == 0
    assert (
        verdict(cohort("A", range(20), sourced=half), cohort("B", range(50, 70), "b", sourced=half))[2]
        == "checked"
    )


@pytest.mark.parametrize("spell", [str, "{:04d}".format, "{}.0".format])
def test_many_shared_ids_are_a_doubt_that_can_be_settled_either_way(spell):
    stores = cohort("A", range(20)), cohort("B", [spell(n) for n in range(23, 3, -1)], "b")
    with refused("shared-ids", "from 6 of", "(10 in all)", "--config.shared_ids"):
        verdict(*stores)
    with warned("shared-ids", "from 6 of"):
        assert verdict(*stores, allow=True).status == "doubt"
    settled = verdict(*stores, shared_ids="different")
    assert settled.status == "checked" and "cohort: 6. As config.shared_ids says" in settled.compared
    with refused("leakage", "from 6 of"):
        verdict(*stores, shared_ids="same")


def test_cohorts_that_each_count_from_one_in_their_own_style_are_in_doubt_but_not_refused():
    trained = cohort("A", [f"{n:02}" for n in range(1, 21)])
    assert verdict(trained, cohort("B", range(1, 41), "b"), range(10)).status == "doubt"
    with refused("shared-ids"):
        verdict(trained, cohort("B", [f"{n:02}" for n in range(1, 41)], "b"), range(10))


def test_one_shared_id_is_counted_but_is_no_doubt():
    found = verdict(cohort("A", range(20)), cohort("B", [*range(50, 69), 3], "b"))
    assert found.status == "checked" and found.compared.endswith("cohort: 1.")


def test_one_shared_id_that_is_too_long_for_chance_is_a_doubt():
    with refused("shared-ids", "from 1 of"):
        verdict(cohort("A", [1016042, *range(19)]), cohort("B", [*range(50, 69), 1016042], "b"))


@pytest.mark.parametrize("shared_ids", ["unknown", "different"])
def test_the_same_scans_under_the_same_ids_prove_that_two_cohorts_are_one(shared_ids):
    # Patients 0 and 1 keep their scans, and the test patients 7 to 9 have only later ones.
    later = cohort("B", [0, 1, 7, 8, 9], ["a0", "a1", "x", "y", "z"], size=4)
    with pytest.raises(InputError, match=r"\(3 test scans match by patient, 0 by"):
        verdict(cohort("A", range(20)), later, rows=[2, 3, 4], shared_ids=shared_ids)


def test_ids_that_one_store_keeps_apart_are_no_doubt():
    store = cohort("A", [*range(10), *(f"0{n}" for n in range(10))])
    assert verdict(store, store)[2:4] == (
        "checked",
        "Compared patient ids; the pixels of the source files; the pixels as stored.",
    )


def test_images_without_patients_are_said_to_be_so():
    store = cohort("A", [f"a{n}.png" for n in range(20)])
    assert "Each image counts as a patient" in verdict(store, store).compared


@pytest.fixture(scope="module")
def smaller(store, tmp_path_factory):
    """The store's files, prepared from another folder at another size, with other splits."""
    folder = tmp_path_factory.mktemp("smaller")
    shutil.copytree(store.path.parent / "scans", folder / "copy")
    return octjax.prepare(
        folder / "copy" / "manifest.csv", folder / "store", (24, 32), split="50/20/30", seed=1
    )


@pytest.fixture
def release_run(tc_run, tmp_path):
    run = shutil.copytree(tc_run.path, tmp_path / "release")
    seen = pd.read_parquet(run / "trained_on.parquet")
    seen[["cohort", "patient_id", "pixel_hash"]].to_parquet(run / "trained_on.parquet")
    return run


def evaluate(store, workdir, encoder, test_store=None, **overrides):
    config = octjax.load_config("label_efficiency:smoke", QUICK | overrides)
    run = octjax.evaluate(
        config, store, workdir, encoders={"tc": encoder}, label="age", test_store=test_store
    )
    return (run.path / "report.html").read_text("utf-8")


def leaked(store, smaller):
    trained, tested = store.scans.query("split == 'train'"), smaller.scans.query("split == 'test'")
    return set(trained["patient_id"]) & set(tested["patient_id"])


def test_the_same_files_from_another_folder_at_another_size_are_refused(store, smaller, tc_run, tmp_path):
    with pytest.raises(
        InputError, match=f"tc learnt from {len(leaked(store, smaller))} of the test patients"
    ):
        evaluate(smaller, tmp_path, tc_run)
    with refused("leakage", "The probes", "the outside cohort"):
        evaluate(store, tmp_path, tc_run, test_store=smaller)
    config = octjax.load_config(
        "rop_study:smoke", {"start_from": str(tc_run.path), "federation.partition": "iid"}
    )
    with refused("leakage", "The models"):
        octjax.federate(config, smaller, tmp_path, label="sex")


def test_the_releases_run_at_another_size_is_in_doubt_until_settled(store, smaller, release_run, tmp_path):
    with pytest.raises(InputError, match="tc may have learnt"):
        evaluate(smaller, tmp_path / "run", release_run)
    page = evaluate(smaller, tmp_path / "run", release_run, allow_overlap=True)
    assert f"tc may have learnt from {len(leaked(store, smaller))} of" in page and "<td>checked" not in page
    assert not any(patient in page for patient in smaller.scans["patient_id"])
    overview = octjax.report([tmp_path / "run"] * 2, tmp_path / "both.html").read_text("utf-8")
    assert "(test patients may have been seen in training)" in overview
    with refused("leakage", "tc learnt"):
        evaluate(smaller, tmp_path / "run", release_run, shared_ids="same")
    page = evaluate(smaller, tmp_path / "run", release_run, shared_ids="different")
    assert "may have learnt" not in page and "<td>could not be checked" in page and "<td>checked" not in page


def test_the_releases_run_borrows_digests_from_a_store_of_its_size(store, smaller, release_run, tmp_path):
    renamed = replace(smaller, scans=smaller.scans.assign(patient_id="x" + smaller.scans["patient_id"]))
    with pytest.warns(OctjaxWarning, match="tc learnt from .* the outside cohort's patients"):
        page = evaluate(store, tmp_path / "run", release_run, test_store=renamed, allow_overlap=True)
    assert "<td>seen in training" in page and "<td>checked" not in page
