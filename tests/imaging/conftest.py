import dataclasses
from functools import partial

import pytest

from fedbench.batching import one_thread
from fedbench.benchmarks import picai as definitions
from fedbench.datasets.picai import phantom


@pytest.fixture(scope="session", autouse=True)
def needs_nnunet():
    pytest.importorskip("nnunetv2", reason="needs the nnunet extra")


@pytest.fixture(scope="module", autouse=True)
def single_threaded():
    with one_thread():
        yield


def shrunk(cases, **budget):
    full = definitions.PICAI_PHANTOM
    budget = dataclasses.replace(full.budget, **budget)
    return dataclasses.replace(full, load=partial(phantom.load, cases, 32), budget=budget, repeats=50)


@pytest.fixture(scope="session")
def tiny():
    """The protocol with next to no training."""
    return shrunk(30, rounds=3, steps=1)


@pytest.fixture(scope="session")
def quick():
    """The protocol with just enough training to learn."""
    return shrunk(100, rounds=2, steps=30)
