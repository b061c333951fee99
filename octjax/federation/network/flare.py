"""Requests and replies over NVIDIA FLARE's streams, with mutual TLS. Only the coordinator listens.

FLARE's job layer is not started. It lets the server deploy to a site, run commands there and read its logs,
and a site that was killed cannot rejoin its job. Without it, a site answers no request from anyone.
"""

import ipaddress
import logging
import os
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from octjax.common.extras import require
from octjax.errors import InputError

CHANNEL, SERVER, ROOT = "octjax", "server", "rootCA.pem"
REQUEST = "octjax_request"
"""The header that ties a reply to its request."""
SILENT_SECONDS, CONNECT_SECONDS = 30.0, 10.0
STREAM_SETTINGS = {"WINDOW_SIZE": 2**21, "ACK_INTERVAL": 2**20, "READ_TIMEOUT": 60}
"""With FLARE's own window of 64 MB, a slow line would look silent, and hold up a site's signs of life."""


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
def listening(
    address: Address,
    keys: Path,
    answer: Callable[[str, bytes], bytes],
    answer_by_size: Callable[[str, int], bytes | None],
) -> Iterator[None]:
    """Answers each request, given the name in its sender's certificate. A loopback address stays there.

    A request that `answer_by_size` has an answer to is not taken into memory.
    """
    interface = address.host if address.is_loopback else ""
    try:
        socket.create_server((interface, address.port)).close()  # FLARE would retry for ever, and in silence
    except OSError as error:
        raise InputError(f"Cannot listen on port {address.port}: {error.strerror}.", "port-taken") from None

    def sender(stream: Any) -> str:
        return stream.headers[flare("fuel.f3.cellnet.defs").MessageHeaderKey.ORIGIN]

    def reply(stream: Any) -> None:
        content = answer(sender(stream).partition(".")[0], bytes(stream.result()))
        cell.send(sender(stream), stream.headers[REQUEST], content)

    def admits(stream: Any) -> bool:
        if refusal := answer_by_size(sender(stream).partition(".")[0], stream.get_size()):
            cell.send(sender(stream), stream.headers[REQUEST], refusal)
        return not refusal

    cell = _Cell(SERVER, f"{interface or 0}:{address.port}", keys, "server", reply, admits)
    try:
        cell.core.start()
        yield
    finally:
        cell.close()


class Line:
    """Sends a request to the coordinator and returns its reply, or raises `ConnectionError`.

    It dials for the first request, and again after any break. FLARE would not give up a connection that has
    only fallen silent, and TCP takes a quarter of an hour to.
    """

    def __init__(self, address: Address, keys: Path, name: str) -> None:
        self.address, self.keys, self.name = address, keys, name
        self._cell: _Cell | None = None
        self._replies: dict[str, Any] = {}
        self._dialling, self._arrived = threading.Lock(), threading.Condition()

    def __call__(self, request: bytes) -> bytes:
        with self._dialling:
            self._cell = cell = self._cell or self._dial()
        self._replies[name := secrets.token_hex(8)] = None
        try:
            return self._wait(cell, name, cell.send(SERVER, name, request))
        except ConnectionError:
            with self._dialling:
                if self._cell is cell:
                    self._cell = None
                    threading.Thread(target=cell.close, daemon=True).start()  # slow on a silent line
            raise
        finally:
            del self._replies[name]

    def close(self) -> None:
        if self._cell:
            self._cell.close()

    def _wait(self, cell: "_Cell", name: str, sending: Any) -> bytes:
        """Waits for as long as the request or its reply keeps moving."""
        moved, since = 0, time.monotonic()
        while True:
            with self._arrived:
                reply = self._arrived.wait_for(lambda: self._replies[name], 0.1)
            if reply and reply.waiter.wait(0.1) and not reply.error:
                return bytes(reply.result())
            if cell.broken.is_set() or sending.error or (reply and reply.error):
                raise ConnectionError(f"The connection to the coordinator at {self.address} broke.")
            if moved != (moved := sending.get_progress() + (reply.get_progress() if reply else 0)):
                since = time.monotonic()
            if time.monotonic() - since > SILENT_SECONDS:
                raise ConnectionError(f"The coordinator at {self.address} has fallen silent.")

    def _receive(self, stream: Any) -> None:
        with self._arrived:
            if stream.headers[REQUEST] in self._replies:
                self._replies[stream.headers[REQUEST]] = stream
                self._arrived.notify_all()

    def _dial(self) -> "_Cell":
        _check_coordinator(self.address, self.keys)
        # The suffix lets `status` share a kit with a running `join`, and a new cell take an old one's place.
        cell = _Cell(
            f"{self.name}.{secrets.token_hex(4)}", str(self.address), self.keys, "client", self._receive
        )
        cell.core.start()
        deadline = time.monotonic() + CONNECT_SECONDS
        while not cell.core.is_cell_connected(SERVER):
            if time.monotonic() > deadline:
                cell.close()
                raise ConnectionError(
                    f"The coordinator at {self.address} did not accept this kit's certificate."
                )
            time.sleep(0.05)
        return cell


class _Cell:
    """A FLARE cell that drops all but streams of octjax's own bytes, so it relays and decodes nothing."""

    def __init__(
        self,
        name: str,
        address: str,
        keys: Path,
        side: str,
        receive: Callable[[Any], None],
        admits: Callable[[Any], bool] = lambda stream: True,
    ) -> None:
        logging.getLogger("nvflare").setLevel(logging.CRITICAL)  # it logs each retry
        for setting, value in STREAM_SETTINGS.items():
            os.environ.setdefault(f"NVFLARE_STREAMING_{setting}", str(value))
        files = {"ca_cert": ROOT, f"{side}_cert": f"{side}.crt", f"{side}_key": f"{side}.key"}
        security = {field: str(keys / file) for field, file in files.items()} | {
            "connection_security": "mtls"
        }
        try:
            self.core = flare("fuel.f3.cellnet.core_cell").CoreCell(
                name, f"https://{address}", True, security
            )
        except flare("fuel.f3.cellnet.cell_cipher").InvalidCertChain as error:
            raise InputError(
                f"The certificates in {keys} are of two consortia, or have expired ({error}).",
                "mixed-certificates",
            ) from None
        self.core.ALL_CELLS.pop(name)  # or cells of one process would bypass the network and its certificates
        self.name, self.broken = name, threading.Event()
        self.core.add_incoming_filter("*", "*", self._drop_others)
        self.core.set_cell_disconnected_cb(lambda _: self.broken.set())
        self._streams = flare("fuel.f3.stream_cell").StreamCell(self.core)
        gathering = flare("fuel.f3.streaming.blob_streamer").BlobHandler(receive)

        def begin(future: Any, stream: Any, resume: bool) -> None:
            if admits(stream):
                gathering.handle_blob_cb(future, stream, resume)  # It allocates all that the stream declares.
                return
            while stream.read(gathering.chunk_size):  # Whatever still comes is dropped.
                pass

        self._streams.register_stream_cb(CHANNEL, CHANNEL, begin)

    def send(self, target: str, request: str, content: bytes) -> Any:
        message = flare("fuel.f3.message").Message({REQUEST: request}, content)
        return self._streams.send_blob(CHANNEL, CHANNEL, target, message, optional=True, reliable=False)

    def close(self) -> None:
        self.broken.set()
        self.core.agents.clear()  # or it would wait for an answer to its goodbye
        self.core.stop()

    def _drop_others(self, message: Any) -> Any:
        defs = flare("fuel.f3.cellnet.defs")
        key, sender = defs.MessageHeaderKey, message.get_prop(defs.MessagePropKey.COMMON_NAME)
        allowed = {
            key.CHANNEL: [flare("fuel.f3.streaming.stream_const").STREAM_CHANNEL],
            key.DESTINATION: [self.name],
            key.PAYLOAD_ENCODING: [defs.Encoding.BYTES, defs.Encoding.NONE],
            key.MSG_TYPE: [defs.MessageType.REQ],
            key.CONN_URL: [None],
        }
        claimed = str(message.get_header(key.ORIGIN)).partition(".")[0]
        known = sender == claimed and SERVER in (self.name, sender)
        return None if known and all(message.get_header(x) in allowed[x] for x in allowed) else message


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
            "kit is from another consortium, or has expired, or something on the way is intercepting TLS.",
            "certificate",
        ) from None
    except OSError as error:
        raise ConnectionError(f"No coordinator answers at {address} ({error.strerror or error}).") from None
