import shutil
from pathlib import Path

import pytest


@pytest.fixture
def v1(tmp_path, monkeypatch):
    """A copy of the samples, with their own benchmarks known."""
    folder = shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1")
    monkeypatch.setenv("FEDBENCH_BENCHMARKS", str(folder / "own"))
    return folder


@pytest.fixture
def steps_taken(tmp_path, monkeypatch):
    """Tells how many steps `programs/counted.py` has taken at the silos, in any process."""
    (tmp_path / "calls").touch()
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    return lambda: (tmp_path / "calls").stat().st_size
