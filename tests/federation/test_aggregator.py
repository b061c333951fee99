"""What may leave a site, and what the coordinator makes of it."""

import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from octjax.errors import InputError
from octjax.federation.core.aggregator import Aggregator, Update
from octjax.federation.core.bins import from_grid, stand_ins
from octjax.federation.core.fixed_point import add_up, decode
from octjax.federation.core.memory import Coverage, Memory
from octjax.federation.core.messages import ClientMetrics, Cohort, EvaluateRes, FitRes, from_bytes, to_bytes
from octjax.federation.core.summing import Total
from octjax.federation.core.totals import by_name, pool_validation, table_means
from octjax.federation.network.site_scores import results_table
from octjax.metrics import Score
from octjax.storage.task import Task
from octjax.targets.kinds import Labels
from octjax.targets.labels.classification import Binary, Multiclass
from octjax.training.tasks.base import ScanOutputs, Sums, Validation

NOBODY = SimpleNamespace(rows=[], groups=dict)
FACTS = {"covered": NOBODY, "left_out": NOBODY, "overlap": "", "preparation": ""}


def replies(target, scans, sites, calibrating=True):
    """What sites that have these rows send of their validation."""
    found = [Validation(Score("auroc", 0.5), len(x), ScanOutputs(*(a[x] for a in scans))) for x in sites]
    return sent_of(found, target, calibrating)


def sent_of(found, target, calibrating):
    facts = NOBODY, target, calibrating, {}, Cohort()
    return {str(n): Aggregator(5).validation(one, *facts) for n, one in enumerate(found)}


def pool(sent, target, calibrating=True):
    total = Total.of(add_up(reply.summand for reply in sent.values()), sent, Cohort())
    return pool_validation(total, target, calibrating)


def bins_of(reply, target):
    return from_grid(target, decode(reply.summand), spreads=True)


def scores(*rows):
    return pd.DataFrame(rows, columns=["metric", "class", "scans", "patients"]).assign(value=1, low=0, high=1)


def test_an_entry_of_a_sum_is_withheld_unless_enough_patients_share_it():
    sites = Sums(np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([5, 4])), Sums(np.full((2, 2), 10.0), 5)
    assert sum(map(Aggregator(5).common_sums, sites)).tolist() == [[11, 10], [13, 10]]


@pytest.mark.parametrize(("target", "classes"), [(Binary, 2), (Multiclass, 3)])
def test_bins_hold_enough_patients_and_keep_the_auroc_and_the_calibration(target, classes):
    rng, patients = np.random.default_rng(0), np.arange(1_200) // 3
    truth = np.eye(classes, dtype=np.float32)[rng.integers(classes, size=400)[patients]][:, classes == 2 :]
    outputs, rows = 1.5 * truth + rng.normal(size=truth.shape), np.arange(1_200)
    labels = Labels(target := target(Task("x", classes=tuple("abc"))), truth, patients=patients)
    sent = replies(target, scans := (truth, outputs, patients), np.split(rows, 2))
    bins, pooled = [bins_of(reply, target) for reply in sent.values()], pool(sent, target)
    assert min(site.patients.min() for site in bins) == 5 and sum(x.scans.sum() for x in bins) == 1_200
    assert not set(stand_ins(bins).outputs.ravel()) & set(outputs.ravel())
    exact = labels.score(rows, outputs).value
    assert pooled.score.value == pytest.approx(exact, abs=0.002 if classes == 2 else 0.01)
    slopes = target.calibrate(*pooled.outputs).slope, target.calibrate(truth, outputs).slope
    assert math.isclose(*slopes, rel_tol=0.05)

    few = rows[(labels.codes(rows) == 0) | (patients < 6)]  # the other classes have under five patients
    assert set(target.codes(bins_of(replies(target, scans, [few])["0"], target).targets)) == {0}


def test_scans_too_rare_to_be_binned_or_counted_still_count_in_the_calibration():
    """Half the sites have two to four positive patients of 100, and withhold them. In all, 5.5% are."""
    rng, sites, target = np.random.default_rng(0), np.split(np.arange(1_800), 18), Binary(Task("x"))
    truth = np.concatenate([np.arange(100) < ill for ill in [2, 8, 3, 8, 4, 8] * 3]).astype(np.float32)[
        :, None
    ]
    scans = truth, outputs, _ = truth, 1.5 * truth + rng.normal(size=truth.shape), np.arange(1_800)
    pooled = pool(sent := replies(target, scans, sites), target).outputs
    parts = [decode(reply.summand) for reply in sent.values()][:5:2]
    assert [(x["scans"], *x["unbinned"]) for x in parts] == [(98, 0, 3), (97, 0, 3), (96, 0, 3)]
    assert (len(pooled.targets), pooled.targets.sum()) == (1_800, 99)
    assert target.calibrate(*pooled).risks(outputs).mean() == pytest.approx(0.055, rel=0.05)
    assert pool(replies(target, scans, sites[::2]), target).outputs is None
    assert pool(replies(target, scans, sites, calibrating=False), target, False).outputs is None


def test_the_sites_scores_count_by_their_scans_and_only_in_one_metric():
    found = [(Score("loss", 9.0, False), 50), (Score("auroc", 0.6), 10), (Score("auroc", 0.9), 20)]
    sent = sent_of([Validation(score, scans, patients=5) for score, scans in found], None, False)
    assert pool(sent, Binary(Task("x"))).score == Score("auroc", pytest.approx(0.8))


def test_figures_that_only_some_sites_have_are_means_over_those():
    total = by_name({"probe_auroc": 0.6, "forecast": 2}, 1) + by_name({"probe_auroc": 0.8, "gaps": np.nan}, 3)
    means = table_means(total, ["probe_auroc", "forecast", "gaps"])
    assert means == pytest.approx({"probe_auroc": 0.75, "forecast": 2, "gaps": np.nan}, nan_ok=True)


@pytest.mark.parametrize("scale", [1e-2, 1, 10])
def test_the_common_edges_keep_the_auroc_of_timid_and_of_sure_models(scale):
    rng, rows, target = np.random.default_rng(0), np.arange(1_500), Binary(Task("x"))
    truth = (rng.random((1_500, 1)) < 0.3).astype(np.float32)
    outputs = scale * (truth + rng.normal(size=truth.shape)) - 1
    found = pool(replies(target, (truth, outputs, rows), np.split(rows, 3), False), target, False)
    assert found.score.value == pytest.approx(Labels(target, truth).score(rows, outputs).value, abs=0.005)


def test_a_class_of_few_patients_is_not_scored_nor_given_away_by_the_mean():
    def sent(patients):
        rows = [("dice", "", 9, 9), ("dice", "fluid", 9, 9), ("dice", "scar", patients, patients)]
        reply = Aggregator(5).scores(scores(*rows, ("pooled_dice", "scar", 9, 9)), None, **FACTS)
        return [row.name for row in reply.scores]

    assert sent(5) == ["", "fluid", "scar", "scar"] and sent(4) == ["fluid"]


def test_a_mean_or_a_count_of_few_patients_is_withheld(store):
    metrics = ClientMetrics(False, 0, {"loss": 1.0, "effective_rank": 2.0}, 1, None)
    reply = Aggregator(5).update(
        Update(None, None, metrics, {"loss": 5, "effective_rank": 4}, None), None, 1, NOBODY
    )
    assert reply.metrics.means == {"loss": 1.0}
    number = store.scans["patient_id"].factorize()[0]
    for patients, expected in (4, None), (5, (number < 5).sum()):
        facts = FACTS | {"left_out": Coverage("", store, np.flatnonzero(number < patients))}
        assert Aggregator(5).scores(scores(("auroc", "", 9, 9)), None, **facts).left_out == expected


def test_a_report_differs_from_every_earlier_one_by_enough_patients_of_each_class_or_by_none(store, tmp_path):
    number = store.scans["patient_id"].factorize()[0]

    def reports(patients, ill=range(4)):
        labels = Labels(Binary(Task("x")), np.isin(number, ill).astype(np.float32)[:, None])
        covered = Coverage("test", store, np.flatnonzero(np.isin(number, patients)), labels)
        return Aggregator(2, Memory(tmp_path / "memory")).may_report(covered)

    assert reports(range(10)) and reports(range(10))
    assert not reports(range(9)) and not reports(range(11)) and not reports(range(10), ill=range(5))
    assert not reports(range(1, 8)), "Of the three who left, only one was ill."
    assert reports(range(7)) and not reports(range(9)) and reports(range(10))
    (tmp_path / "memory").write_text("{")
    with pytest.raises(InputError, match="is damaged"):
        reports(range(10))


def test_the_interval_of_all_sites_is_not_narrowed_by_a_patients_many_scans():
    """Hanley and McNeil's standard error for the 200 patients, whose ten scans each are nearly alike."""
    rng, patients, target = np.random.default_rng(0), np.arange(2_000) // 10, Binary(Task("x"))
    truth = (patients % 2).astype(np.float32)[:, None]
    outputs, sent = truth + rng.normal(size=(200, 1))[patients] + 0.2 * rng.normal(size=truth.shape), {}
    for site, rows in enumerate(np.split(np.arange(2_000), 2)):
        found = target, ScanOutputs(truth[rows], outputs[rows], patients[rows])
        sent[str(site)] = Aggregator(5).scores(scores(("auroc", "", 1_000, 100)), found, **FACTS)
    area, low, high = results_table(target, sent)[["value", "low", "high"]].iloc[-1]
    variance = area * (1 - area) + 99 * (area / (2 - area) + 2 * area**2 / (1 + area) - 2 * area**2)
    assert 0.85 < (high - low) / (2 * 1.96 * np.sqrt(variance) / 100) < 1.3


def test_a_message_is_read_only_as_the_type_expected_and_cannot_steer_a_terminal():
    sent = EvaluateRes({}, Score("\x1b[2Jauroc", 0.5), {"a\nb\xa0c": 1.0})
    assert from_bytes(EvaluateRes, to_bytes(sent))[1:3] == (Score(" [2Jauroc", 0.5), {"a b\xa0c": 1.0})
    for kind, message in (FitRes, sent), (EvaluateRes, sent._replace(binned="many")):
        with pytest.raises(ValueError, match="validation error"):
            from_bytes(kind, to_bytes(message))
