"""A consortium of real processes, with TLS. `make test-consortium` runs it with loopback alone."""

import json
import os
import shutil
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import jax
import msgpack
import numpy as np
import psutil
import pytest
from causes import refused, warned
from flax.serialization import msgpack_restore, msgpack_serialize
from loopback import only_loopback
from wiretap import assert_is_noise, without_pairs_masks

import octjax
from octjax import consortium
from octjax.federation.core.messages import FitIns, FitRes, KeysIns, Refusal, UnmaskIns, from_bytes
from octjax.federation.network import flare
from octjax.federation.network.hub import Link
from octjax.federation.network.jobs import digest
from octjax.federation.network.kits import COORDINATOR, Kit
from octjax.federation.network.local import running
from octjax.federation.network.organiser import training_job
from octjax.inference.load import load_model
from octjax.runtime.devices import DataMesh

pytestmark = [
    pytest.mark.skipif(
        not only_loopback(), reason="FLARE runs only with loopback alone: make test-consortium"
    ),
    pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning"),
]
SITES, MARKER = ("site0", "site1", "site2", "site3"), b"zqxmarker"
# With this on its path, the coordinator writes down every request that reaches it. In a job whose title
# begins with "killed", site3 writes down its second update, and is killed before it can send that.
WIRETAP = """
import os, sys
if "serve" in sys.orig_argv:
    from octjax.federation.network.hub import Hub
    answer = Hub.answer
    def tapped(self, sender, request):
        with open(os.environ["WIRETAP"] + sender, "ab") as file:
            file.write(request)
        return answer(self, sender, request)
    Hub.answer = tapped
if sys.orig_argv[-1].endswith("site3"):
    from octjax.federation.core.messages import to_bytes
    from octjax.federation.network.site_jobs import SiteJob
    fit = SiteJob.fit
    def killed(self, request, on_step):
        reply = fit(self, request, on_step)
        if self.job.title.startswith("killed") and request.config.round == 1:
            with open(os.environ["WIRETAP"] + self.job.title, "wb") as file:
                file.write(to_bytes(reply))
            os.kill(os.getpid(), 9)
        return reply
    SiteJob.fit = killed
"""


@pytest.fixture(scope="module")
def parties(hospitals, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parties")
    (folder / "sitecustomize.py").write_text(WIRETAP)
    rules = ["--label", "sex", "--min-patients", 2, "--secure-aggregation", "optional"]
    # A fourth site lets a round go on without one. Its scans are the first site's.
    flags = {name: ["--data", hospitals.get(name, hospitals["site0"]).path, *rules] for name in SITES}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        patch.setenv("WIRETAP", str(folder / "wire-"))
        patch.setattr("octjax.commands.federate.DataMesh", lambda: DataMesh(jax.devices()[:1]))
        with running(folder, flags) as started:
            yield started


def wait_for_round(parties, number):
    deadline = time.monotonic() + 120
    with Kit.open(parties.kit("site0")).dial() as call:
        while (now := Link(call).ask("status"))["state"] != "running" or now["round"] < number:
            assert time.monotonic() < deadline
            time.sleep(0.02)


def arrived(parties, site):
    with (parties.folder / f"wire-{site}").open("rb") as file:
        return [one["fields"]["content"] for one in msgpack.Unpacker(file) if one["verb"] == "reply"]


def logged(parties, site):
    return [json.loads(line) for line in (parties.kit(site) / "sent.jsonl").read_text().splitlines()]


def recorded(parties, site, run, request):
    """Returns the site's replies to one kind of request, as they reached the coordinator."""
    wire, wanted = {digest(x): x for x in arrived(parties, site)}, (run.info.consortium.job, request.verb)
    lines = [x for x in logged(parties, site) if (x["job"], x["answers"]) == wanted]
    return [from_bytes(request.reply_type(), wire[x["sha256"]]) for x in lines]


def changes_of(summand):
    return np.concatenate([x.ravel() for _, x in sorted(summand.items()) if x.dtype == np.uint32])


@pytest.mark.parametrize(
    ("name", "label", "algorithm"), [("supervised", "sex", "fedavg"), ("simclr_me", "", "fedbn")]
)
def test_three_stores_give_the_weights_of_the_pooled_one(
    parties, hospitals, difference, tmp_path, name, label, algorithm
):
    config = octjax.load_config(f"{name}:smoke", {"federation.algorithm": algorithm})
    config.federation.sites = SITES[:3]
    run = consortium.submit(parties.kit(), tmp_path / "real", config=config, label=label)
    config.federation.min_patients = 2  # as the sites have it
    simulated = octjax.federate(config, hospitals["pooled"], tmp_path / "simulated", label=label)
    assert difference(run, simulated) < 1e-5
    assert list(run.metrics["loss"]) == pytest.approx(list(simulated.metrics["loss"]), rel=1e-5)
    if label:
        ours, theirs = (load_model(one).head.probe.weights for one in (run, simulated))
        assert ours == pytest.approx(theirs, abs=1e-6) and abs(ours).max() > 1e-4


def test_masks_change_no_weight_and_hide_each_update_even_that_of_a_killed_site(
    parties, difference, tmp_path
):
    def run(title, masked, **options):
        changes = {"rounds": 3, "federation.secure_aggregation": masked}
        config = octjax.load_config("supervised:smoke", changes)
        return consortium.submit(parties.kit(), tmp_path / title, config=config, label="sex", **options)

    masked, plain = run("masked", None), run("plain", False)
    assert difference(masked, plain) == 0
    for site in SITES:
        hidden, clear = (
            [changes_of(x.summand) for x in recorded(parties, site, y, FitIns)] for y in (masked, plain)
        )
        assert_is_noise(hidden[0], clear[0])
        assert_is_noise(hidden[1] - hidden[0], clear[1] - clear[0])
        with pytest.raises(AssertionError):
            assert_is_noise(clear[0], hidden[0])

    seen, broken = consortium.status(parties.kit("site0")).fingerprints, []
    parties.flags["site3"] += ["--fingerprints", *map("=".join, seen.items())]
    assert seen["site3"] in (parties.folder / "site3.log").read_text()
    for title, secure in ("killed-plain", False), ("killed", None):
        with warned("site-left-out", "site3", "round 2"):
            broken.append(run(title, secure, timeout=20))
        assert parties.processes["site3"].wait() == -9 and broken[-1].rounds_by_site()["site3"] == [1]
        parties.start("site3")
        parties.wait_for_all()
    print("difference", difference(*broken), difference(broken[1], masked))
    assert difference(*broken) < 1e-6 < difference(broken[1], masked) / 100
    assert broken[1].info.consortium.checked_keys == ["site3"]

    # Its update turns up after all. The sums before it were the task's, and round 1's and its validation's.
    clear, late = (from_bytes(FitRes, (parties.folder / f"wire-{x.path.name}").read_bytes()) for x in broken)
    keys = {site: recorded(parties, site, broken[1], KeysIns)[3] for site in SITES}
    given = [recorded(parties, site, broken[1], UnmaskIns)[3] for site in SITES[:3]]
    late = without_pairs_masks(late.summand, "site3", keys, given)
    assert_is_noise(changes_of(late), changes_of(clear.summand))


def test_runs_outlive_a_killed_coordinator_and_a_killed_site(parties, difference, tmp_path):
    changes = {"rounds": 8, "federation.local_steps": 3, "federation.algorithm": "fedbn"}
    config = octjax.load_config("supervised:smoke", changes | {"federation.keep_optimizer": True})
    unbroken = consortium.submit(parties.kit(), tmp_path / "unbroken", config=config, label="sex")
    with ThreadPoolExecutor() as pool:
        following = pool.submit(
            consortium.submit, parties.kit(), tmp_path / "broken", config=config, label="sex"
        )
        wait_for_round(parties, 3)
        parties.processes[COORDINATOR].kill()
        parties.processes[COORDINATOR].wait()
        parties.start(COORDINATOR)
        assert difference(following.result(180), unbroken) == 0
        assert "Resuming after round" in (parties.folder / f"{COORDINATOR}.log").read_text()

        config.rounds = 10_000
        with warned("site-left-out", "site2", "round"):
            following = pool.submit(
                consortium.submit, parties.kit(), tmp_path / "long", config=config, label="sex", timeout=15
            )
            wait_for_round(parties, 1)
            parties.processes["site2"].kill()
            wait_for_round(parties, consortium.status(parties.kit("site0")).round + 2)
            assert consortium.status(parties.kit("site0")).absent == ["site2"]
            parties.start("site2")
            parties.wait_for_all()
            wait_for_round(parties, (now := consortium.status(parties.kit(COORDINATOR))).round + 3)
            consortium.stop(parties.kit())
            assert "was stopped" in str(following.exception(60))
    log = octjax.storage.run.Run(parties.kit(COORDINATOR) / "jobs" / now.job / "run").metrics
    left_out = list(log["site/site2/left_out"])
    assert left_out[0] == left_out[-1] == 0 and 1 in left_out and not log["site/site1/left_out"].any()


def test_only_the_coordinator_listens_and_on_one_port(parties):
    def listens(process):
        return [
            tuple(one.laddr)
            for one in psutil.Process(process.pid).net_connections()
            if one.status == "LISTEN"
        ]

    found = {name: listens(process) for name, process in parties.processes.items()}
    assert found == {COORDINATOR: [Kit.open(parties.kit()).address]} | {name: [] for name in SITES}


def test_a_kit_from_another_consortium_is_refused_by_both_sides(parties, tmp_path, monkeypatch):
    foreign = consortium.init(SITES, str(Kit.open(parties.kit()).address), tmp_path / "other")["site0"]
    with pytest.raises(octjax.InputError, match="from another consortium"):
        consortium.status(foreign)
    shutil.copy(parties.kit() / "keys" / flare.ROOT, foreign / "keys")
    with refused("mixed-certificates"):
        consortium.status(foreign)

    def is_answered(keys):
        """By plain TLS that trusts the coordinator, so that only the coordinator can object."""
        context = ssl.create_default_context(cafile=keys / flare.ROOT)
        context.load_cert_chain(keys / "client.crt", keys / "client.key")
        with suppress(ssl.SSLError, ConnectionError), socket.create_connection(own.address, 30) as plain:
            secure = context.wrap_socket(plain, server_hostname=own.address.host)
            secure.sendall(b"GET / HTTP/1.0\r\n\r\n")
            with secure:
                return bool(secure.recv(1))
        return False

    own = Kit.open(parties.kit("site0"))
    assert is_answered(own.keys) and not is_answered(foreign / "keys")
    monkeypatch.setattr(flare, "CONNECT_SECONDS", 3)
    monkeypatch.setattr(flare, "SILENT_SECONDS", 3)
    with pytest.raises(ConnectionError), replace(own, name="organiser").dial() as call:
        Link(call).ask("status")


def test_a_job_with_code_or_with_a_label_that_is_not_allowed_is_refused(parties, tmp_path, cli):
    job = msgpack_restore(training_job(SITES, tmp_path, "simclr_me:smoke").to_bytes())
    with Kit.open(parties.kit()).dial() as call, pytest.raises(Refusal, match="and nothing else"):
        Link(call).ask("submit", content=msgpack_serialize(job | {"custom/executor.py": b"print(1)"}))
    outcome = cli(
        f"consortium submit --kit {parties.kit()} --config supervised:smoke --label age --workdir {tmp_path}"
    )
    assert (
        outcome.code == 2 and "Site site0 cannot take part: it does not allow the label 'age'" in outcome.err
    )


def test_no_id_or_path_reaches_the_coordinator_and_each_site_logs_what_it_sent(parties, hospitals, tmp_path):
    run = consortium.submit(parties.kit(), tmp_path / "run", config="supervised:smoke", label="sex")
    consortium.submit(parties.kit(), tmp_path / "test", model=run)
    assert MARKER in (parties.kit("site0") / "site.json").read_bytes()
    folders = parties.kit(COORDINATOR), parties.kit(), tmp_path
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    files += [parties.folder / f"{COORDINATOR}.log", *(parties.folder / f"wire-{name}" for name in SITES)]
    pixels = hospitals["site0"].images[hospitals["site0"].scans["split"].eq("train").argmax(), 16].tobytes()
    assert [path for path in files if MARKER in path.read_bytes() or pixels in path.read_bytes()] == []

    lines = {(x["sha256"], x["bytes"]) for x in logged(parties, "site0")}
    assert set() < {(digest(x), len(x)) for x in arrived(parties, "site0")} <= lines


def test_the_demo_trains_and_tests_at_three_sites(cli, tmp_path):
    outcome = cli(f"consortium demo --smoke --workdir {tmp_path}")
    assert outcome.code == 0 and "all sites, from bins" in outcome.out, outcome.err
    assert [
        site for site, *_ in octjax.storage.run.Run(tmp_path / "run").record["sites_scans_steps"]
    ] == list("ABC")
