import pytest

from fedbench import benchmarks


@pytest.fixture(scope="session")
def cohorts():
    return benchmarks.get("prostate-synthetic")
