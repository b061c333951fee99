"""Lu et al.'s tests over seeds and correlations over sites. They ignore how the patients were sampled."""

from itertools import product

import numpy as np
import pandas as pd
from scipy import stats

TEST_COLUMNS = ["test", "model", "versus", "difference", "statistic", "p", "corrected_p"]
CAUSES = ("train_scans", "positive_train_scans", "label_agreement")
FEWEST_SITES = 3


def seed_tests(repeats: pd.DataFrame) -> pd.DataFrame:
    """Returns tests of the pooled AUROC over seeds. With one seed, or no variation, the table is empty."""
    rows = repeats[(repeats["scope"] == "pooled") & (repeats["metric"] == "auroc")]
    values = {model: group["value"].to_numpy() for model, group in rows.groupby("model", sort=False)}
    if not rows.groupby("model")["value"].std().max() > 0:
        return pd.DataFrame(columns=TEST_COLUMNS)
    arms = rows.drop_duplicates("model").set_index("model")
    federated, central, local = (
        list(arms.index[arms["training"] == way]) for way in ("federated", "central", "local")
    )

    def anova(*models: str) -> tuple[float, float]:
        groups = [values[model] for model in models]
        return tuple(stats.f_oneway(*groups)) if any(np.ptp(group) for group in groups) else (np.nan, np.nan)

    def difference(model: str, versus: str) -> float:
        return float(values[model].mean() - values[versus].mean())

    tests = []
    if len(federated) > 1:
        tests.append(("anova", "all federated and central", "", np.nan, *anova(*federated, *central), np.nan))
    for pair in (pairs := list(product(federated, central))):
        statistic, p = anova(*pair)
        tests.append(("anova", *pair, difference(*pair), statistic, p, np.minimum(p * len(pairs), 1)))

    # The last federated and central models have the local models' labels.
    family = [federated[-1], central[-1], *local]
    corrected = stats.tukey_hsd(*(values[model] for model in family)).pvalue
    for pair in product(local, family[:2]):
        p = corrected[family.index(pair[0]), family.index(pair[1])]
        tests.append(("tukey", *pair, difference(*pair), np.nan, np.nan, p))
    return pd.DataFrame(tests, columns=TEST_COLUMNS)


def correlations(sites: pd.DataFrame) -> pd.DataFrame:
    """Correlates each local model's pooled kappa with its site's size, positives and label agreement."""
    rows = []
    for cause in (name for name in CAUSES if name in sites):
        known = sites[[cause, "local_kappa"]].dropna()
        for name, test in (("spearman", stats.spearmanr), ("pearson", stats.pearsonr)):
            defined = len(known) >= FEWEST_SITES and known.nunique().min() > 1
            r, p = test(*known.to_numpy(float).T) if defined else (np.nan, np.nan)
            rows.append((cause, name, r, p, len(known)))
    return pd.DataFrame(rows, columns=["with", "kind", "r", "p", "sites"])
