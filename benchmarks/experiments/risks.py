"""Are the risks of `COLUMN@DAYS` and `COLUMN@time` right? On simulated eyes whose hazard is known.

    python benchmarks/experiments/risks.py --json benchmarks/results/risks.json

Each cohort goes through `octjax.evaluate` with the default config, on ready features and with all labels.
A figure is the mean risk of the tested scans over all cohorts, as a share of their true mean risk.
"""

import argparse
import json
import logging
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import octjax
from octjax.storage.options import StoreOptions
from octjax.storage.roles import DAYS_PER_UNIT, DAYS_PER_YEAR
from octjax.storage.store import Store
from octjax.storage.store_record import StoreRecord

HORIZONS, MONTH, FEATURES = (183, 365, 730), DAYS_PER_UNIT["month"], 4
JITTER_DAYS = 10


@dataclass(frozen=True)
class Scenario:
    months: tuple[int, int] | None
    """Each gap between visits is drawn from this range. None is an event whose day is known."""
    death: float = 0.0
    """The yearly hazard of death, for an eye of median risk."""
    growth: float = 0.0
    """By which the log of the hazard rises in a year."""
    every_scan: bool = False
    """Whether later visits are forecast from too. Their scans are in the store either way."""
    years: tuple[float, float] = (0, 4)
    """Follow-up ends by chance alone, at any time in this range."""
    column: bool = False
    """Whether the store has first scans alone, and a column with the last visit free of the event."""


SCENARIOS = {
    "exact days": Scenario(None),
    "visits every month": Scenario((1, 1)),
    "visits 6 to 8 months apart": Scenario((6, 8)),
    "visits every 12 months": Scenario((12, 12)),
    "visits 1 to 13 months apart": Scenario((1, 13)),
    "the same, from every scan": Scenario((1, 13), every_scan=True),
    "the same, by a column": Scenario((1, 13), column=True),
    "the same, with a rising hazard": Scenario((1, 13), growth=0.5),
    "the same, with death": Scenario((1, 13), death=0.2),
    "exact days, with death": Scenario(None, death=0.2),
    "visits every 13 months, with death": Scenario((13, 13), death=0.2),
    "a trial of 2.5 years, every scan, rising hazard": Scenario((3, 3), 0, 0.5, True, (2.5, 2.5)),
}


def true_risk(hazard: np.ndarray, death: np.ndarray, growth: float, days: float) -> np.ndarray:
    """Integrates hazard × survival by the midpoint rule."""
    step = days / DAYS_PER_YEAR / 200
    years = step * (np.arange(200) + 0.5)
    summed = np.expm1(growth * years) / growth if growth else years
    rates = hazard[:, None] * np.exp(growth * years)
    return step * (rates * np.exp(-hazard[:, None] * summed - death[:, None] * years)).sum(axis=1)


def simulate(scenario: Scenario, eyes: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Returns the scans and their features. The first feature gives the hazard on the day of the scan."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(eyes, FEATURES))
    hazard, death = 0.3 * np.exp(0.8 * features[:, 0]), scenario.death * np.exp(0.3 * features[:, :2].sum(1))
    onset = rng.exponential(1 / hazard)
    onset = DAYS_PER_YEAR * (
        np.log1p(scenario.growth * onset) / scenario.growth if scenario.growth else onset
    )
    dies = DAYS_PER_YEAR * rng.exponential(size=eyes) / death.clip(1e-12)
    leaves = DAYS_PER_YEAR * rng.uniform(*scenario.years, eyes)
    if scenario.months:
        gaps = (
            MONTH * rng.uniform(*scenario.months, (eyes, 70)) + rng.uniform(-1, 1, (eyes, 70)) * JITTER_DAYS
        )
        visits = np.pad(gaps.cumsum(axis=1).round(), ((0, 0), (1, 0)))
        visits[visits > np.minimum(leaves, dies)[:, None]] = np.nan
        found = np.fmin.reduce(np.where(visits >= onset[:, None], visits, np.nan), axis=1)
        visits[visits > found[:, None]] = np.nan
        end, free = (np.nanmax(x, axis=1) for x in (visits, np.where(visits < onset[:, None], visits, 0)))
    else:
        end = np.ceil(np.minimum(np.minimum(leaves, dies), onset))
        visits, found, free = (
            np.zeros((eyes, 1)),
            np.where(onset < np.minimum(leaves, dies), end, np.nan),
            end,
        )
    eye, visit = np.nonzero(~np.isnan(visits[:, : 1 if scenario.column else None]))
    died = np.where((dies < leaves) & np.isnan(found), np.ceil(dies), np.nan)
    of_eyes = {"conversion": found, "follow_up_end": end, "last_free": free, "death": died}
    risen = scenario.growth * visits[eye, visit] / DAYS_PER_YEAR
    features, now = features[eye], hazard[eye] * np.exp(risen)
    features[:, 0] += risen / 0.8
    ids, paths = eye.astype(str), [f"{one}-{number}" for one, number in zip(eye, visit, strict=True)]
    scans = pd.DataFrame(
        {"path": paths, "pixel_hash": paths, "source_hash": paths, "patient_id": ids, "group_id": ids}
        | {"eye": "R", "day": visits[eye, visit], "slice": 0, "site": "A"}
        | {"split": np.array(["train", "train", "val", "test"])[eye % 4]}
        | {"visit": np.where(visit == 0, "first", "later")}
        | {name: values[eye] for name, values in of_eyes.items()}
        | {f"true {days}": true_risk(now, death[eye], scenario.growth, days) for days in HORIZONS}
    )
    # Unlabelled scans round the size up, so that cohorts share their compilations.
    spare = [f"spare {number}" for number in range(-len(scans) % 2_000)]
    names = dict.fromkeys(("path", "pixel_hash", "source_hash", "patient_id", "group_id"), spare)
    scans = pd.concat([scans, pd.DataFrame(names, dtype="str").assign(split="test")], ignore_index=True)
    return scans, np.pad(features.astype(np.float32), ((0, len(spare)), (0, 0)))


def as_store(scans: pd.DataFrame) -> Store:
    options = StoreOptions(size=(8, 8))
    record = StoreRecord(cohort="simulated", fingerprint="simulated", time="day", options=options)
    return Store(
        Path("simulated"), scans, np.broadcast_to(np.uint8(0), (len(scans), 8, 8, 1)), None, None, record
    )


def evaluate(scenario: Scenario, eyes: int, seed: int, protocol: str | None) -> list[dict[str, object]]:
    scans, features = simulate(scenario, eyes, seed)
    outcome = {"protocol": protocol, "competing_label": "death" if scenario.death else None}
    outcome |= {"last_free_label": "last_free" if scenario.column else None}
    outcome |= (
        {} if scenario.every_scan else {"at_risk_label": "visit", "at_risk": "first", "left_stage": "free"}
    )
    settings = {"subsets.sizes": (), "subsets.seeds": 1, "resamples": 2}
    config = octjax.load_config(
        "label_efficiency", settings | {f"outcome.{k}": x for k, x in outcome.items()}
    )
    windows, time = (
        [f"conversion@{days}" for days in HORIZONS],
        f"conversion@time:{','.join(map(str, HORIZONS))}",
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple("octjax.commands.evaluate", write_report=mock.DEFAULT, save_labels=mock.DEFAULT),
    ):
        np.savez(file := Path(folder) / "x.npz", features=features, path=scans["path"].to_numpy(str))
        run = octjax.evaluate(
            config, as_store(scans), Path(folder) / "run", encoders={"x": file}, label=[*windows, time]
        )
        predicted = pd.read_csv(run.path / "predictions.csv", dtype={"path": str}, low_memory=False)
        scores = run.results.set_index(["task", "metric"])["value"]
    rows = []
    for days, window in zip(HORIZONS, windows, strict=True):
        for label, task, column, at in (
            ("@DAYS", window, "risk", ""),
            ("@time", time, f"risk by {days} days", f"@{days}"),
        ):
            own = predicted[predicted["task"] == task]
            risk, truth = (
                own[column].to_numpy(),
                scans.set_index("path")[f"true {days}"][own["path"]].to_numpy(),
            )
            rows.append(
                {"label": label, "days": days, "risk": risk.mean(), "true_risk": truth.mean()}
                | {
                    "brier": scores[task, f"brier{at}"],
                    "true_brier": (truth - 2 * truth * risk + risk**2).mean(),
                }
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cohorts", type=int, default=20)
    parser.add_argument("--eyes", type=int, default=6_000)
    parser.add_argument("--scenarios", nargs="+", default=list(SCENARIOS), choices=list(SCENARIOS))
    parser.add_argument("--protocol", choices=["emre"])
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    warnings.simplefilter("ignore", octjax.errors.OctjaxWarning)
    logging.disable(logging.INFO)
    tables = []
    for name in args.scenarios:
        rows = [
            x
            for seed in range(args.cohorts)
            for x in evaluate(SCENARIOS[name], args.eyes, seed, args.protocol)
        ]
        found = (
            pd.DataFrame(rows).assign(ratio=lambda x: x["risk"] / x["true_risk"]).groupby(["label", "days"])
        )
        means = found.mean()
        table = means.assign(ratio=means["risk"] / means["true_risk"], standard_error=found["ratio"].sem())
        tables.append(table.assign(brier_ratio=means["brier"] / means["true_brier"]).round(4).reset_index())
        print(name, tables[-1].to_string(index=False), sep="\n", flush=True)
    if args.json:
        found = {name: table.to_dict("records") for name, table in zip(args.scenarios, tables, strict=True)}
        settings = {"simulated": True, "cohorts": args.cohorts, "eyes": args.eyes, "protocol": args.protocol}
        args.json.write_text(json.dumps(settings | {"scenarios": found}, indent=2) + "\n")


if __name__ == "__main__":
    main()
