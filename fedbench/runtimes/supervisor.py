"""Runs a command, and ends all its processes when it exits or when standard input closes.

The parent holds the other end of standard input, so this works even if the parent is killed outright.
"""

import contextlib
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import threading

_GRACE_SECONDS = 5
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def raise_loopback() -> None:
    """`ip link set lo up`, for a new network namespace."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def supervise(command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)

    def signal_all(number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, number)

    def stop_when_orphaned() -> None:
        os.read(sys.stdin.fileno(), 1)
        signal_all(signal.SIGTERM)
        threading.Event().wait(_GRACE_SECONDS)
        signal_all(signal.SIGKILL)

    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    status = child.wait()
    signal_all(signal.SIGKILL)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    network, *arguments = sys.argv[1:]
    if network == "isolated":
        raise_loopback()
    sys.exit(supervise(arguments))
