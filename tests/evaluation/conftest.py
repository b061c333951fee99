"""A clinic's table with features that stand in for an encoder, so that an evaluation takes a second."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import octjax
from octjax.commands import evaluate as workflow
from octjax.errors import OctjaxWarning
from octjax.storage.store import Store

GRADES = ["none", "mild", "severe"]


@dataclass(frozen=True)
class Clinic:
    store: Store
    features: np.ndarray

    def changed(self, **columns):
        return replace(self, store=replace(self.store, scans=self.store.scans.assign(**columns)))


@pytest.fixture(scope="session")
def make_clinic(store):
    """Each patient has two eyes with two slices each. The grade is an eye's, and shows in its features."""

    def make(name, patients):
        rng, patient = np.random.default_rng(patients), np.arange(4 * patients) // 4
        age, eye = rng.normal(70, 8, patients).round()[patient], np.arange(len(patient)) // 2
        severity = (age - 70) / 10 + rng.normal(size=2 * patients)[eye]
        paths, grade = [f"{name}/{n}.png" for n in range(len(patient))], np.digitize(severity, [0, 1])
        ids = [f"{name}{n}" for n in patient]
        scans = pd.DataFrame(
            {"path": paths, "patient_id": ids, "group_id": ids, "pixel_hash": paths, "source_hash": paths}
            | {"eye": np.array(["L", "R"])[eye % 2], "day": 0.0, "slice": np.arange(len(patient)) % 2}
            | {
                "site": "A",
                "note": ids,
                "split": np.array(["train", "train", "val", "test", "test"])[patient % 5],
            }
            | {"stage": np.array(GRADES)[grade], "ill": np.where(grade > 0, "yes", "no")}
            | {"age": age, "sex": rng.choice(["F", "M"], patients)[patient], "thickness": 250 + 30 * severity}
        )
        features = rng.normal(size=(len(patient), 4)) + (severity[:, None] - (age[:, None] - 70) / 20) * 0.6
        images = np.broadcast_to(np.uint8(0), (len(patient), 32, 40))
        record = replace(store.recorded, cohort=name, fingerprint=name, time="day")
        return Clinic(Store(Path(name), scans, images, None, None, record), features)

    return make


@pytest.fixture(scope="session")
def clinic(make_clinic):
    return make_clinic("north", 250)


@pytest.fixture(scope="session")
def evaluate_clinic(tmp_path_factory):
    """Returns the run, and what it warned of. Drawing the report would take most of the time."""

    def evaluate(clinic, outside=(), config=None, **keywords):
        folder, clinics = tmp_path_factory.mktemp("clinic"), [clinic, *outside]
        paths = np.concatenate([one.store.scans["path"].to_numpy(str) for one in clinics])
        np.savez(folder / "x.npz", features=np.concatenate([one.features for one in clinics]), path=paths)
        overrides = {"subsets.sizes": (40, 100), **(config or {})}
        tasks = overrides.pop("tasks", {})
        with (settings := octjax.load_config("label_efficiency:smoke", overrides)).unlocked():
            settings.tasks = tasks
        keywords = {
            "encoders": {"x": folder / "x.npz"},
            "test_store": [one.store for one in outside],
        } | keywords
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", OctjaxWarning)
            patch.setattr(workflow, "write_report", lambda run: None)
            run = octjax.evaluate(settings, clinic.store, folder / "run", **keywords)
        return run, " ".join(str(warning.message) for warning in caught)

    return evaluate
