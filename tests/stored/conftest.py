import shutil
from pathlib import Path

import pytest


def copy_of(release, tmp_path, monkeypatch):
    """A copy of a release's samples, with their own benchmarks known."""
    folder = shutil.copytree(Path(__file__).with_name(release), tmp_path / release)
    monkeypatch.setenv("FEDBENCH_BENCHMARKS", str(folder / "own"))
    return folder


@pytest.fixture
def v1(tmp_path, monkeypatch):
    return copy_of("v1", tmp_path, monkeypatch)


@pytest.fixture
def v2(tmp_path, monkeypatch):
    return copy_of("v2", tmp_path, monkeypatch)


@pytest.fixture
def steps_taken(tmp_path, monkeypatch):
    """Tells how many steps `programs/counted.py` has taken at the silos, in any process."""
    (tmp_path / "calls").touch()
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    return lambda: (tmp_path / "calls").stat().st_size
