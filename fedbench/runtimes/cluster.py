"""Independent calls on a running Ray cluster. Code and data are pickled, so it must be a cluster that you trust."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar
from urllib.parse import urlsplit

import cloudpickle

from fedbench.runtimes.processes import NO_TELEMETRY
from fedbench.utils.errors import FedbenchError, require
from fedbench.utils.progress import log
from fedbench.version import __version__

Result = TypeVar("Result")

MAX_RETRIES = 5
_NOTICE_SECONDS = 60.0


def map_on_ray(function: Callable[..., Result], calls: Sequence[tuple], address: str, gpus: float) -> Iterator[Result]:
    """Results in order. A call whose worker or machine dies is run again elsewhere."""
    with _connected(address) as ray:
        if gpus and not ray.cluster_resources().get("GPU"):
            log.info("The Ray cluster has no GPU, so these jobs run on its CPUs.")
            gpus = 0
        # Ray's own copy of cloudpickle does not know that a method's file must be sent as code. Calls share most of
        # their arguments, which are stored once.
        parts = {id(part): part for call in calls for part in (function, *call)}
        stored = {key: ray.put(cloudpickle.dumps(part)) for key, part in parts.items()}
        task = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=MAX_RETRIES)(_call)
        pending = [task.remote(__version__, *(stored[id(part)] for part in (function, *call))) for call in calls]
        try:
            while pending:
                yield _result(ray, pending[0])
                del pending[0]
        finally:
            # Ray can abort the process if a task is cancelled just as it ends, as the one that raised has.
            for reference in ray.wait(pending, num_returns=len(pending), timeout=0)[1] if pending else ():
                ray.cancel(reference, force=True)


def _call(version: str, *pickled: bytes) -> bytes:
    if version != __version__:
        raise FedbenchError(f"{socket.gethostname()} has fedbench {__version__}, not {version}. Install one version.")
    function, *arguments = map(cloudpickle.loads, pickled)
    return cloudpickle.dumps(function(*arguments))


def _result(ray: ModuleType, reference: Any) -> Any:
    started = time.monotonic()
    while not ray.wait([reference], timeout=_NOTICE_SECONDS)[0]:
        if not ray.cluster_resources().get("CPU"):
            log.info("The Ray cluster has no worker. Waited %.0f s for one to join.", time.monotonic() - started)
    try:
        return cloudpickle.loads(ray.get(reference))
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), FedbenchError):
            raise cause from None
        raise FedbenchError(f"A job failed on the Ray cluster. Every machine needs fedbench.\n{error}") from error


@contextmanager
def _connected(address: str) -> Iterator[ModuleType]:
    """Uses the caller's own connection if there is one."""
    os.environ.update(NO_TELEMETRY)
    ray = require("ray", "ray")
    if ray.is_initialized():
        yield ray
        return
    try:
        if address != "auto":
            _check_listening(address)
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise FedbenchError(
            f"No Ray cluster answers at {address!r} ({error}). Give the HOST:PORT that `ray start --head` printed."
        ) from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _check_listening(address: str) -> None:
    """Ray would keep trying a wrong address for minutes, and takes "local" as an order to start a cluster."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not parts.hostname or not parts.port:
        raise ValueError("it has no port")
    socket.create_connection((parts.hostname, parts.port), timeout=10).close()
