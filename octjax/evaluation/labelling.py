"""Spends a grader's time well: which scans to label next, and which labels to look at again."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.preprocessing import normalize

from octjax.evaluation.probes.unlabelled import means_by
from octjax.inference.reference import Features
from octjax.targets.kinds import Labels
from octjax.training.tasks.subsets import Rows, deal_folds

COMPONENTS, MOST_CLUSTERED = 24, 20_000
LENGTH = 10**0.5
"""Of the features that a logistic regression takes, which suits scikit-learn's default penalty."""
FOLDS, DEALS, ROUNDS = 5, 2, 2
Codes = Int[np.ndarray, " scans"]
Folds = list[tuple[Rows, Rows]]


def directions(features: Features) -> Features:
    return LENGTH * normalize(features - features.mean(axis=0))


def choose(
    features: Features, patients: Codes, count: int, seed: int, doubt: np.ndarray | None = None
) -> Rows:
    """Returns the scans at the centres of `count` clusters, each of another patient.

    Each patient weighs the same, and the clusters gather where there is more `doubt`, as in Prabhu et al.'s
    CLUE.
    """
    rng = np.random.default_rng(seed)
    sample = rng.permutation(len(features))[: max(MOST_CLUSTERED, count)]
    reduction = PCA(min(COMPONENTS, *features[sample].shape), random_state=seed).fit(features[sample])
    reduced = reduction.transform(features)
    # A scan counts as typical only if its patient's other scans are too.
    reduced = normalize(reduced + means_by(patients, reduced))
    weights = (1 if doubt is None else doubt + 1e-9) / np.bincount(patients)[patients]
    chosen, taken = [], np.zeros(len(features), bool)
    for centre in _centres(reduced[sample], weights[sample], count, seed):
        chosen.append(row := np.where(taken, -np.inf, reduced @ centre).argmax())
        taken |= patients == patients[row]
    return np.array(chosen)


def _centres(points: Features, weights: np.ndarray, count: int, seed: int) -> Iterator[np.ndarray]:
    """Yields those of k-means, the smallest cluster's first, as it has the fewest patients to choose from.

    Many scans that look alike, as normal ones do, would get only one. So a fifth of the centres are held
    back, and go to the heaviest clusters as seats go to parties by Sainte-Laguë's rule.
    """
    first = KMeans(count - count // 5, n_init=3, random_state=seed).fit_predict(points, sample_weight=weights)
    sizes, mass = np.bincount(first), np.bincount(first, weights)
    seats = np.minimum(sizes, 1)
    while seats.sum() < count:
        seats[np.where(seats < sizes, mass / (seats + 0.5), -1).argmax()] += 1
    for cluster in filter(seats.item, sizes.argsort()):
        parts = KMeans(seats[cluster], n_init=1, random_state=seed)
        yield from parts.fit(
            points[first == cluster], sample_weight=weights[first == cluster]
        ).cluster_centers_


def doubt_of(features: Features, labelled: Features, classes: Codes | None) -> Float[np.ndarray, " scans"]:
    """Returns how close a probe's two likeliest classes are or, without classes, how new each scan is."""
    if classes is None or len(set(classes)) < 2:
        return np.square(1 - (normalize(features) @ normalize(labelled).T).max(axis=1))
    probe = LogisticRegression(class_weight="balanced", max_iter=500).fit(labelled, classes)
    second, first = np.sort(probe.predict_proba(features))[:, -2:].T
    return (1 - first + second) ** 4


def at_random(patients: Codes, count: int, seed: int) -> Rows:
    """Draws patients evenly, and then one scan of each."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(patients))
    return rng.permutation(order[np.unique(patients[order], return_index=True)[1]])[:count]


def chances_out_of_fold(features: Features, classes: Codes, folds: Folds, eyes: Codes) -> np.ndarray:
    """Returns each class's probability by probes that never saw the scan's patient.

    The second round does not learn from the labels that the first found least likely. The pictures of an
    eye's other scans have a say too, if more labels then agree.
    """
    rows, kept = np.arange(len(classes)), np.ones(len(classes), bool)
    for _ in range(ROUNDS):
        chances = np.zeros((len(classes), classes.max() + 1))
        for train, test in folds:
            if len(found := np.unique(classes[train := train[kept[train]]])) < 2:
                chances[np.ix_(test, found)] += 1 / DEALS
                continue
            probe = LogisticRegression(max_iter=500).fit(features[train], classes[train])
            chances[np.ix_(test, found)] += probe.predict_proba(features[test]) / DEALS
        # A rare class is never likely, so each label is set against the usual chance of its own class.
        own = chances[rows, classes]
        kept = own >= means_by(classes, own[:, None])[:, 0] / 4
    logs = np.log(chances + 1e-9)
    pooled = softmax(logs + means_by(eyes, logs), axis=1)
    return max(chances, pooled, key=lambda found: (found.argmax(axis=1) == classes).sum())


def values_out_of_fold(features: Features, values: np.ndarray, folds: Folds) -> np.ndarray:
    found, clipped = np.zeros(len(values)), values.clip(*np.percentile(values, [1, 99]))
    for train, test in folds:
        found[test] += (
            RidgeCV(np.logspace(-1, 3, 5)).fit(features[train], clipped[train]).predict(features[test])
        )
    return found / DEALS


def audit_folds(labels: Labels, scans: pd.DataFrame, rows: Rows, seed: int) -> Folds:
    """Returns the places among `rows` that each fold of each deal trains on and tests."""
    deals = [deal_folds(labels, scans, rows, FOLDS, seed * DEALS + deal) for deal in range(DEALS)]
    return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for fold in deals for k in range(FOLDS)]
