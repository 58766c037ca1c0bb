"""Starts the frameworks' processes, so that they report to nobody and do not outlive fedbench."""

import functools
import os
import shutil
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fedbench.utils.errors import FedbenchError

NO_TELEMETRY = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_SUPERVISOR = (sys.executable, "-m", "fedbench.runtimes.supervisor")


def environment(extra: Mapping[str, object] | None = None) -> dict[str, str]:
    """Flower starts its own programs by name, so this Python's scripts come first on the path."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    # The frameworks' parts talk to each other over loopback, which a hospital's proxy cannot reach.
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    exempt = exempt if exempt == "*" else ",".join(filter(None, [exempt, "127.0.0.1", "localhost"]))
    own = {**NO_TELEMETRY, "PATH": path, "NO_PROXY": exempt, "no_proxy": exempt}
    return {**os.environ, **own, **{key: str(value) for key, value in (extra or {}).items()}}


@functools.cache
def isolation() -> tuple[str, ...] | None:
    """The command that gives a program a network of loopback alone, if this system allows one.

    Where it can, it also gives a namespace of processes, which the kernel empties when the program ends.
    """
    if shutil.which("unshare"):
        for processes in (("--pid", "--fork", "--kill-child", "--mount-proc"), ()):
            for user in ((), ("--map-root-user",)):
                prefix = ("unshare", *user, "--net", *processes)
                with subprocess.Popen(
                    [*prefix, *_SUPERVISOR, "isolated", "true"], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
                ) as trial:
                    if trial.wait() == 0:
                        return prefix
    return None


@contextmanager
def running(
    command: Sequence[object], output: Path, extra: Mapping[str, object] | None = None, *, isolated: bool = False
) -> Iterator[subprocess.Popen]:
    """Run `command` for the length of the block, and add what it prints to `output`.

    `isolated` is for simulators. Ray looks for a cloud's metadata address, and NVFlare for the machine's own.
    """
    if os.name != "posix":
        raise FedbenchError("The Flower and NVFlare runtimes need Linux or macOS. On Windows, use WSL.")
    prefix = isolation() if isolated else None
    if isolated and prefix is None and os.environ.get("FEDBENCH_SHARED_NETWORK") != "1":
        raise FedbenchError(
            "The simulators probe the network, so fedbench starts them in a loopback-only namespace, and `unshare "
            "--net` cannot make one here. Set FEDBENCH_SHARED_NETWORK=1 to run them on this machine's own network."
        )
    output.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        home = _ray_home(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fb")))) if isolated else {}
        process = subprocess.Popen(
            [*(prefix or ()), *_SUPERVISOR, "isolated" if prefix else "shared", *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=stack.enter_context(output.open("ab")),
            stderr=subprocess.STDOUT,
            env=environment({**home, **(extra or {})}),
            start_new_session=True,
        )
        # Leaving a Popen closes its standard input and waits, which is how the supervisor is told to stop.
        yield stack.enter_context(process)


def _ray_home(folder: Path) -> dict[str, object]:
    """Return the variables with which Ray keeps to loopback, and does not ask which cloud it is on."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": folder,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_TMPDIR": folder,
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
    }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def last_lines(output: Path, count: int = 8) -> str:
    return "\n".join(output.read_text(errors="replace").strip().splitlines()[-count:])
