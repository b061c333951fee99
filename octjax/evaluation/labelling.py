"""Spends a grader's time well: which scans to label next, and which labels to look at again."""

import numpy as np
from jaxtyping import Float, Int
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import normalize

from octjax.inference.reference import Features
from octjax.training.tasks.subsets import Rows

COMPONENTS, MOST_CLUSTERED = 48, 20_000
LENGTH = 10**0.5
"""Of the features that a logistic regression takes, which suits scikit-learn's default penalty."""
FOLDS, DEALS, ROUNDS = 5, 2, 2
Codes = Int[np.ndarray, " scans"]


def directions(features: Features) -> Features:
    return LENGTH * normalize(features - features.mean(axis=0))


def choose(
    features: Features, patients: Codes, count: int, seed: int, doubt: np.ndarray | None = None
) -> Rows:
    """Returns the scans at the centres of `count` clusters, each of another patient.

    The clusters gather where there is more `doubt`, as in Prabhu et al.'s CLUE.
    """
    rng = np.random.default_rng(seed)
    sample = rng.permutation(len(features))[: max(MOST_CLUSTERED, count)]
    reduction = PCA(min(COMPONENTS, *features[sample].shape), random_state=seed).fit(features[sample])
    reduced = normalize(reduction.transform(features))
    weights = None if doubt is None else doubt[sample] + 1e-9
    clusters = KMeans(count, n_init=3, random_state=seed).fit(reduced[sample], sample_weight=weights)
    chosen, taken = [], np.zeros(len(features), bool)
    # Small clusters have the fewest patients to choose from, so they go first.
    for centre in clusters.cluster_centers_[np.bincount(clusters.labels_, minlength=count).argsort()]:
        chosen.append(row := np.where(taken, -np.inf, reduced @ centre).argmax())
        taken |= patients == patients[row]
    return np.array(chosen)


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


def chances_out_of_fold(features: Features, classes: Codes, groups: Codes, seed: int) -> np.ndarray:
    """Returns each class's probability by probes that never saw the scan's patient.

    The second round does not learn from the labels that the first found least likely.
    """
    rows, kept = np.arange(len(classes)), np.ones(len(classes), bool)
    for _ in range(ROUNDS):
        chances = np.zeros((len(classes), classes.max() + 1))
        for train, test in _folds(groups, seed):
            if len(found := np.unique(classes[train := train[kept[train]]])) < 2:
                chances[np.ix_(test, found)] += 1 / DEALS
                continue
            probe = LogisticRegression(max_iter=500).fit(features[train], classes[train])
            chances[np.ix_(test, found)] += probe.predict_proba(features[test]) / DEALS
        # A rare class is never likely, so each label is set against the usual chance of its own class.
        own = chances[rows, classes]
        kept = own >= (np.bincount(classes, own) / np.maximum(np.bincount(classes), 1))[classes] / 4
    return chances


def values_out_of_fold(features: Features, values: np.ndarray, groups: Codes, seed: int) -> np.ndarray:
    found, clipped = np.zeros(len(values)), values.clip(*np.percentile(values, [1, 99]))
    for train, test in _folds(groups, seed):
        found[test] += (
            RidgeCV(np.logspace(-1, 3, 5)).fit(features[train], clipped[train]).predict(features[test])
        )
    return found / DEALS


def _folds(groups: Codes, seed: int) -> list[tuple[Rows, Rows]]:
    names = [
        np.random.default_rng([seed, deal]).permutation(groups.max() + 1)[groups] for deal in range(DEALS)
    ]
    return [fold for deal in names for fold in GroupKFold(FOLDS).split(deal, groups=deal)]
