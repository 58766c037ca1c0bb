import pytest

from fedbench import datasets


@pytest.fixture(scope="session")
def phantoms():
    pytest.importorskip("SimpleITK")
    return datasets.load("picai-phantom", cases=30, size=32)
