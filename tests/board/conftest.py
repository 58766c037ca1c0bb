import dataclasses
import shutil

import pytest

import fedbench
from fedbench import benchmarks
from fedbench.benchmarks import prostate
from tests.synthetic import SILOS


@pytest.fixture(scope="module", autouse=True)
def quick_protocol():
    """prostate-synthetic, cut down so that a whole submission takes a moment."""
    full = benchmarks.get("prostate-synthetic")
    dataset, budget = full.dataset.select(*SILOS), dataclasses.replace(full.budget, rounds=4)
    with pytest.MonkeyPatch.context() as patch:
        quick = dataclasses.replace(full, load=lambda: dataset, budget=budget, repeats=12)
        patch.setattr(prostate, "PROSTATE_SYNTHETIC", quick)
        yield quick


@pytest.fixture(scope="module")
def honest_run(quick_protocol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("honest")
    fedbench.run("prostate-synthetic", fedbench.new_method(folder / "mine.py"), out=folder / "run")
    return folder / "run"


@pytest.fixture
def run_folder(honest_run, tmp_path):
    return shutil.copytree(honest_run, tmp_path / "run")
