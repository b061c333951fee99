"""The coordinator's switchboard, and the `Link` by which the other parties ask things of it.

Sites fetch their orders from the hub, and the organiser hands in jobs. Those calls come on the network's
threads, and the one job under way runs on the main thread.
"""

import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flax.serialization import msgpack_restore, msgpack_serialize

from octjax.common.files import write_whole
from octjax.errors import InputError
from octjax.federation.core.messages import Refusal, printable
from octjax.federation.core.server import Abandoned
from octjax.federation.network.jobs import FETCHED, JOB_FILE, Job
from octjax.federation.network.kits import ORGANISER, Kit

logger = logging.getLogger(__name__)

PROTOCOL = 2
"""Parties whose numbers differ refuse each other."""
SILENT_SECONDS, POLL_SECONDS = 60.0, 2.0
"""A site asks for its order every two seconds, also while it trains. After a minute's silence it is gone."""
MOST_JOB_BYTES, MOST_OTHER_BYTES = 2**32, 2**16
"""FLARE carries no more than the first. The second is for all but a job or a reply's content."""
ACTIVE = "active.json"


@dataclass(frozen=True)
class Link:
    """A party's end of the hub. A call that fails is made again for `patience` seconds."""

    call: Callable[[bytes], bytes]
    patience: float = 0
    on_break: Callable[[ConnectionError], None] = lambda error: None

    def ask(self, verb: str, **fields: Any) -> Any:
        request = msgpack_serialize({"protocol": PROTOCOL, "verb": verb, "fields": fields})
        deadline = time.monotonic() + self.patience
        while True:
            try:
                reply: Any = msgpack_restore(self.call(request))
                break
            except ConnectionError as error:
                if time.monotonic() >= deadline:
                    raise
                self.on_break(error)
                time.sleep(0.5)
        if "refused" in reply:
            raise Refusal(printable(reply["refused"]))
        return reply["value"]


@dataclass
class Order:
    """What one site is asked, and then its reply, or why it has none."""

    header: dict[str, str]
    """The job, its edition and the request's verb, by which a site sees that it has work."""
    content: dict[str, Any]
    most_bytes: int
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    reply: bytes = b""
    fault: str = ""

    @property
    def is_open(self) -> bool:
        return not (self.reply or self.fault)


class Hub:
    def __init__(self, kit: Kit) -> None:
        self.kit, self.folder = kit, kit.path / "jobs"
        self.changed = threading.Condition()
        self.progress: dict[str, Any] = {"job": "", "state": "idle", "round": 0, "rounds": 0, "notes": []}
        self.stopping: Callable[[], bool] = lambda: False
        self._started = time.monotonic()
        self._heard: dict[str, float] = {}
        self._orders: dict[str, Order] = {}
        if (active := self.folder / ACTIVE).exists():  # the last coordinator did not finish it
            self.progress |= {"job": json.loads(active.read_bytes())["job"], "state": "running"}

    def answer(self, sender: str, request: bytes) -> bytes:
        verbs: dict[str, Callable[..., Any]] = {"status": self._status}
        if sender == ORGANISER:
            verbs |= {"submit": self._submit, "results": self._results, "stop": self._stop}
        elif sender in self.kit.sites:
            verbs |= {"next": self._next, "order": self._order, "job": self._job}
            verbs |= {"offer": self._offer, "reply": self._reply}
        try:
            asked: Any = msgpack_restore(request)
            if asked["protocol"] != PROTOCOL:
                raise Refusal(
                    "The coordinator runs another version of octjax. Install the same at every party."
                )
            if asked["verb"] not in verbs:
                raise Refusal(f"The kit of {sender} does not allow that.")
            with self.changed:
                reply = {"value": verbs[asked["verb"]](sender, **asked["fields"])}
        except InputError as error:
            reply = {"refused": str(error)}
        except Exception as error:  # whatever a party sends, the coordinator goes on
            logger.warning(f"A request of {sender} failed: {printable(error)}")
            reply = {"refused": f"The coordinator could not answer ({type(error).__name__})."}
        return msgpack_serialize(reply)

    def answer_by_size(self, sender: str, size: int) -> bytes | None:
        """Refuses a request, before it is received, if it is larger than any that its sender may make now."""
        order = self._orders.get(sender)
        most = (
            MOST_JOB_BYTES if sender == ORGANISER else MOST_OTHER_BYTES + (order.most_bytes if order else 0)
        )
        words = f"The coordinator takes 1 to {most:,} bytes from {sender} now, and not {size:,}."
        return None if 0 < size <= most else msgpack_serialize({"refused": words})

    def next_job(self) -> str | None:
        with self.changed:
            self.changed.wait_for(lambda: self.progress["state"] == "running", 0.5)
            return self.progress["job"] if self.progress["state"] == "running" else None

    def finish(self, state: str) -> None:
        with self.changed:
            (self.folder / ACTIVE).unlink(missing_ok=True)
            self.progress["state"] = state

    def note(self, level: str, text: str, code: str = "") -> None:
        """Tells the coordinator's terminal and the organiser's. The level is "info", "warning" or "error"."""
        logger.info(text if level == "info" else f"{level}: {text}")
        with self.changed:
            self.progress["notes"].append([level, text, code])

    def exchange(self, orders: Mapping[str, Order], timeout: float, wait_for_all: bool = False) -> None:
        """Waits until each order has a `reply` or a `fault`. Silence is one, unless `wait_for_all`."""
        deadline, silence = time.monotonic() + timeout, max(min(timeout, SILENT_SECONDS), 3 * POLL_SECONDS)
        with self.changed:
            self._orders = dict(orders)
            self.changed.notify_all()
            try:
                while waiting := [name for name, order in orders.items() if order.is_open]:
                    if self.stopping() or self.progress["state"] != "running":
                        raise Abandoned
                    for name in waiting:
                        if not wait_for_all and self._silent_for(name) > silence:
                            orders[name].fault = f"it has not been heard from for over {silence:g} s"
                        elif time.monotonic() > deadline:
                            orders[name].fault = f"it did not answer within {timeout:g} s"
                    self.changed.wait(0.1)
            finally:
                self._orders = {}

    def connected(self) -> list[str]:
        return sorted(name for name in list(self._heard) if self._silent_for(name) < 5 * POLL_SECONDS)

    def _silent_for(self, site: str) -> float:
        return time.monotonic() - self._heard.get(site, self._started)

    def _status(self, sender: str, notes_from: int = 0) -> dict[str, Any]:
        notes = self.progress["notes"][notes_from:] if sender == ORGANISER else []
        return self.progress | {"notes": notes, "connected": self.connected(), "started": self._started}

    def _next(self, site: str, busy_with: str = "") -> dict[str, str]:
        """Returns the header of the site's order, once that is another than it has. No order has no name."""

        def current() -> dict[str, str]:
            order = self._orders.get(site)
            return order.header | {"name": order.name} if order and order.is_open else {"name": ""}

        self._heard[site] = time.monotonic()
        self.changed.wait_for(lambda: current()["name"] != busy_with, POLL_SECONDS)
        return current()

    def _open_order(self, site: str, name: str) -> Order:
        if (order := self._orders.get(site)) is None or order.name != name or not order.is_open:
            raise Refusal("The coordinator has gone on without this site.")
        return order

    def _order(self, site: str, name: str) -> dict[str, Any]:
        return self._open_order(site, name).content

    def _job(self, site: str, name: str) -> bytes:
        """Returns the job of an order, so that a site that restarts can join in again at any time."""
        return (self.folder / self._open_order(site, name).header["job"] / JOB_FILE).read_bytes()

    def _offer(self, site: str, name: str, size: int) -> None:
        """A site gives a reply's size first, so that it does not send one that is too late or too large."""
        if size > (order := self._open_order(site, name)).most_bytes:
            order.fault = f"it sent {size:,} bytes, and at most {order.most_bytes:,} were expected"
            raise Refusal(f"The coordinator refused a reply, as {order.fault}.", "too-large")

    def _reply(self, site: str, name: str, content: bytes) -> None:
        self._offer(site, name, len(content))
        self._open_order(site, name).reply = content
        self.changed.notify_all()

    def _submit(self, _: str, content: bytes) -> None:
        job = Job.from_bytes(content)
        if strangers := set(job.sites) - set(self.kit.sites):
            raise Refusal(
                f"The consortium has no site {min(strangers)!r}. It has {', '.join(self.kit.sites)}."
            )
        if self.progress["state"] in ("running", "stopping"):
            if job.name == self.progress["job"] and self.progress["state"] == "running":
                return
            raise Refusal(f"The job {self.progress['job']} is under way. Wait for it, or end it with --stop.")
        (self.folder / job.name).mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / job.name / JOB_FILE, content)
        write_whole(self.folder / ACTIVE, json.dumps({"job": job.name}).encode())
        self.progress = {"job": job.name, "state": "running", "round": 0, "rounds": 0, "notes": []}
        self.changed.notify_all()

    def _stop(self, _: str) -> None:
        if self.progress["state"] == "running":
            self.progress["state"] = "stopping"

    def _results(self, _: str, job: str) -> dict[str, bytes]:
        if (self.progress["job"], self.progress["state"]) != (job, "finished"):
            raise Refusal("The coordinator has gone on to another job. Give the same command again.")
        paths = [self.folder / job / "run" / name for name in FETCHED]
        return {path.name: path.read_bytes() for path in paths if path.is_file()}
