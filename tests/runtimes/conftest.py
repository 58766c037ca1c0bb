import itertools
import time
import uuid
from types import SimpleNamespace

import pytest

from fedbench.runtimes.processes import NO_TELEMETRY, isolation
from tests.runtimes.support import MARK, marked, wait_for


@pytest.fixture(scope="session")
def namespace():
    """Ray and NVFlare look at the machine's network, so tests start them only where there is none."""
    if isolation() is None:
        pytest.skip("needs a network namespace, and `unshare --net` is not allowed here")


@pytest.fixture
def nothing_left(monkeypatch):
    """Fails the test if a process that it started outlives it."""
    mark = uuid.uuid4().hex
    for name, value in {MARK: mark, "OMP_NUM_THREADS": "1", **NO_TELEMETRY}.items():
        monkeypatch.setenv(name, value)
    yield mark
    try:
        wait_for(lambda: not marked(mark), "all processes to end", 60)
    finally:
        for process in marked(mark):
            process.kill()


@pytest.fixture(scope="module")
def ticking_clock():
    """The server's deadlines run on a clock that ticks when it is read, so load cannot make a silo late."""
    clock = SimpleNamespace(monotonic=itertools.count(step=0.01).__next__, perf_counter=time.perf_counter)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedbench.runtimes.hub.time", clock)
        yield
