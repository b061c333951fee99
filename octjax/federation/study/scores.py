"""Every model of a study on each site's test scans and on all together, and the paired differences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from octjax import metrics
from octjax.evaluation.scoring.scorer import (
    EVERYONE,
    FEWEST_TO_SHOW,
    Group,
    by_metric,
    mean_over,
    ordered_by,
    score,
    subtract,
)
from octjax.federation.study.arms import Arm
from octjax.statistics import Draws, Estimate, with_a_guess
from octjax.targets.base import Outputs
from octjax.targets.labels.classification import log_probabilities

FEWEST_PATIENTS = 5  # on either side; a bootstrap over fewer says nothing of other patients
_KEYS = [*Arm._fields, "scope", "site", "metric"]
_COUNTS = ["test_scans", "test_patients", "positive_patients", "negative_patients"]


def score_study(
    tested: pd.DataFrame,
    outputs: Mapping[Arm, Sequence[Outputs]],
    ordered: bool,
    resamples: int,
    seed: int,
    margin: float,
) -> dict[str, pd.DataFrame]:
    """Returns the tables of repeats, differences, results and any cost of privacy, by name.

    `tested` has each scan's `site`, `patient_id` and reference `code`, or each unit's with its number of
    `scans`. `outputs` has an arm's logits for those, once for each seed.
    """
    codes, classes = tested["code"].to_numpy(), max(next(iter(outputs.values()))[0].shape[1], 2)
    pooled, *sites = _groups(tested, classes, ordered, resamples, seed)
    mean = replace(pooled, columns={**pooled.columns, "scope": "mean of sites"})

    def score_model(logits: Outputs) -> pd.DataFrame:
        found = {group: grading_scores(codes, logits, ordered, group) for group in (pooled, *sites)}
        # An undefined score, as at a site with no positive scan, stays out of the mean.
        by_site = {name: np.ma.masked_invalid([found[x][name] for x in sites]) for name in found[pooled]}
        found[mean] = {name: draws.mean(axis=0).filled(np.nan) for name, draws in by_site.items()}
        return score(lambda group: by_metric(found[group]), found)

    tables = [
        score_model(logits).assign(**arm._asdict(), seed=number)
        for arm, by_seed in outputs.items()
        for number, logits in enumerate(by_seed, seed)
    ]
    repeats = ordered_by(pd.concat(tables, ignore_index=True), ["model", "metric", "scope", "site"])
    spread = repeats.groupby(_KEYS, sort=False, as_index=False)["value"].agg(sd="std", seeds="size")
    results = mean_over(repeats, "seed", _KEYS, [seed, 1]).merge(spread)
    found = {
        "repeats": repeats[[*_KEYS, "seed", "value"]],
        "differences": _differences(results, "federated", "central", margin),
        "results": results[[*_KEYS, *Estimate._fields, "sd", "seeds", *_COUNTS]],
    }
    if any(arm.training == "private" for arm in outputs):
        return {"privacy": _differences(results, "private", "federated", margin)} | found
    return found


def grading_scores(codes: np.ndarray, logits: Outputs, ordered: bool, group: Group) -> dict[str, Draws]:
    """Returns kappa, and the AUROC of the last grade or, without an order, the mean over classes."""
    codes, chances, weights = codes[group.members], log_probabilities(logits[group.members]), group.weights
    positive = _positive(codes, group.patients, chances.shape[1], ordered)
    if ordered:  # by the log of the odds, as a chance near 1 rounds to 1 and ties
        auroc = metrics.auroc(
            positive, chances[:, -1] - np.logaddexp.reduce(chances[:, :-1], axis=1), weights
        )
    else:
        auroc = metrics.one_against_rest(metrics.auroc, codes, chances, weights)
    kappa = metrics.kappa(codes, chances.argmax(axis=1), weights, linear=ordered)
    rare = min(positive, ~positive, key=np.sum)
    auroc = with_a_guess(auroc, 0.5, group.patients[rare], weights[rare])
    return {"auroc": auroc, "kappa": with_a_guess(kappa, 0, group.patients, weights)}


def verdict(difference: Estimate, margin: float, fewest_patients: float) -> str:
    """Returns what the interval shows. "level" means equivalent, for which covering 0 is not enough."""
    if not fewest_patients >= FEWEST_PATIENTS:
        return "inconclusive"
    if -margin < difference.low and difference.high < margin:
        return "level"
    if difference.low > 0:
        return "better"
    if difference.high < 0:
        return "worse"
    return "no worse" if difference.low > -margin else "inconclusive"


def _groups(tested: pd.DataFrame, classes: int, ordered: bool, resamples: int, seed: int) -> Iterator[Group]:
    """Yields all the test scans together, and then each site's."""
    for number, site in enumerate(["", *sorted(set(tested["site"]))]):
        members = tested["site"].eq(site).to_numpy() if number else EVERYONE
        group = Group.of(tested["patient_id"].to_numpy(), resamples, seed + number, members)
        patients = group.patients
        positive = _positive(tested["code"].to_numpy()[members], patients, classes, ordered)
        withheld = len(patients) < len(tested) and len(set(patients)) < FEWEST_TO_SHOW
        sides = [np.nan if withheld else len(set(patients[side])) for side in (positive, ~positive)]
        scans = tested["scans"].to_numpy()[members].sum() if "scans" in tested else len(patients)
        counts = dict(zip(_COUNTS, [scans, len(set(patients)), *sides], strict=True))
        columns = {"scope": "site" if number else "pooled", "site": site, **counts}
        yield replace(group, columns=columns, withheld=withheld)


def _positive(codes: np.ndarray, patients: np.ndarray, classes: int, ordered: bool) -> np.ndarray:
    """Returns which scans have the last grade or, without an order, the class with the fewest patients."""
    return codes == (classes - 1 if ordered else pd.Series(patients).groupby(codes).nunique().idxmin())


def _differences(results: pd.DataFrame, training: str, versus: str, margin: float) -> pd.DataFrame:
    """Returns the models of one way of `training` minus another's and minus local, on the sites' labels.

    At a site, the local model is its own. On the pooled scans, it is each in turn.
    """
    rows = results[results["trained_on"] == results["trained_on"].iloc[-1]].query("scope != 'mean of sites'")
    keys, found = ["scope", "site", "model", "versus", "training", "metric"], ["difference", "low", "high"]
    others = rows.query(
        "training == @versus or training == 'local' and (scope == 'pooled' or trained_at == site)"
    )
    models = rows.query("training == @training")[["scope", "site", "model", "metric", "draws", *_COUNTS]]
    others = others[["scope", "site", "model", "training", "metric", "draws"]].rename(
        columns={"model": "versus"}
    )
    pairs = ordered_by(subtract(models, others, found), ["scope", "site", "versus", "model"])
    fewest = pairs[_COUNTS[2:]].min(axis=1)
    verdicts = [
        verdict(Estimate(*x), margin, n) for x, n in zip(pairs[found].to_numpy(), fewest, strict=True)
    ]
    return pairs.assign(verdict=verdicts)[[*keys, *found, "verdict", *_COUNTS]]
