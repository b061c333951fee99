"""What goes over the wire: small requests of plain values, and larger messages in numbered pieces."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flax.serialization import msgpack_restore, msgpack_serialize

from octjax.errors import InputError
from octjax.federation.network.flare import Call

PIECE_BYTES = 2**21
PROTOCOL = 1
"""Parties whose numbers differ refuse each other."""


class Refusal(InputError):
    """One party will not do what another asks. Its text is sent, so it names no patient and no path."""


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def printable(text: object) -> str:
    """Keeps another party's words from steering a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text)[:2_000])


@dataclass(frozen=True)
class Link:
    """A party's line to the coordinator. A request that fails is made again for `patience` seconds."""

    call: Call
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

    def download(self, name: str) -> bytes:
        first = self.ask("download", name=name, start=0)
        starts = range(PIECE_BYTES, first["size"], PIECE_BYTES)
        pieces = [
            first["piece"],
            *(self.ask("download", name=name, start=start)["piece"] for start in starts),
        ]
        if digest(content := b"".join(pieces)) != first["digest"]:
            raise Refusal("A message changed while it was being fetched.")
        return content

    def upload(self, name: str, content: bytes) -> None:
        for start in range(0, len(content), PIECE_BYTES):
            self.ask(
                "upload",
                name=name,
                start=start,
                size=len(content),
                piece=content[start : start + PIECE_BYTES],
            )
