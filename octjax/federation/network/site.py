"""A hospital's process. It asks the coordinator for orders, checks each against its rules, and answers."""

import json
import logging
import math
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from octjax.common.files import Location, local_path, write_whole
from octjax.common.locks import locked
from octjax.errors import InputError, warn
from octjax.evaluation.scoring.options import as_names
from octjax.evaluation.scoring.renaming import parse_renames
from octjax.federation.core.in_process import Abandoned
from octjax.federation.core.messages import from_bytes, to_bytes
from octjax.federation.network import sent_log
from octjax.federation.network.agreement import declared, describe_outlines, describe_store
from octjax.federation.network.flare import Call
from octjax.federation.network.jobs import TEST, Job
from octjax.federation.network.kits import Kit
from octjax.federation.network.rules import Rules
from octjax.federation.network.site_jobs import SiteJob, columns_read
from octjax.federation.network.testing import score_at_site
from octjax.federation.network.wire import Link, Refusal, printable
from octjax.runtime.compilations import keep_compilations

logger = logging.getLogger(__name__)


def join(
    kit: Location,
    store: Location | None = None,
    *,
    label: str | Sequence[str] | None = None,
    jobs: str | Sequence[str] | None = None,
    min_patients: int | None = None,
    rename_class: Mapping[str, str] | Sequence[str] | None = None,
) -> None:
    """Runs a site until it is interrupted. It dials out to the coordinator, and listens on no port.

    The other arguments are the site's rules. Those that are given are written to site.json in the kit, and
    hold from then on. A job may read only the columns in `label`.
    """
    opened = Kit.open(kit, "site")
    with ExitStack() as stack:
        stack.enter_context(locked(opened.path / ".lock", opened.path, f"{opened.name} has joined already."))
        rules = Rules.read(
            opened.path,
            store=store and str(local_path(store).absolute()),
            labels=None if label is None else list(as_names(label)),
            jobs=None if jobs is None else list(as_names(jobs)),
            min_patients=min_patients,
            rename_class=None if rename_class is None else parse_renames(rename_class),
        )
        logger.info(
            f"{opened.name} allows {', '.join(rules.jobs)}, with the labels: "
            f"{', '.join(rules.labels) or 'none'}."
        )
        keep_compilations()
        call, told = None, ""
        while call is None:
            try:
                call = stack.enter_context(opened.dial())
            except ConnectionError as error:
                if told != (told := str(error)):
                    logger.info(f"{error} Trying again.")
                time.sleep(1)
        Site(opened, call).run()


class Site:
    def __init__(self, kit: Kit, call: Call) -> None:
        self.kit, self.stopped = kit, threading.Event()
        self._link = Link(call, math.inf, self._on_break)
        self._order: dict[str, Any] = {"name": ""}
        self._news, self._connected = threading.Event(), False
        self._failure: Refusal | None = None
        self._job: tuple[str, Job] | None = None
        self._recorded: Job | None = None
        self._training: tuple[Any, SiteJob] | None = None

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
                    "next", busy_with=self._order["name"] if self._connected else "?"
                )
                if not self._connected:
                    logger.info(f"Connected to {self.kit.address}.")
                self._connected = True
                self._news.set()
        except Abandoned:
            pass
        except Refusal as refusal:
            self._failure = refusal

    def _on_break(self, error: ConnectionError) -> None:
        if self.stopped.is_set():
            raise Abandoned
        if self._connected:
            logger.info(f"{error} Trying again.")
        self._connected = False

    def _answer(self, order: dict[str, Any]) -> None:
        verb, job = printable(order["verb"]), printable(order["job"])
        try:
            reply = self._work(order, from_bytes(self._link.download(order["name"])))
        except Abandoned:
            logger.info(f"Job {job}: the coordinator has gone on without this site.")
            return
        except Refusal as refusal:
            warn(f"Job {job} was refused: {refusal}")
            reply = {"refused": str(refusal)}
        except Exception as error:  # Its text may name a patient or a file, so it stays here.
            warn(f"Job {job} failed: {error if isinstance(error, InputError) else traceback.format_exc()}")
            reply = {"refused": f"it failed to {verb}, and its own terminal says why"}
        sent_log.record(self.kit.path, job, verb, reply, content := to_bytes(reply))
        logger.info(f"Job {job}: answering {verb!r} with {len(content):,} bytes.")
        with suppress(Refusal):  # The coordinator has gone on.
            self._link.upload(order["name"], content)

    def _work(self, order: dict[str, Any], message: dict[str, Any]) -> dict[str, Any]:
        # Rules and store are read for each order, so a change or a withdrawal holds at once.
        job, rules = self._fetch_job(order), Rules.read(self.kit.path)
        store, folder, verb = (
            rules.open_store(self.kit.path),
            self.kit.path / "jobs" / job.name,
            order["verb"],
        )
        terms = json.loads(message.pop("terms", "null"))
        rules.check(job.kind, columns_read(job, terms) if job.config else ())
        folder.mkdir(parents=True, exist_ok=True)
        if self._recorded is not job:
            write_whole(folder / "job.json", job.as_json().encode())
            self._recorded = job
        if job.kind == TEST:
            return score_at_site(self.kit.name, job, store, rules, folder)
        if verb == "describe":
            offer = describe_store(store, declared(job), rules.min_patients)
            return offer | describe_outlines(store, job, rules.min_patients)
        basis = job.name, job.config, terms, rules, store.fingerprint, store.changes
        if self._training is None or self._training[0] != basis:
            self._training = None  # frees the last job's memory first
            self._training = basis, SiteJob(self.kit.name, job, terms, store, rules, folder)
        training = self._training[1]

        def on_step() -> None:
            if self.stopped.is_set() or self._order["name"] != order["name"]:
                raise Abandoned

        if verb == "fit":
            return training.fit(**message, on_step=on_step)
        answers: dict[str, Any] = {
            name: getattr(training, name) for name in ("plan", "evaluate", "embed", "sums")
        }
        return answers[verb](**message)

    def _fetch_job(self, order: dict[str, Any]) -> Job:
        if self._job is None or self._job[0] != order["edition"]:
            self._job = order["edition"], Job.from_bytes(self._link.download(order["job"]))
        return self._job[1]
