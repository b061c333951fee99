"""From a study's trained models to its tables and its report."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from octjax.evaluation.protocol import describe_cohort
from octjax.evaluation.scoring import Outputs
from octjax.federation.arms import Arm
from octjax.federation.census import describe_maps, site_table
from octjax.federation.lesson import Findings
from octjax.federation.rounds import Federation
from octjax.federation.scores import Scores, open_test_sets
from octjax.federation.significance import correlations, seed_tests
from octjax.files import whole_file
from octjax.reporting.page import render
from octjax.spreadsheets import as_csv
from octjax.training.run import Run
from octjax.workflows.labelled import Labelled


class Trained(NamedTuple):
    outputs: Outputs
    """For every scan of the test split."""
    log: pd.DataFrame


def write_results(
    run: Run,
    config: ConfigDict,
    lessons: Mapping[str, Labelled],
    site_of: pd.Series,
    ordered: bool,
    federation: Federation,
    trained: Mapping[Arm, Sequence[Trained]],
    overlap: str | None,
) -> None:
    """`federation` is the federated arm that has the local models' labels."""
    store, reference, own = lessons["reference"].store, lessons["reference"].labels, config.study
    in_test = store.scans["split"].eq("test").to_numpy()
    rows = np.flatnonzero(in_test & reference.known)
    tested = store.scans.assign(site=site_of).iloc[rows].assign(code=reference.codes(rows))
    sets = open_test_sets(tested, len(reference.task.class_names), ordered, own.resamples, config.seed)
    outputs = {
        arm: [one.outputs[reference.known[in_test]] for one in models] for arm, models in trained.items()
    }
    scores = Scores(sets, outputs, config.seed)
    results, repeats = scores.results(), scores.repeats()

    local = results.query("training == 'local' and scope == 'pooled' and metric == 'kappa'").set_index(
        "trained_at"
    )
    sites = site_table(store, site_of, {name: lesson.labels for name, lesson in lessons.items()}, ordered)
    sites["chooses_by"] = sites["site"].map(_choices(federation, outputs_width=reference.targets.shape[1]))
    sites["local_kappa"] = sites["site"].map(local["value"])
    summary = {
        "cohort": describe_cohort("test", store),
        "classes": reference.task.class_names,
        "ordered": ordered,
        "labels": {name: lesson.labels.task.label for name, lesson in lessons.items()},
        "excluded": {name: lesson.labels.excluded for name, lesson in lessons.items()},
        "origin": lessons["reference"].start.origin,
        "overlap": overlap,
        "maps": describe_maps(store, site_of, reference),
    }
    tables = {
        "sites.csv": sites,
        "repeats.csv": repeats,
        "differences.csv": scores.differences(own.margin),
        "tests.csv": seed_tests(repeats),
        "correlations.csv": correlations(sites),
        "curves.csv": _curves(trained, config.rounds, config.seed),
        Run.RESULTS: results,
    }
    for name, contents in {
        Run.SUMMARY: json.dumps(summary).encode(),
        **{n: as_csv(t) for n, t in tables.items()},
    }.items():
        with whole_file(run.path / name) as file:
            file.write(contents)
    with whole_file(run.path / Run.REPORT) as file:
        file.write(render([run]).encode())


def _choices(federation: Federation, outputs_width: int) -> dict[str, str]:
    """The measure by which each site chooses an epoch. It follows from the validation labels alone."""
    return {
        site.name: federation.lesson.score(
            Findings(site.validation, np.zeros((len(site.validation), outputs_width)))
        ).metric
        if site.examine
        else "last"
        for site in federation.sites
    }


def _curves(trained: Mapping[Arm, Sequence[Trained]], rounds: int, first_seed: int) -> pd.DataFrame:
    """Central and local epochs count as the rounds that a federation would have taken by then."""
    curves = []
    for arm, models in trained.items():
        for seed, (_, log) in enumerate(models, first_seed):
            own = log.filter(regex=r"^(loss|validation_\w+|bytes_sent|skipped)$")
            curves.append(
                pd.DataFrame({**arm._asdict(), "seed": seed, "round": log["round"] * rounds / len(log)})
                .join(own.drop(columns=[] if arm.training == "federated" else "bytes_sent"))
                .assign(sites_left_out=log.filter(regex=r"/left_out$").sum(axis=1).astype(int))
            )
    return pd.concat(curves, ignore_index=True)
