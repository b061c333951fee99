"""A hospital's process. It asks the coordinator for orders, checks each against its rules, and answers."""

import logging
import math
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from octjax.common.files import write_whole
from octjax.common.locks import locked
from octjax.errors import InputError, warn
from octjax.federation.core.aggregator import Aggregator
from octjax.federation.core.messages import MaskStep, Refusal, from_bytes, printable, request_types, to_bytes
from octjax.federation.core.server import Abandoned
from octjax.federation.network import sent_log
from octjax.federation.network.hub import Link
from octjax.federation.network.identity import make_key
from octjax.federation.network.jobs import Job
from octjax.federation.network.kits import Kit
from octjax.federation.network.rules import Rules
from octjax.federation.network.site_jobs import SiteJob
from octjax.privacy.ledger import Ledger
from octjax.runtime.compilations import keep_compilations
from octjax.training.tasks.base import Terms

logger = logging.getLogger(__name__)

REQUESTS = request_types()


def join(kit: Kit, **changes: Any) -> None:
    """Writes any `changes` to the site's rules, and runs the site until it is interrupted."""
    with locked(kit.path / ".lock", kit.path, f"{kit.name} has joined already."), kit.dial() as call:
        rules = Rules.read(kit.path, **changes)
        labels = ", ".join(rules.labels) or "none"
        logger.info(f"{kit.name} allows {', '.join(rules.jobs)}, with the labels: {labels}.")
        logger.info(f"The fingerprint of its own key is {make_key(kit)}. Tell it to the other sites.")
        logger.info(f"Its patients have spent {Ledger(kit.path)}.")
        keep_compilations()
        Site(kit, call).run()


class Site:
    def __init__(self, kit: Kit, call: Callable[[bytes], bytes]) -> None:
        self.kit, self.stopped = kit, threading.Event()
        self._link = Link(call, math.inf, self._on_break)
        self._order: dict[str, str] = {"name": ""}
        self._news = threading.Event()
        self._trouble: str | None = ""  # why it is not connected, and None while it is
        self._failure: Exception | None = None
        self._job: tuple[str, Job] | None = None
        self._working: tuple[Any, SiteJob] | None = None

    def run(self) -> None:
        threading.Thread(target=self._ask_for_orders, daemon=True).start()
        answered = ""
        try:
            while not self.stopped.is_set():
                if self._failure:
                    raise self._failure
                self._news.wait(0.5)
                self._news.clear()
                if (order := self._order)["name"] not in ("", answered):
                    answered = order["name"]
                    self._answer(order)
        except Abandoned:
            pass
        finally:
            self.stopped.set()

    def _ask_for_orders(self) -> None:
        """Goes on while the site works, which tells the coordinator that it is alive."""
        try:
            while not self.stopped.is_set():
                self._order = self._link.ask(
                    "next", busy_with=self._order["name"] if self._trouble is None else "?"
                )
                if self._trouble is not None:
                    logger.info(f"Connected to {self.kit.address}.")
                self._trouble = None
                self._news.set()
        except Abandoned:
            pass
        except Exception as error:  # or the site would idle for ever
            self._failure = error

    def _on_break(self, error: ConnectionError) -> None:
        if self.stopped.is_set():
            raise Abandoned
        if self._trouble != str(error):
            logger.info(f"{error} Trying again.")
        self._trouble = str(error)

    def _answer(self, order: dict[str, str]) -> None:
        verb, job = printable(order["verb"]), printable(order["job"])
        is_step = issubclass(REQUESTS.get(verb, object), MaskStep)

        def on_step() -> None:
            if self.stopped.is_set() or self._order["name"] != order["name"]:
                raise Abandoned

        try:
            given = self._link.ask("order", name=order["name"])
            # A step of the masks tells nothing of the store, and the next sum looks at that again.
            is_open = is_step and self._job and self._job[0] == order["edition"] and verb != "keys"
            working = self._working[1] if is_open and self._working else self._open(order, given["terms"])
            reply = working.answer(from_bytes(REQUESTS[verb], given["request"]), on_step)
        except Abandoned:
            logger.info(f"Job {job}: the coordinator has gone on without this site.")
            return
        except Exception as error:
            what = "was refused" if isinstance(error, Refusal) else "failed"
            warn(
                f"Job {job} {what}: {error if isinstance(error, InputError) else traceback.format_exc()}",
                "job-failed",
            )
            reply = Aggregator.refusal(verb, error)
        sent_log.record(self.kit.path, job, verb, reply, content := to_bytes(reply))
        if not is_step:
            logger.info(f"Job {job}: answering {verb!r} with {len(content):,} bytes.")
        with suppress(Refusal):  # The coordinator has gone on.
            self._link.ask("offer", name=order["name"], size=len(content))
            self._link.ask("reply", name=order["name"], content=content)

    def _open(self, order: dict[str, str], terms: bytes | None) -> SiteJob:
        """Reads the rules and the store for each order, so that a change or a withdrawal holds at once."""
        if self._job is None or self._job[0] != order["edition"]:
            self._job = order["edition"], Job.from_bytes(self._link.ask("job", name=order["name"]))
        job, rules = self._job[1], Rules.read(self.kit.path)
        store = rules.open_store(self.kit.path)
        basis = job.name, job.config, terms, rules, store.fingerprint, store.changes
        if self._working is None or self._working[0] != basis:
            self._working = None  # frees the last job's memory first
            agreed = from_bytes(Terms, terms) if terms else None
            self._working = basis, SiteJob(self.kit, job, agreed, store, rules)
        if not (file := self._working[1].folder / "job.json").exists() or file.read_bytes() != job.as_json:
            write_whole(file, job.as_json)
        return self._working[1]
