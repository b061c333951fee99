"""Writes a study's tables: the scores of its trained models, and what each site holds."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from octjax import metrics
from octjax.common.drawing import inline_png
from octjax.errors import InputError
from octjax.evaluation.scoring.flow import describe_cohort
from octjax.evaluation.scoring.scorer import FEWEST_TO_SHOW
from octjax.federation.study.arms import Arm
from octjax.federation.study.plan import TEST_LOGITS, StudyPlan
from octjax.federation.study.scores import score_study
from octjax.federation.study.significance import correlations, seed_tests
from octjax.storage.run import Run
from octjax.storage.splits import SPLITS
from octjax.storage.store import Store
from octjax.storage.summary import INSIDE, OverlapCheck, Study, Summary
from octjax.targets.base import Outputs
from octjax.targets.kinds import Labels
from octjax.targets.segmentation.masks import VESSEL_FRACTION

SAMPLE_SITES, SAMPLE_CLASSES, SAMPLE_SIZE = 8, 4, 200


def write_results(run: Run, plan: StudyPlan, leakage: list[OverlapCheck]) -> None:
    store, labels = plan.reference.store, {name: task.labels for name, task in plan.tasks.items()}
    scores = _scores(run, plan)
    local = scores["results"].query("training == 'local' and scope == 'pooled' and metric == 'kappa'")
    first = plan.reference.first_scans(np.arange(len(store)))
    sites = site_table(store, plan.site_of, labels, plan.ordered, first)
    sites["chooses_by"] = sites["site"].map(_choices(plan))
    sites["local_kappa"] = sites["site"].map(local.set_index("trained_at")["value"])
    private = [arm for arm in plan.arms if arm.training == "private"]
    study = Study(
        classes=list(labels["reference"].target.class_names),
        ordered=plan.ordered,
        unit=plan.spec.unit,
        labels={name: one.task.label for name, one in labels.items()},
        excluded={name: one.excluded for name, one in labels.items()},
        margin=plan.spec.study.margin,  # A rerun changes the run's record before its tables.
        origin=plan.reference.initial.origin,
        privacy=[plan.simulation(arm, plan.spec.seed).record()["guarantee"] for arm in private],
        maps=describe_maps(store, plan.site_of, labels["reference"]),
    )
    Summary(cohorts={INSIDE: describe_cohort(INSIDE, store)}, leakage=leakage, study=study).write(run)
    tests = seed_tests(scores["repeats"].query("training != 'private'"))
    tables = {"sites": sites, "tests": tests, "correlations": correlations(sites)}
    (run.path / "privacy.csv").unlink(missing_ok=True)  # The list of ε may have been emptied.
    for name, table in (tables | {"curves": _curves(run, plan)} | scores).items():
        run.write_table(name, table)


def _scores(run: Run, plan: StudyPlan) -> dict[str, pd.DataFrame]:
    spec, store, labels = plan.spec, plan.reference.store, plan.reference.labels
    first = plan.reference.first_scans(plan.tested)
    known = labels.known[first]

    def logits(arm: Arm, seed: int) -> Outputs:
        folder = plan.folder(run, arm, seed)
        try:
            return np.load(folder / TEST_LOGITS)[known]
        except (ValueError, EOFError, IndexError) as error:
            raise InputError(
                f"{folder} is damaged ({error}). Delete it, and it is trained again.", "damaged-run"
            ) from error

    rows = first[known]
    tested = store.scans.assign(site=plan.site_of).iloc[rows].assign(code=labels.codes(rows))
    tested["scans"] = np.bincount(plan.reference.examples(plan.tested).index)[known]
    outputs = {arm: [logits(arm, seed) for seed in plan.seeds] for arm in plan.arms}
    return score_study(tested, outputs, plan.ordered, spec.study.resamples, spec.seed, spec.study.margin)


def _choices(plan: StudyPlan) -> dict[str, str]:
    """Returns the metric by which each site's own labels let it choose an epoch."""
    labels, choices = plan.arms[-1].trained_on, {}
    truth = plan.tasks[labels].labels
    for site in plan.sites[labels]:
        validation = plan.tasks[labels].first_scans(plan.rows(labels, [site])[1])
        chooses = len(validation) and not plan.spec.sums_gradients
        blank = np.zeros_like(truth.targets[validation])  # the metric depends on the labels alone
        choices[site] = truth.site_score(validation, blank).metric if chooses else "last"
    return choices


def _curves(run: Run, plan: StudyPlan) -> pd.DataFrame:
    """Central and local epochs count as the rounds that a federation would have taken by then."""
    curves = []
    for arm, seed in product((arm for arm in plan.arms if arm.training != "private"), plan.seeds):
        log = Run(plan.folder(run, arm, seed)).metrics
        rounds = log["round"] * plan.spec.rounds / len(log)
        drawn = log.filter(regex=r"^(loss|validation_\w+|bytes_sent|skipped)$")
        curves.append(
            pd.DataFrame({**arm._asdict(), "seed": seed, "round": rounds})
            .join(drawn if arm.training == "federated" else drawn.drop(columns="bytes_sent"))
            .assign(sites_left_out=log.filter(regex=r"/left_out$").sum(axis=1).astype(int))
        )
    return pd.concat(curves, ignore_index=True)


def site_table(
    store: Store,
    site_of: pd.Series,
    labels: Mapping[str, Labels],
    ordered: bool,
    first: np.ndarray | None = None,
) -> pd.DataFrame:
    """Returns a row for each site. In the "reference" and "clinical" labels, the last grade is positive.

    The two labels' agreement counts only the `first` scan of each unit.
    """
    everything = np.arange(len(store))
    graded = np.isin(everything, everything if first is None else first)
    codes = {name: np.where(one.known, _codes(one, everything), -1) for name, one in labels.items()}
    last, split = len(labels["reference"].target.class_names) - 1, store.scans["split"].to_numpy()
    learnable = codes.get("clinical", codes["reference"]) >= 0
    table = []
    for site in sorted(set(site_of)):
        held = site_of.eq(site).to_numpy()
        row = {"site": site, "scans": held.sum(), "patients": store.scans["patient_id"][held].nunique()}
        for name in SPLITS:
            usable = codes["reference"] >= 0 if name == "test" else learnable
            row[f"{name}_scans"] = np.sum(held & usable & (split == name))
        if ordered and row["patients"] >= FEWEST_TO_SHOW:
            row |= {f"positive_{name}": np.sum(held & (one == last)) for name, one in codes.items()}
            row["positive_train_scans"] = np.sum(held & (codes["reference"] == last) & (split == "train"))
        if "clinical" in codes:
            both = [one[held & graded & learnable & (codes["reference"] >= 0)] for one in codes.values()]
            row["label_agreement"] = metrics.kappa(both[0], both[1], np.ones((len(both[0]), 1)), ordered)[0]
        table.append(row)
    return pd.DataFrame(table)


def describe_maps(store: Store, site_of: pd.Series, reference: Labels) -> dict[str, Any] | None:
    """Returns the spread of each site's vessel fraction, and an arbitrary training map of each class."""
    fraction = store.scans.get(VESSEL_FRACTION)  # the column by which maps are known
    if fraction is None or not pd.api.types.is_numeric_dtype(fraction) or fraction.isna().all():
        return None
    known = fraction.notna()
    spread = fraction[known].groupby(site_of[known]).quantile([0.05, 0.25, 0.5, 0.75, 0.95])
    rows = np.flatnonzero(reference.known & (store.scans["split"] == "train"))
    scans = pd.DataFrame({"row": rows, "site": site_of.iloc[rows], "code": reference.codes(rows)})
    by_pixels = scans.iloc[np.argsort(store.scans["pixel_hash"].to_numpy(str)[rows])]
    chosen = by_pixels.groupby(["site", "code"])["row"].first()
    classes = list(enumerate(reference.target.class_names))[-SAMPLE_CLASSES:]
    return {
        "fractions": {site: spread[site].tolist() for site in sorted(set(site_of[known]))},
        "samples": {
            site: {
                name: inline_png(store.images[chosen[site, code]], SAMPLE_SIZE)
                if (site, code) in chosen
                else None
                for code, name in classes
            }
            for site in sorted(set(scans["site"]))[:SAMPLE_SITES]
        },
    }


def _codes(labels: Labels, rows: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # of the scans without a label
        return labels.codes(rows)
