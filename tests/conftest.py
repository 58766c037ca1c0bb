"""Every test runs offline, with a cache of its own. Tests of real data read the mirror, or skip."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Expected values are a CPU's. Only tests/cuda is meant for a GPU, which this variable must then name.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")

MIRROR = Path(os.environ["FEDBENCH_MIRROR"]).resolve() if os.environ.get("FEDBENCH_MIRROR") else None
# No download brings a GPU, or the files that may not be redistributed.
UNAVOIDABLE = re.compile("CUDA|beside the mirror|flwr_datasets")
LONG_FILES = (
    *("test_tutorials", "stored/test_release_manuals", "board/test_committed_boards", "networks/test_federations"),
    *("runtimes/test_deployment", "imaging/test_protocol", "studies/test_real", "runtimes/test_simulators"),
    *("imaging/test_own_images", "stored/test_deployments", "runtimes/test_ray", "test_install"),
)


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail a test that lacks its data, a tool or a package")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if (
        report.skipped
        and item.config.getoption("--forbid-skips")
        and not UNAVOIDABLE.search(reason := report.longrepr[2])
    ):
        report.outcome, report.longrepr = "failed", f"It may not be skipped here. {reason}"
    return report


def pytest_collection_modifyitems(items):
    """Long files start first, so that no worker is left alone with one at the end."""
    places = {f"tests/{name}.py": place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.nodeid.split("::")[0], len(places)))


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDBENCH_DATA", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("FEDBENCH_OFFLINE", "1")
        if MIRROR:
            patch.setenv("FEDBENCH_MIRROR", str(MIRROR))
        yield


@pytest.fixture(scope="session")
def mirror():
    if MIRROR is None or not MIRROR.is_dir():
        pytest.skip("needs the real data: set FEDBENCH_MIRROR to a mirror folder")
    return MIRROR


def beside(mirror, name):
    if not (mirror.parent / name).is_dir():
        pytest.skip(f"needs the folder {name}/ beside the mirror")
    return mirror.parent / name


@pytest.fixture(scope="session")
def reference(mirror):
    """Published results and outputs of the official tools."""
    return beside(mirror, "reference")


@pytest.fixture(scope="session")
def samples(mirror):
    """Real files as users have them."""
    return beside(mirror, "samples")


@pytest.fixture
def no_data(monkeypatch, tmp_path):
    """A machine with an empty cache, no mirror and no network."""
    monkeypatch.setenv("FEDBENCH_DATA", str(tmp_path / "empty-cache"))
    monkeypatch.delenv("FEDBENCH_MIRROR", raising=False)


@pytest.fixture
def command(capsys):
    """Runs `fedbench ...` in this process, and returns its status and output."""
    from fedbench.cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return subprocess.CompletedProcess([sys.executable, *arguments], status, *capsys.readouterr())

    return run
