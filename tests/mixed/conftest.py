import pytest
import torch

from fedbench.benchmarks.spc import spc_synthetic
from fedbench.learners.rows import TableRows


@pytest.fixture(scope="session")
def small():
    """Registries of 316 and 2,559 synthetic patients, and a short budget in which Taiwan takes full batches."""
    return spc_synthetic(size=0.03).with_budget(rounds=4, steps=6, batch_size=256, rate=0.03)


@pytest.fixture(scope="session")
def rows_of():
    def build(table, labels=None):
        table = torch.tensor(table, dtype=torch.float64)
        labels = None if labels is None else torch.tensor(labels, dtype=torch.uint8)
        return TableRows(table, torch.arange(len(table), dtype=torch.int32), labels)

    return build
