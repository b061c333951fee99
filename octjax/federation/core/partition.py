"""Which site each scan belongs to: the store's own, or a seeded partition of its patients."""

import hashlib
from collections.abc import Sequence
from string import ascii_uppercase

import numpy as np
import pandas as pd

from octjax.errors import BadConfig, InputError, some, warn
from octjax.storage.roles import label_choices
from octjax.storage.splits import strata
from octjax.storage.store import Store
from octjax.training.config.specs import TrainingSpec


def assign_sites(spec: TrainingSpec, store: Store, label: str) -> pd.Series:
    config = spec.federated
    if config.partition == "site":
        return given_sites(store)
    if config.partition == "iid":
        site_of = iid_sites(store.scans, config.shares, spec.seed)
    else:
        label = config.skew_label or label
        site_of = dirichlet_sites(store.scans, config.shares, spec.seed, label, config.alpha)
    if (count := site_of.nunique()) < len(config.shares):
        warn(
            f"Only {count} of the {len(config.shares)} made-up sites were dealt any patient.", "few-patients"
        )
    return site_of


def given_sites(store: Store) -> pd.Series:
    sites = store.scans["site"]
    if blank := list(store.scans["path"][sites.isna()]):
        which = "no scan has a site" if len(blank) == len(store) else f"{some(blank)} have no site"
        raise InputError(
            f"{store.path}: {which}. Give every row of the manifest a `site` and prepare it again, or make "
            "sites up with --config.federation.partition=iid or dirichlet.",
            "no-site",
        )
    return sites


def iid_sites(scans: pd.DataFrame, shares: Sequence[float], seed: int) -> pd.Series:
    """Deals whole groups of patients to sites A, B, ..., which get these shares of each split's scans."""
    return _deal(scans, pd.Series(0, scans["group_id"].unique()), np.array([shares]), seed)


def dirichlet_sites(
    scans: pd.DataFrame, shares: Sequence[float], seed: int, label: str, alpha: float
) -> pd.Series:
    """Each class has shares of its own, from a Dirichlet distribution whose mean parameter is `alpha`.

    A group of patients goes with its rarest class. A measurement's classes are its quartiles.
    """
    if label not in (known := label_choices(scans)):
        raise BadConfig(
            f"A Dirichlet partition deals the classes of a label unevenly, but {label!r} is none. Pass "
            f"--config.federation.skew_label=COLUMN, with one of: {', '.join(known) or 'no label is there'}."
        )
    classes = strata(scans, label)
    concentration = alpha * np.divide(shares, np.mean(shares))
    by_class = np.random.default_rng(seed).dirichlet(concentration, classes.max() + 1)
    return _deal(scans, classes, by_class, seed)


def _deal(scans: pd.DataFrame, classes: pd.Series, shares: np.ndarray, seed: int) -> pd.Series:
    """Lines the groups of each class and split up by lot, and cuts the line at that class's shares."""
    groups = scans.groupby("group_id")["split"].agg(split="min", size="size").assign(code=classes)
    lots = [hashlib.sha256(f"site:{seed}:{name}".encode()).hexdigest() for name in groups.index]
    groups = groups.iloc[np.argsort(lots)]
    line = groups.groupby(["code", "split"])["size"]
    middle = (line.cumsum() - groups["size"] / 2) / line.transform("sum")
    cuts = (shares.cumsum(axis=1) / shares.sum(axis=1, keepdims=True))[groups["code"], :-1]
    site = (middle.to_numpy()[:, None] > cuts).sum(axis=1)
    return scans["group_id"].map(pd.Series(_names(shares.shape[1])[site], groups.index))


def _names(count: int) -> np.ndarray:
    numbered = [f"{number:0{len(str(count))}}" for number in range(1, count + 1)]
    return np.array(list(ascii_uppercase[:count]) if count <= len(ascii_uppercase) else numbered)
