"""The coordinator's switchboard. Sites fetch their orders from it, and the organiser hands in jobs.

Requests come on the network's threads, and the one job under way runs on the main thread.
"""

import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from flax.serialization import msgpack_restore, msgpack_serialize

from octjax.common.files import write_whole
from octjax.errors import InputError
from octjax.federation.core.in_process import Abandoned
from octjax.federation.network.jobs import FETCHED, JOB_FILE, Job
from octjax.federation.network.kits import ORGANISER, Kit
from octjax.federation.network.wire import PIECE_BYTES, PROTOCOL, Refusal, digest, printable

logger = logging.getLogger(__name__)

SILENT_SECONDS, POLL_SECONDS = 60.0, 2.0
"""A site asks for its order every two seconds, also while it trains. After a minute's silence it is gone."""
MOST_JOB_BYTES = 2**33
ACTIVE = "active.json"


class Parcel(NamedTuple):
    content: bytes
    digest: str

    @classmethod
    def of(cls, content: bytes) -> "Parcel":
        return cls(content, digest(content))


@dataclass
class Order:
    """What one site is asked, and as much of its reply as has come."""

    header: dict[str, Any]
    parcel: Parcel
    most_bytes: int
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    reply: bytearray = field(default_factory=bytearray)
    done: bool = False
    fault: str = ""


class Hub:
    def __init__(self, kit: Kit, folder: Path) -> None:
        self.kit, self.folder = kit, folder
        self.changed = threading.Condition()
        self.progress: dict[str, Any] = {"job": "", "state": "idle", "round": 0, "rounds": 0, "notes": []}
        self.stopping: Callable[[], bool] = lambda: False
        self._started = time.monotonic()
        self._heard: dict[str, float] = {}
        self._orders: dict[str, Order] = {}
        self._files: dict[str, Parcel] = {}
        self._handed_in = Order({}, Parcel.of(b""), MOST_JOB_BYTES)
        if (folder / ACTIVE).exists():  # the last coordinator did not finish it
            self.progress |= {"job": json.loads((folder / ACTIVE).read_bytes())["job"], "state": "running"}

    def answer(self, sender: str, request: bytes) -> bytes:
        verbs: dict[str, Callable[..., Any]] = {"status": self._status}
        if sender == ORGANISER:
            verbs |= {
                "upload": self._hand_in,
                "download": self._fetch,
                "files": self._list,
                "stop": self._stop,
            }
        elif sender in self.kit.sites:
            verbs |= {"next": self._next, "download": self._download, "upload": self._upload}
        try:
            asked: Any = msgpack_restore(request)
            if asked["protocol"] != PROTOCOL:
                raise Refusal(
                    "The coordinator runs another version of octjax. Install the same at every party."
                )
            if asked["verb"] not in verbs:
                raise Refusal(f"The kit of {sender} does not allow that.")
            with self.changed:
                return msgpack_serialize({"value": verbs[asked["verb"]](sender, **asked["fields"])})
        except InputError as error:
            return msgpack_serialize({"refused": str(error)})
        except Exception as error:  # whatever a party sends, the coordinator goes on
            logger.warning(f"A request of {sender} failed: {printable(error)}")
            return msgpack_serialize(
                {"refused": f"The coordinator could not answer ({type(error).__name__})."}
            )

    def next_job(self) -> str | None:
        with self.changed:
            self.changed.wait_for(lambda: self.progress["state"] == "running", 0.5)
            return self.progress["job"] if self.progress["state"] == "running" else None

    def finish(self, state: str) -> None:
        with self.changed:
            (self.folder / ACTIVE).unlink(missing_ok=True)
            self._files.clear()
            self.progress["state"] = state

    def note(self, level: str, text: str) -> None:
        """Tells the coordinator's terminal and the organiser's. The level is "info", "warning" or "error"."""
        logger.info(text if level == "info" else f"{level}: {text}")
        with self.changed:
            self.progress["notes"].append([level, text])

    def offer(self, name: str, content: bytes) -> None:
        """Lets the job's sites fetch a file at any time, so that one that restarts can join in again."""
        self._files[name] = Parcel.of(content)

    def exchange(self, orders: Mapping[str, Order], timeout: float, wait_for_all: bool = False) -> None:
        """Waits until each order is `done` or has a `fault`. Silence is one, unless `wait_for_all`."""
        deadline, silence = time.monotonic() + timeout, max(min(timeout, SILENT_SECONDS), 3 * POLL_SECONDS)
        with self.changed:
            self._orders = dict(orders)
            self.changed.notify_all()
            try:
                while waiting := [name for name, x in orders.items() if not (x.done or x.fault)]:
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
        return [
            name
            for name in self.kit.sites
            if name in self._heard and self._silent_for(name) < 5 * POLL_SECONDS
        ]

    def _silent_for(self, site: str) -> float:
        return time.monotonic() - self._heard.get(site, self._started)

    def _status(self, sender: str, notes_from: int = 0) -> dict[str, Any]:
        notes = self.progress["notes"][notes_from:] if sender == ORGANISER else []
        return self.progress | {"notes": notes, "connected": self.connected(), "started": self._started}

    def _next(self, site: str, busy_with: str = "") -> dict[str, Any]:
        """Returns the site's order once it differs from the one that it has. No order has an empty name."""

        def current() -> dict[str, Any]:
            order = self._orders.get(site)
            return (
                order.header | {"name": order.name}
                if order and not (order.done or order.fault)
                else {"name": ""}
            )

        self._heard[site] = time.monotonic()
        self.changed.wait_for(lambda: current()["name"] != busy_with, POLL_SECONDS)
        return current()

    def _download(self, site: str, name: str, start: int) -> dict[str, Any]:
        order = self._orders.get(site)
        if not (parcel := order and (order.parcel if name == order.name else self._files.get(name))):
            raise Refusal("The coordinator has gone on without this site.")
        return _piece(parcel, start)

    def _upload(self, site: str, name: str, start: int, size: int, piece: bytes) -> None:
        if (order := self._orders.get(site)) is None or order.name != name or order.fault:
            raise Refusal("The coordinator has gone on without this site.")
        if not order.done:
            _receive(order, start, size, piece)
            self.changed.notify_all()

    def _hand_in(self, _: str, name: str, start: int, size: int, piece: bytes) -> None:
        if not start:
            self._handed_in = Order({}, self._handed_in.parcel, MOST_JOB_BYTES)
        _receive(order := self._handed_in, start, size, piece)
        if not order.done:
            return
        content, order.reply = bytes(order.reply), bytearray()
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

    def _list(self, _: str) -> list[str]:
        return [name for name in FETCHED if (self.folder / self.progress["job"] / "run" / name).is_file()]

    def _fetch(self, sender: str, name: str, start: int) -> dict[str, Any]:
        if self.progress["state"] != "finished" or name not in self._list(sender):
            raise Refusal("The coordinator has no such result.")
        if not start or name not in self._files:
            self._files = {name: Parcel.of((self.folder / self.progress["job"] / "run" / name).read_bytes())}
        return _piece(self._files[name], start)


def _piece(parcel: Parcel, start: int) -> dict[str, Any]:
    return {
        "size": len(parcel.content),
        "digest": parcel.digest,
        "piece": parcel.content[start : start + PIECE_BYTES],
    }


def _receive(order: Order, start: int, size: int, piece: bytes) -> None:
    """Takes a piece, which may come twice if a reply was lost."""
    if size > order.most_bytes:
        order.fault = f"it sent {size:,} bytes, and at most {order.most_bytes:,} were expected"
        raise Refusal(f"The coordinator refused a message, as {order.fault}.")
    if not 0 <= start <= len(order.reply) or start + len(piece) > size:
        raise Refusal("A piece of a message came out of turn.")
    order.reply[start:] = piece
    order.done = len(order.reply) == size
