"""Three hospitals with a store each, and the pooled store of the same scans. Ids and paths carry a marker."""

import threading
import warnings
from dataclasses import replace
from functools import partial

import jax
import pandas as pd
import pytest
from keys import give_keys
from safetensors.numpy import load_file

import octjax
from octjax.federation.network import coordinator, hub, organiser
from octjax.federation.network.hub import Link
from octjax.federation.network.kits import ORGANISER, Kit
from octjax.federation.network.rules import Rules
from octjax.federation.network.site import Site
from octjax.runtime.devices import DataMesh
from octjax.storage.run import Run

MARKER, SITES = "zqxmarker", ("site0", "site1", "site2")
LABELS = ["sex", "stage", "age", "conversion_date", "follow_up_end"]


@pytest.fixture(scope="session")
def hospitals(tmp_path_factory):
    folder = tmp_path_factory.mktemp(f"{MARKER}-hospitals")
    table = pd.read_csv(octjax.simulate("oct", folder / MARKER, patients=75, size=(32, 40)), dtype=str)
    number = table["patient_id"].factorize()[0]
    table = table.assign(
        site=[f"site{n % 3}" for n in number],
        split=[("train", "train", "val", "val", "test")[n // 3 % 5] for n in number],
        patient_id=MARKER + table["patient_id"],
        path=f"{MARKER}/" + table["path"],
        layers_path=f"{MARKER}/" + table["layers_path"],
        sex=[("F", "M")[n // 15 % 2] for n in number],
    )
    stores = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", octjax.errors.OctjaxWarning)
        for name, rows in [("pooled", table), *table.groupby("site")]:
            rows.to_csv(folder / f"{name}.csv", index=False)
            stores[name] = octjax.prepare(folder / f"{name}.csv", folder / name, size=(32, 40))
    return stores


@pytest.fixture(scope="session")
def difference():
    """Returns the largest difference between two runs' weights."""

    def largest(one, other):
        ours, theirs = (load_file(run.path / run.ENCODER) for run in (one, other))
        assert ours.keys() == theirs.keys()
        return max(abs(ours[name] - theirs[name]).max(initial=0) for name in ours)

    return largest


class Threads:
    """A coordinator and its sites as threads, with no network between them."""

    def __init__(self, folder, hospitals):
        self.folder, self.hub = folder, hub.Hub(Kit(folder, "coordinator", None, SITES, {}))
        self.link, self.sites = Link(partial(self.hub.answer, ORGANISER)), []
        for name in SITES:
            give_keys(folder / name, name)
            self.allow(name, store=str(hospitals[name].path), labels=LABELS, min_patients=2)
            self.sites.append(Site(Kit(folder / name, name, None, SITES, {}), partial(self.hub.answer, name)))
            threading.Thread(target=self.sites[-1].run, daemon=True).start()

    def allow(self, site, **rules):
        Rules.read(self.folder / site, **rules)

    def allow_unmasked(self):
        for site in SITES:
            self.allow(site, secure_aggregation="optional")

    def run(self, config=None, label="", model=None, **options):
        """Returns the coordinator's run. `state` and `notes` then have what the organiser would be told."""
        make = organiser.scoring_job if model else organiser.training_job
        job = replace(make(SITES, self.folder, model or config, label), **{"quorum": 2} | options)
        self.link.ask("submit", content=job.to_bytes())
        self.hub.finish(coordinator.run_job(self.hub, self.folder / "jobs" / job.name))
        now = self.link.ask("status")
        self.state, self.notes = now["state"], "\n".join(text for _, text, _ in now["notes"])
        self.codes = {code for *_, code in now["notes"]}
        return Run(self.folder / "jobs" / job.name / "run")


@pytest.fixture
def threads(hospitals, tmp_path, monkeypatch):
    monkeypatch.setattr("octjax.commands.federate.DataMesh", lambda: DataMesh(jax.devices()[:1]))
    yield (made := Threads(tmp_path, hospitals))
    for site in made.sites:
        site.stopped.set()
