"""Runs a command in a new network namespace, which has loopback and nothing else. It needs Linux's unshare.

python benchmarks/loopback.py COMMAND...
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

UNSHARE = ["unshare", "--map-root-user", "--net"]
SET_FLAGS, UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP


def only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def main() -> None:
    if sys.argv[1] != "--inside":
        raise SystemExit(subprocess.call([*UNSHARE, sys.executable, __file__, "--inside", *sys.argv[1:]]))
    if not only_loopback():
        raise SystemExit("The new namespace has other interfaces than loopback.")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.execvp(sys.argv[2], sys.argv[2:])


if __name__ == "__main__":
    main()
