"""Requests and replies over NVIDIA FLARE's network layer, with mutual TLS. Only the coordinator listens.

FLARE's job layer is not started. It lets the server deploy to a site, run commands there and read its logs,
and a site that was killed cannot rejoin its job. Without it, a site answers no request from anyone.
"""

import ipaddress
import logging
import secrets
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from octjax.common.extras import require
from octjax.errors import InputError

CHANNEL, SERVER, ROOT = "octjax", "server", "rootCA.pem"
REPLY_SECONDS, CONNECT_SECONDS = 60, 10

Call = Callable[[bytes], bytes]
"""Sends a request to the coordinator and returns its reply, or raises `ConnectionError`."""


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def flare(module: str) -> Any:
    return require(f"nvflare.{module}", "consortium", "A consortium")


@contextmanager
def listening(address: Address, keys: Path, answer: Callable[[str, bytes], bytes]) -> Iterator[None]:
    """Answers each request, given the name in its sender's certificate. A loopback address stays there."""
    interface = address.host if address.is_loopback else ""
    try:
        socket.create_server((interface, address.port)).close()  # FLARE would retry for ever, and in silence
    except OSError as error:
        raise InputError(f"Cannot listen on port {address.port}: {error.strerror}.") from None
    defs, message = flare("fuel.f3.cellnet.defs"), flare("fuel.f3.message").Message

    def reply(request: Any) -> Any:
        return message(
            payload=answer(request.get_prop(defs.MessagePropKey.COMMON_NAME), bytes(request.payload))
        )

    with _cell(SERVER, f"{interface or 0}:{address.port}", keys, "server") as cell:
        cell.register_request_cb(CHANNEL, CHANNEL, reply)
        cell.start()
        yield


@contextmanager
def dialling(address: Address, keys: Path, name: str) -> Iterator[Call]:
    """Connects, and connects again after any break. Raises `ConnectionError` if nobody answers at first."""
    _check_coordinator(address, keys)
    defs, message = flare("fuel.f3.cellnet.defs"), flare("fuel.f3.message").Message

    def call(request: bytes) -> bytes:
        if not cell.is_cell_connected(SERVER):
            raise ConnectionError(f"There is no connection to the coordinator at {address}.")
        reply = cell.send_request(
            CHANNEL, CHANNEL, SERVER, message(payload=request), REPLY_SECONDS, optional=True
        )
        if (code := reply.get_header(defs.MessageHeaderKey.RETURN_CODE)) != defs.ReturnCode.OK:
            raise ConnectionError(f"The coordinator at {address} did not answer ({code}).")
        return bytes(reply.payload)

    def end_waiting(_: Any) -> None:
        for waiter in list(cell.waiters.values()):
            waiter.set()

    # The suffix lets `status` share a kit with a running `join`.
    with _cell(f"{name}.{secrets.token_hex(4)}", str(address), keys, "client") as cell:
        cell.set_cell_disconnected_cb(end_waiting)
        cell.start()
        deadline = time.monotonic() + CONNECT_SECONDS
        while not cell.is_cell_connected(SERVER):
            if time.monotonic() > deadline:
                raise ConnectionError(f"The coordinator at {address} did not accept this kit's certificate.")
            time.sleep(0.05)
        yield call


@contextmanager
def _cell(name: str, address: str, keys: Path, side: str) -> Iterator[Any]:
    """Yields a FLARE cell that drops all but octjax's own bytes, so it relays and decodes nothing."""
    logging.getLogger("nvflare").setLevel(
        logging.CRITICAL
    )  # it logs each retry, and octjax says what matters
    defs, key = flare("fuel.f3.cellnet.defs"), flare("fuel.f3.cellnet.defs").MessageHeaderKey
    files = {
        "ca_cert": keys / ROOT,
        f"{side}_cert": keys / f"{side}.crt",
        f"{side}_key": keys / f"{side}.key",
    }
    credentials = {field: str(path) for field, path in files.items()} | {"connection_security": "mtls"}
    try:
        cell = flare("fuel.f3.cellnet.core_cell").CoreCell(name, f"https://{address}", True, credentials)
    except flare("fuel.f3.cellnet.cell_cipher").InvalidCertChain as error:
        raise InputError(
            f"The certificates in {keys} are of two consortia, or have expired ({error})."
        ) from None
    expected = {
        key.CHANNEL: CHANNEL,
        key.DESTINATION: name,
        key.PAYLOAD_ENCODING: defs.Encoding.BYTES,
        key.MSG_TYPE: defs.MessageType.REQ if name == SERVER else defs.MessageType.REPLY,
        key.CONN_URL: None,
    }

    def drop_others(message: Any) -> Any:
        sender = message.get_prop(defs.MessagePropKey.COMMON_NAME)
        known = sender == str(message.get_header(key.ORIGIN)).partition(".")[0] and SERVER in (name, sender)
        return None if known and all(message.get_header(x) == expected[x] for x in expected) else message

    cell.add_incoming_filter("*", "*", drop_others)
    try:
        yield cell
    finally:
        cell.agents.clear()  # or it would wait for an answer to its goodbye
        cell.stop()
        cell.ALL_CELLS.pop(name, None)


def _check_coordinator(address: Address, keys: Path) -> None:
    """Names the cause of a failure to connect, which FLARE does not."""
    context = ssl.create_default_context(cafile=keys / ROOT)
    context.load_cert_chain(keys / "client.crt", keys / "client.key")
    try:
        with socket.create_connection(address, CONNECT_SECONDS) as plain:
            context.wrap_socket(plain, server_hostname=address.host).close()
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"The certificate at {address} is not one that this kit trusts ({error.verify_message}). The "
            "kit is from another consortium, or has expired, or something on the way is intercepting TLS."
        ) from None
    except OSError as error:
        raise ConnectionError(f"No coordinator answers at {address} ({error.strerror or error}).") from None
