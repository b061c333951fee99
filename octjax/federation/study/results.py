"""Writes a study's tables, from its trained models."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product

import numpy as np
import pandas as pd

from octjax.common.files import write_whole
from octjax.common.spreadsheets import as_csv
from octjax.errors import InputError
from octjax.evaluation.probes.protocol import describe_cohort
from octjax.federation.study.arms import Arm
from octjax.federation.study.plan import TEST_LOGITS, StudyPlan
from octjax.federation.study.scores import Scores, open_test_sets
from octjax.federation.study.significance import correlations, seed_tests
from octjax.federation.study.site_statistics import describe_maps, site_table
from octjax.storage.overlap import Verdict
from octjax.storage.run import Run
from octjax.targets.base import Outputs


def write_results(run: Run, plan: StudyPlan, verdicts: Sequence[Verdict]) -> None:
    store, labels = plan.reference.store, {name: task.labels for name, task in plan.tasks.items()}
    scores = _scores(run, plan)
    results, repeats = scores.results(), scores.repeats()
    local = results.query("training == 'local' and scope == 'pooled' and metric == 'kappa'")
    sites = site_table(store, plan.site_of, labels, plan.ordered)
    sites["chooses_by"] = sites["site"].map(_choices(plan))
    sites["local_kappa"] = sites["site"].map(local.set_index("trained_at")["value"])
    summary = {
        "cohort": describe_cohort("test", store),
        "classes": labels["reference"].target.class_names,
        "ordered": plan.ordered,
        "labels": {name: one.task.label for name, one in labels.items()},
        "excluded": {name: one.excluded for name, one in labels.items()},
        "study": asdict(plan.spec.study),  # a rerun changes the run's record before its tables
        "origin": plan.reference.initial.origin,
        "overlap": next((verdict.caution for verdict in verdicts if verdict.status == "found"), None),
        "leakage": [verdict._asdict() for verdict in verdicts],
        "maps": describe_maps(store, plan.site_of, labels["reference"]),
    }
    write_whole(run.path / Run.SUMMARY, json.dumps(summary).encode())
    write_whole(run.path / "sites.csv", as_csv(sites))
    write_whole(run.path / "repeats.csv", as_csv(repeats))
    write_whole(run.path / "differences.csv", as_csv(scores.differences(plan.spec.study.margin)))
    write_whole(run.path / "tests.csv", as_csv(seed_tests(repeats)))
    write_whole(run.path / "correlations.csv", as_csv(correlations(sites)))
    write_whole(run.path / "curves.csv", as_csv(_curves(run, plan)))
    write_whole(run.path / Run.RESULTS, as_csv(results))


def _scores(run: Run, plan: StudyPlan) -> Scores:
    spec, store, labels = plan.spec, plan.reference.store, plan.reference.labels
    known = labels.known[plan.tested]

    def logits(arm: Arm, seed: int) -> Outputs:
        folder = plan.folder(run, arm, seed)
        try:
            return np.load(folder / TEST_LOGITS)[known]
        except (ValueError, EOFError, IndexError) as error:
            raise InputError(f"{folder} is damaged ({error}). Delete it, and it is trained again.") from error

    rows = plan.tested[known]
    tested = store.scans.assign(site=plan.site_of).iloc[rows].assign(code=labels.codes(rows))
    classes = len(labels.target.class_names)
    sets = open_test_sets(tested, classes, plan.ordered, spec.study.resamples, spec.seed)
    return Scores(sets, {arm: [logits(arm, seed) for seed in plan.seeds] for arm in plan.arms}, spec.seed)


def _choices(plan: StudyPlan) -> dict[str, str]:
    """Returns the metric by which each site's own labels let it choose an epoch."""
    labels, choices = plan.arms[-1].trained_on, {}
    truth = plan.tasks[labels].labels
    for site in plan.sites[labels]:
        _, validation = plan.rows(labels, [site])
        blank = np.zeros_like(truth.targets[validation])  # the metric depends on the labels alone
        choices[site] = truth.site_score(validation, blank).metric if len(validation) else "last"
    return choices


def _curves(run: Run, plan: StudyPlan) -> pd.DataFrame:
    """Central and local epochs count as the rounds that a federation would have taken by then."""
    curves = []
    for arm, seed in product(plan.arms, plan.seeds):
        log = Run(plan.folder(run, arm, seed)).metrics
        rounds = log["round"] * plan.spec.rounds / len(log)
        drawn = log.filter(regex=r"^(loss|validation_\w+|bytes_sent|skipped)$")
        curves.append(
            pd.DataFrame({**arm._asdict(), "seed": seed, "round": rounds})
            .join(drawn if arm.training == "federated" else drawn.drop(columns="bytes_sent"))
            .assign(sites_left_out=log.filter(regex=r"/left_out$").sum(axis=1).astype(int))
        )
    return pd.concat(curves, ignore_index=True)
