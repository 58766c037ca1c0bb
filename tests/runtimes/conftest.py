import uuid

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
