import numpy as np
import pandas as pd
import pytest

from octjax.errors import InputError
from octjax.federation.core.partition import dirichlet_sites, iid_sites

SIZES = np.array([911, 328, 61, 727, 248, 1344, 1626])


@pytest.fixture(scope="module")
def scans():
    rng = np.random.default_rng(0)
    groups = pd.DataFrame({"group_id": [f"g{n}" for n in range(3_000)], "label": rng.choice([*"xyz"], 3_000)})
    groups["split"] = rng.choice(["train", "val", "test"], 3_000)
    return groups.loc[groups.index.repeat(rng.integers(1, 5, 3_000))].reset_index(drop=True)


@pytest.fixture(params=["iid", "dirichlet"])
def deal(request):
    if request.param == "iid":
        return lambda scans, seed: iid_sites(scans, SIZES, seed)
    return lambda scans, seed: dirichlet_sites(scans, SIZES, seed, "label", 0.5)


def test_a_patient_has_one_site_which_the_seed_decides_and_not_the_order(scans, deal):
    sites = deal(scans, 0)
    assert sites.groupby(scans["group_id"]).nunique().max() == 1
    assert deal(scans.sample(frac=1, random_state=0), 0).sort_index().equals(sites)
    assert (deal(scans, 1) != sites).mean() > 0.5


def test_iid_sites_get_their_share_of_every_split(scans):
    counts = pd.crosstab(scans["split"], iid_sites(scans, SIZES, 0))
    assert list(counts) == [*"ABCDEFG"]
    assert np.abs(counts - np.outer(counts.sum(axis=1), SIZES / SIZES.sum())).max(axis=None) <= 4


def test_the_classes_shares_vary_as_a_dirichlets_do(scans):
    shares = [
        pd.crosstab(scans["label"], dirichlet_sites(scans, [1] * 4, seed, "label", 0.5), normalize="index")
        for seed in range(30)
    ]
    assert pd.concat(shares).fillna(0).to_numpy().var() == pytest.approx(0.25 * 0.75 / (4 * 0.5 + 1), rel=0.2)


def test_a_dirichlet_partition_needs_a_label(scans):
    with pytest.raises(InputError, match="skew_label=COLUMN, with one of: label"):
        dirichlet_sites(scans, [1, 1], 0, "", 0.5)
