"""Starts a deployment's processes: the SuperLink with the app at the server, and a SuperNode at a hospital."""

import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any

from fedbench.errors import FedbenchError
from fedbench.files import write_text
from fedbench.progress import log
from fedbench.runtimes import places
from fedbench.runtimes.flower import keys, probe
from fedbench.runtimes.flower.address import Address
from fedbench.runtimes.node import Node
from fedbench.runtimes.processes import environment, free_port, last_lines, running
from fedbench.version import __version__

APP, LOG = "app", "flower.log"
REFUSAL_SECONDS = 120.0
"""After a crash, a SuperLink refuses a node's key until it has missed two heartbeats, which takes up to 60 s."""

_START_SECONDS = 300.0
_STATUS_SECONDS = 20.0
_QUICK_TASKS = {"FLWR_SUPEREXEC_TASK_POLL_INTERVAL": 0.2}
_PROJECT = """\
[project]
name = "fedbench-study"
version = "1.0.0"
description = "Carries a fedbench study"
license = "MIT"
dependencies = ["fedbench[flower]=={version}"]

[tool.flwr.app]
publisher = "fedbench"

[tool.flwr.app.components]
serverapp = "server_app:app"
clientapp = "client_app:app"
"""


def write_app(folder: Path, server_source: str, client_source: str) -> None:
    """A Flower app from two modules, each of which assigns `app`."""
    write_text(folder / "pyproject.toml", _PROJECT.format(version=__version__))
    write_text(folder / "server_app.py", server_source)
    write_text(folder / "client_app.py", client_source)


@contextmanager
def serving(folder: Path, address: Address, state: Path) -> Iterator[Callable[[], bool]]:
    """Start the SuperLink, register the keys and submit the app. Yields a test of whether the app is still running."""
    output, local = state / LOG, f"127.0.0.1:{address.port}"
    variables = {"FLWR_HOME": state / "flwr", places.SERVER: folder, **_QUICK_TASKS}
    authority = folder / keys.AUTHORITY
    trust = f"root-certificates = {json.dumps(str(authority), ensure_ascii=False)}"
    write_text(
        state / "flwr" / "config.toml",
        f'[superlink]\ndefault = "study"\n[superlink.study]\naddress = "{local}"\n'
        f"{trust if address.secure else 'insecure = true'}\n",
    )
    tls = ["--ssl-ca-certfile", authority, "--ssl-certfile", folder / keys.CERTIFICATE]
    tls += ["--ssl-keyfile", folder / keys.SERVER_KEY, "--enable-supernode-auth"]
    host = "127.0.0.1" if address.loopback else "0.0.0.0"
    _check_free(host, address.port)
    if address.secure:
        probe.check_own_certificate(folder / keys.CERTIFICATE)
    link = [sys.executable, "-m", "fedbench.runtimes.flower.superlink", "--host", host, "--port", address.port]
    # The SuperLink would detach a SuperExec of its own, which could then outlive it.
    link += ["--isolation", "process", *(tls if address.secure else ["--insecure"])]
    executor = ["flower-superexec", "--runtime-api-address", local, *_trusting(authority, address)]
    with ExitStack() as stack:
        processes = [stack.enter_context(running(link, output, variables))]
        _await_port(address.port, processes[0], output)
        processes.append(stack.enter_context(running(executor, output, variables)))
        run = _flwr(variables, "run", folder / APP)["run-id"]
        for path in sorted((folder / keys.NODES).glob("*.pub")):
            _flwr(variables, "supernode", "register", path)
        checked = time.monotonic()

        def alive() -> bool:
            nonlocal checked
            if any(process.poll() is not None for process in processes):
                return False
            if time.monotonic() < checked + _STATUS_SECONDS:
                return True
            status = _flwr(variables, "list", "--run-id", run)["runs"][0]["status"]
            checked = time.monotonic()
            return not status.startswith("finished")

        yield alive


def take_part(
    node: Node, silo: str, folder: Path, address: Address, state: Path, refusal_seconds: float = REFUSAL_SECONDS
) -> None:
    """Keep a SuperNode running until the server dismisses this node. One that stops is started again."""
    output = state / LOG
    command: list[object] = ["flower-supernode", "--superlink", f"{address.host}:{address.port}"]
    command += ["--node-config", f'silo="{silo}"', *_trusting(folder / keys.AUTHORITY, address)]
    command += ["--auth-supernode-private-key", folder / keys.NODE_KEY] if address.secure else []
    refused_since = None
    with _relay(node) as relay:
        variables = {"FLWR_HOME": state / "flwr", places.RELAY: relay, **_QUICK_TASKS}
        while not node.dismissed:
            probe.check_server(address, folder / keys.AUTHORITY)
            output.unlink(missing_ok=True)
            with running([*command, "--port", free_port()], output, variables) as process:
                while process.poll() is None and not node.dismissed:
                    time.sleep(0.2)
                if node.dismissed:
                    # Time for the last reply to leave. The server does not depend on it.
                    time.sleep(3)
                    return
            printed = output.read_text(errors="replace")
            if "SuperNode ID" in printed:
                log.info("The connection to the server was lost. Connecting again.")
                refused_since = None
                continue
            probe.check_server(address, folder / keys.AUTHORITY)
            if "Failed to initialize the connection" not in printed:
                raise FedbenchError(f"The SuperNode did not start. Its log, {output}, ends:\n{last_lines(output)}")
            if refused_since is None:
                log.info("The server does not admit this node yet. Trying for %g s.", refusal_seconds)
                refused_since = time.monotonic()
            if time.monotonic() >= refused_since + refusal_seconds:
                raise FedbenchError(
                    f"The server at {address.host}:{address.port} refused silo {silo!r}. Its key is not registered "
                    f"there, or another node is using it. Flower's log is {output}."
                )
            time.sleep(3)


@contextmanager
def _relay(node: Node) -> Iterator[str]:
    """A socket, in a folder that only this user can enter, on which ClientApps hand their messages to `node`.

    The node thus keeps its imports, data and model from round to round.
    """

    def answer() -> None:
        while True:
            try:
                connection = listener.accept()
            except OSError:
                return
            with connection, suppress(EOFError, ConnectionError):
                message = connection.recv_bytes()
                try:
                    reply = node.handle(message)
                except Exception:
                    # Closing the connection fails the ClientApp, which the server counts as a crash.
                    log.exception("A message could not be handled.")
                    continue
                connection.send_bytes(reply)

    with tempfile.TemporaryDirectory(prefix="fb") as private, Listener(f"{private}/site", "AF_UNIX") as listener:
        threading.Thread(target=answer, daemon=True).start()
        yield listener.address


def _trusting(authority: Path, address: Address) -> list[object]:
    return ["--root-certificates", authority] if address.secure else ["--insecure"]


def _check_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise FedbenchError(f"Cannot listen on port {port}: {error.strerror}. Is a server still running?") from error


def _await_port(port: int, process: subprocess.Popen, output: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=5):
            return
        time.sleep(0.1)
    raise FedbenchError(f"The SuperLink did not start. Its log, {output}, ends:\n{last_lines(output)}")


def _flwr(variables: dict[str, Any], *arguments: object) -> dict[str, Any]:
    """`flwr` can exit with 0 when it has failed, so its JSON is read."""
    command = ["flwr", *map(str, arguments), "--format", "json"]
    done = subprocess.run(command, env=environment(variables), capture_output=True, text=True, timeout=_START_SECONDS)
    with suppress(ValueError):
        if (answer := json.loads(done.stdout))["success"]:
            return answer
    raise FedbenchError(f"`{' '.join(command)}` failed:\n{done.stdout}{done.stderr}")
