import itertools
import math
from collections import Counter

import jax
import numpy as np
import pandas as pd
import pytest
from causes import refused
from scipy.stats import chisquare

from octjax import InputError, PairRule, pair_masks
from octjax.data import partners
from octjax.data.pairs import Auto, LaterVisit, SameEye, SamePatient, SameScan
from octjax.data.partners import PartnerIndex
from octjax.data.sampling import PartnerSampler, PatientSampler, partners_chosen


class FellowEyes(PairRule):
    def positive(self, a, b):
        return (a["eye"] >= 0) & (b["eye"] >= 0) & (a["eye"] != b["eye"])


def table(patient_id, eye="L", day=np.nan, slice=np.nan):
    scans = pd.DataFrame({"patient_id": list(patient_id), "eye": eye, "day": day, "slice": slice})
    return scans.astype({"day": float})


@pytest.fixture(scope="module")
def cohort():
    rng = np.random.default_rng(0)
    days = 19_000 + np.array([0, 7, 8, 30, 200, 360, 365.25, 366, 800, np.nan])
    eyes = rng.choice(np.array(["L", "R", None]), 120)
    return table(rng.choice(list("abcdef"), 120), eyes, rng.choice(days, 120), rng.choice([1, 2], 120))


def test_fellow_eyes_are_neither_positive_nor_negative():
    positive, negative = pair_masks([1, 1], eye=[0, 1], day=[0, 90])
    assert not positive.any() and not negative.any()


@pytest.mark.parametrize(
    ("gap", "expected"),
    [(0, False), (7.305, False), (8, True), (365.25, True), (366, False), (np.nan, False)],
)
def test_the_window_excludes_its_start_and_includes_its_end(gap, expected):
    positive, negative = jax.jit(pair_masks)(np.array([1, 1]), np.array([0, 0]), np.array([0.0, gap]))
    assert positive.tolist() == [[False, expected], [expected, False]] and not negative.any()


def test_an_unknown_eye_pairs_only_with_its_own_scan():
    positive, negative = pair_masks([1, 1, 1, 2], [-1, -1, -1, -1], [0, 0, 90, 0], scan=[5, 5, 6, 7])
    assert np.argwhere(positive).tolist() == [[0, 1], [1, 0]]
    assert np.argwhere(negative[:3]).tolist() == [[0, 3], [1, 3], [2, 3]]


def test_standard_masks_make_a_patients_other_scans_negative():
    positive, negative = pair_masks([1, 1, 1], [0, 0, 0], [0, 0, 90], scan=[5, 5, 6], rule="same_scan")
    assert np.argwhere(positive).tolist() == [[0, 1], [1, 0]]
    assert np.argwhere(negative).tolist() == [[0, 2], [1, 2], [2, 0], [2, 1]]


def same_series(a, b):
    return isinstance(a.eye, str) and (a.eye, a.slice) == (b.eye, b.slice)


@pytest.mark.parametrize(
    ("rule", "related"),
    [
        (SameEye(), lambda a, b: same_series(a, b) and 7.305 < abs(a.day - b.day) <= 365.25),
        (SameEye(max_gap_days=math.inf), lambda a, b: same_series(a, b) and abs(a.day - b.day) > 7.305),
        (LaterVisit(), lambda a, b: same_series(a, b) and 30 <= b.day - a.day <= 360),
        (SamePatient(), lambda a, b: True),
        (SameScan(), lambda a, b: False),
        (FellowEyes(), lambda a, b: {a.eye, b.eye} == {"L", "R"}),
    ],
    ids=["same_eye", "unbounded", "later_visit", "same_patient", "same_scan", "a user's"],
)
def test_sampler_and_masks_agree_with_a_loop(cohort, rule, related, monkeypatch):
    monkeypatch.setattr(partners, "CANDIDATES_AT_ONCE", 50)
    expected = np.zeros((len(cohort),) * 2, bool)
    for a, b in itertools.permutations(cohort.itertuples(), 2):
        expected[a.Index, b.Index] = a.patient_id == b.patient_id and related(a, b)

    index = PartnerIndex(cohort, rule)
    np.testing.assert_array_equal(jax.jit(rule.masks)(index.columns)[0], expected)
    np.testing.assert_array_equal(np.stack(index.partners(np.arange(len(cohort)))), np.nonzero(expected))
    np.testing.assert_array_equal(index.counts, expected.sum(axis=1))


@pytest.mark.parametrize(
    "rule", [SameEye(), LaterVisit(), SamePatient(), FellowEyes()], ids=lambda rule: type(rule).__name__
)
def test_protocols_part_the_pairs_of_bundled_rules_only(cohort, rule):
    protocol = np.resize(["macula", "disc", None], len(cohort))
    before = np.asarray(rule.masks(PartnerIndex(cohort, rule).columns))
    expected = before[0] & (isinstance(rule, FellowEyes) | (protocol[:, None] == protocol))

    index = PartnerIndex(cohort.assign(protocol=protocol), rule)
    positive, negative = jax.jit(rule.masks)(index.columns)
    np.testing.assert_array_equal(positive, expected)
    np.testing.assert_array_equal(negative, before[1])
    np.testing.assert_array_equal(np.stack(index.partners(np.arange(len(cohort)))), np.nonzero(expected))


def test_pair_masks_keeps_protocols_apart():
    positive, negative = pair_masks([1, 1, 1], [0, 0, 0], [0, 90, 90], protocol=[0, 0, 1])
    assert np.argwhere(positive).tolist() == [[0, 1], [1, 0]] and not negative.any()


def test_a_cohort_that_its_protocols_leave_without_pairs_is_told_so():
    scans = table("aa", day=[0, 90]).assign(protocol=["A", "B"])
    with pytest.raises(InputError, match="different protocols never pair"):
        PartnerSampler(scans, SameEye(), 2, drop_unpaired=False)


def test_olives_has_the_known_pair_counts(real_data):
    visits = pd.read_csv(real_data / "olives" / "visits.csv").dropna(subset="week").reset_index()
    scans = table(visits["patient_id"], visits["eye"].map({"OS": "L", "OD": "R"}), 7 * visits["week"])
    assert len(scans) == 660
    for years, pairs in [(0.5, 2_586), (1.0, 4_320), (math.inf, 5_581)]:
        index = PartnerIndex(scans, SameEye(max_gap_days=365.25 * years))
        columns = (index.columns[name] for name in ("patient", "eye", "day"))
        positive, negative = pair_masks(*columns, max_gap_days=365.25 * years)
        assert (index.counts.sum(), positive.sum(), negative.sum()) == (2 * pairs, 2 * pairs, 2 * 211_889)
    assert PartnerIndex(scans, LaterVisit()).counts.sum() == 3_667


def drawn_pairs(sampler, batches=1_500):
    rng = np.random.default_rng(0)
    return [sampler.draw(rng) for _ in range(batches)]


def assert_frequencies(batches, weights):
    seen = Counter(map(tuple, np.concatenate(batches).tolist()))
    assert seen.keys() == weights.keys()
    expected = np.array(list(weights.values())) * seen.total() / sum(weights.values())
    assert chisquare([seen[pair] for pair in weights], expected).pvalue > 0.001


def test_anchors_are_uniform_then_partners_and_a_lone_scan_pairs_with_itself():
    scans = table("aaab", day=[0, 300, 600, 0])
    paired = {(0, 1): 2, (1, 0): 1, (1, 2): 1, (2, 1): 2}
    keeping, dropping = (PartnerSampler(scans, SameEye(), 2, drop) for drop in (False, True))
    assert_frequencies(drawn_pairs(keeping), paired | {(3, 3): 2})
    assert_frequencies(drawn_pairs(dropping), paired)
    assert "3 of 4 scans have a partner" in keeping.describe() and "1 have none" in keeping.describe()


def test_patients_are_uniform_and_once_a_batch_then_their_pairs_earlier_first():
    scans = table("abaacbcd", day=[100, 0, 0, 200, 0, 60, 30, 0])
    sampler = PatientSampler(scans, LaterVisit(), 2, pairs_per_epoch=25)
    batches = drawn_pairs(sampler)
    assert_frequencies(batches, {(2, 0): 1, (2, 3): 1, (0, 3): 1, (1, 5): 3, (4, 6): 3})
    assert all(len(set(scans["patient_id"].to_numpy()[batch[:, 0]])) == 2 for batch in batches)
    assert sampler.epoch_size == 3 * 25


def test_pairs_just_outside_the_range_are_reported():
    scans = table("aabbccdd", day=[0, 365, 0, 28, 0, 90, 0, 364])
    assert "1 under 30 days and 2 over 360" in PatientSampler(scans, LaterVisit(), 1, 25).describe()


def test_a_batch_larger_than_the_eligible_patients_is_refused():
    with pytest.raises(InputError, match=r"batch_size is 3 and only 2 of 3 patients.*batch_size=2"):
        PatientSampler(table("aabbc", day=[0, 90, 0, 90, 0]), LaterVisit(), 3, 25)


@pytest.mark.parametrize(
    ("scans", "message"),
    [
        (table("aa", eye=None, day=[0, 90]), r"has an eye \(column `eye`\)\. .*same_patient"),
        (table("aa"), r"has a time .*same_patient"),
        (table("aa", eye=None), r"an eye .* or a time .*same_patient"),
        (table("aa", day=[0, 900]), "None of the 2 scans has a partner"),
    ],
)
def test_metadata_that_cannot_pair_is_refused_and_never_replaced(scans, message):
    with pytest.raises(InputError, match=message):
        PartnerSampler(scans, SameEye(), 2, drop_unpaired=False)


def test_auto_gives_each_scan_the_best_partners_that_it_has():
    scans = table(
        "aaaabbbccd",
        eye=["L", "L", "L", "R", "L", "L", "L", None, None, None],
        day=[0, 0, 90, 0, 0, 0, 900, np.nan, np.nan, np.nan],
        slice=[1, 2, 1, 1, 1, 2, 1, 1, 2, 1],
    )
    rule = Auto(SameEye())
    index = PartnerIndex(scans, rule)
    expected = [(0, 2), (1, 0), (1, 2), (2, 0), (4, 5), (5, 4), (7, 8), (8, 7)]
    assert list(zip(*index.partners(np.arange(10)), strict=True)) == expected
    positive, negative = jax.jit(rule.masks)(index.columns)
    assert list(map(tuple, np.argwhere(positive))) == expected
    np.testing.assert_array_equal(negative, scans[["patient_id"]].to_numpy(str) != list("aaaabbbccd"))
    assert partners_chosen(index) == {"visits": 2, "same_eye": 3, "same_patient": 2, "unpaired": 3}


def volumes(patient_id, days, slices):
    rows = itertools.product(patient_id, days, range(slices))
    return pd.DataFrame(rows, columns=["patient_id", "day", "slice"]).assign(eye="L").astype({"day": float})


@pytest.mark.parametrize(("slices", "reach"), [(5, 1), (49, 2), (128, 6)])
def test_auto_draws_every_slice_of_a_lone_volume_with_one_nearby(slices, reach):
    scans = volumes("ab", [0], slices)
    sampler = PartnerSampler(scans, Auto(SameEye()), 4_000, drop_unpaired=True)
    drawn = sampler.draw(np.random.default_rng(0))
    assert set(drawn[:, 0]) == set(scans.index) and "slices nearby" in sampler.describe()
    assert (drawn[:, 0] // slices == drawn[:, 1] // slices).all()
    assert set(abs(drawn[:, 0] - drawn[:, 1])) == set(range(1, reach + 1))


def test_auto_searches_a_long_series_of_volumes_slice_by_slice():
    scans = volumes("a", [0, 30, 60], 128)
    index = PartnerIndex(scans, Auto(SameEye()))
    anchors, found = index.partners(scans.index.to_numpy())
    assert (index.counts == 2).all() and (anchors % 128 == found % 128).all()
    assert len(set(index.columns["layer"])) == 128


@pytest.mark.parametrize("rule", [SameScan(), SamePatient(), SameEye(), Auto(SameEye())], ids=type)
def test_two_slices_of_one_eye_are_never_negative(rule):
    scans = volumes("ab", [0, 90], 3)
    _, negative = rule.masks(PartnerIndex(scans, rule).columns)
    np.testing.assert_array_equal(
        negative, scans[["patient_id"]].to_numpy(str) != scans["patient_id"].tolist()
    )


def test_central_slices_of_other_visits_stay_negative_in_plain_simclr():
    scans = table("aab", day=[0, 90, 0], slice=[12, 12, 24])
    _, negative = SameScan().masks(PartnerIndex(scans, SameScan()).columns)
    np.testing.assert_array_equal(negative, ~np.eye(3, dtype=bool))


def test_auto_falls_back_to_plain_views_and_says_so():
    sampler = PartnerSampler(table("abc", eye=None), Auto(SameEye()), 3, drop_unpaired=False)
    anchors, drawn = sampler.draw(np.random.default_rng(0)).T
    assert (
        anchors == drawn
    ).all() and "3 have no partner, and are paired with a second" in sampler.describe()
    with refused("no-partner", "3 scans"):
        PartnerSampler(table("abc", eye=None), Auto(SameEye()), 3, drop_unpaired=True)
