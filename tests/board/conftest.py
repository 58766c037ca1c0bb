import dataclasses
import shutil
from contextlib import nullcontext

import pytest

import fedbench
from fedbench import benchmarks
from fedbench.benchmarks import prostate
from fedbench.leaderboard import child, verification
from tests.synthetic import SILOS


@pytest.fixture(scope="module", autouse=True)
def quick_protocol():
    """prostate-synthetic, cut down so that a whole submission takes a moment."""
    full = benchmarks.get("prostate-synthetic")
    model = dataclasses.replace(full.model, budget=dataclasses.replace(full.budget, rounds=4))
    with pytest.MonkeyPatch.context() as patch:
        quick = dataclasses.replace(full.with_dataset(full.dataset.select(*SILOS)), model=model, repeats=12)
        patch.setattr(prostate, "PROSTATE_SYNTHETIC", quick)
        yield quick


@pytest.fixture(scope="module", autouse=True)
def reruns_in_this_process():
    """A child takes seconds to start, so only the tests that ask for `real_child` have one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verification, "in_child", nullcontext)
        # Each edited score is otherwise tried 40 times for instability.
        patch.setattr(verification, "_TRIES", 4)
        yield


@pytest.fixture
def real_child(monkeypatch):
    monkeypatch.setattr(verification, "in_child", child.in_child)


@pytest.fixture(scope="module")
def honest_run(quick_protocol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("honest")
    fedbench.run("prostate-synthetic", fedbench.new_method(folder / "mine.py"), out=folder / "run")
    return folder / "run"


@pytest.fixture
def run_folder(honest_run, tmp_path):
    return shutil.copytree(honest_run, tmp_path / "run")
