"""The hub behind FLARE, in this process: large messages, two at once, and a line that falls silent."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from loopback import only_loopback

from octjax import consortium
from octjax.federation.core.messages import Refusal
from octjax.federation.network import flare
from octjax.federation.network.hub import Hub, Link, Order
from octjax.federation.network.jobs import JOB_FILE, Job
from octjax.federation.network.kits import COORDINATOR, ORGANISER, Kit
from octjax.federation.network.site import Site

pytestmark = [
    pytest.mark.skipif(
        not only_loopback(), reason="FLARE runs only with loopback alone: make test-consortium"
    ),
    pytest.mark.filterwarnings("ignore::octjax.errors.OctjaxWarning"),
]


@pytest.fixture(scope="module")
def listening(tmp_path_factory):
    """The kits by name, and the hub that answers them. FLARE lets a process listen only once."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    made = consortium.init(["A", "B"], address, tmp_path_factory.mktemp("streams") / "kits")
    kits = {name: Kit.open(path) for name, path in made.items()}
    hub = Hub(kits[COORDINATOR])
    with flare.listening(hub.kit.address, hub.kit.keys, hub.answer, hub.answer_by_size):
        yield kits, hub


@pytest.fixture
def served(listening):
    listening[1].finish("idle")
    return listening


@contextmanager
def proxied(kit, bytes_per_second=np.inf):
    """Yields the kit behind a proxy, and what makes that proxy's present connections fall silent."""
    server, sockets, silent = socket.create_server(("127.0.0.1", 0)), [], set()

    def forward(source, target):
        with suppress(OSError):
            while (piece := source.recv(2**16)) and source not in silent:
                target.sendall(piece)
                time.sleep(len(piece) / bytes_per_second)
            if source not in silent:
                target.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                sockets.extend(ends := [server.accept()[0], socket.create_connection(kit.address)])
                for pair in ends, ends[::-1]:
                    threading.Thread(target=forward, args=pair, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    try:
        yield replace(kit, address=flare.Address(*server.getsockname())), lambda: silent.update(sockets)
    finally:
        for one in server, *sockets:
            with suppress(OSError), one:
                one.shutdown(socket.SHUT_RDWR)


def large_job(title, megabytes):
    numbers = np.random.default_rng(len(title)).random(megabytes * 2**17)
    return Job(title, ["A", "B"], weights=safetensors.numpy.save({"numbers": numbers}))


def test_of_two_large_jobs_at_once_one_arrives_whole_and_the_other_is_told_to_wait(served):
    (kits, hub), jobs, together = served, [large_job("one", 20), large_job("other", 20)], threading.Barrier(2)

    def submit(job):
        with kits[ORGANISER].dial() as call:
            Link(call).ask("status")
            together.wait()
            Link(call).ask("submit", content=job.to_bytes())

    with ThreadPoolExecutor() as pool:
        errors = [future.exception(60) for future in [pool.submit(submit, job) for job in jobs]]
    taken, [refusal] = jobs[errors.index(None)], filter(None, errors)
    assert (hub.folder / taken.name / JOB_FILE).read_bytes() == taken.to_bytes()
    assert isinstance(refusal, Refusal) and f"The job {taken.name} is under way" in str(refusal)


def test_a_job_or_a_reply_that_is_too_large_is_refused_before_it_is_received(served, monkeypatch):
    kits, _ = served
    monkeypatch.setattr("octjax.federation.network.hub.MOST_JOB_BYTES", 2**20)
    for party, verb in (ORGANISER, "submit"), ("A", "reply"):
        with proxied(kits[party], bytes_per_second=8e6) as (kit, _), kit.dial() as call:
            Link(call).ask("status")
            since = time.monotonic()
            with pytest.raises(Refusal, match=f"bytes from {party} now, and not 80,000,"):
                Link(call).ask(verb, content=bytes(80_000_000))  # which would take 10 s
            assert Link(call).ask("status")["state"] == "idle" and time.monotonic() - since < 5


def test_a_site_dials_again_after_its_line_falls_silent(served, monkeypatch):
    kits, hub = served
    monkeypatch.setattr(flare, "SILENT_SECONDS", 3)
    hub.progress["state"] = "running"

    def answered():
        """The order is no request, so the site's answer is that it failed."""
        hub.exchange(
            {"A": (order := Order({"verb": "fit", "job": "none"}, {}, 1_000))}, 30, wait_for_all=True
        )
        return b"it failed to fit" in order.reply

    with proxied(kits["A"]) as (kit, silence), kit.dial() as call, ThreadPoolExecutor() as pool:
        pool.submit((site := Site(kit, call)).run)
        try:
            assert answered()
            silence()
            since = time.monotonic()
            assert answered() and time.monotonic() - since > 1
        finally:
            site.stopped.set()


def test_a_slow_line_is_not_taken_for_a_silent_one(served, monkeypatch):
    kits, hub = served
    monkeypatch.setattr(flare, "SILENT_SECONDS", 2.5)
    with proxied(kits[ORGANISER], bytes_per_second=4e6) as (kit, _), kit.dial() as call:
        Link(call).ask("submit", content=(job := large_job("slow", 16)).to_bytes())  # which takes over 4 s
    assert hub.progress["job"] == job.name
