"""A recorded function gives what the function gives."""

import pytest
import torch
from torch import nn

from fedbench.utils.replay import Replayed


def with_a_literal(x):
    return [torch.tensor([1.0, 2.0, 3.0]).add_(x[1])]


def through_views(x):
    first, second = (copy := x.clone()).T.split([1, 2])
    second.relu_()
    return [torch.cat([second, first])[:, 1:], copy.view(torch.int32)]


def gradients(x):
    leaf = x.detach().requires_grad_()
    losses = torch.func.vmap(lambda row: nn.functional.layer_norm(row, (3,))[[0, 2]].exp().sum())(leaf)
    return torch.autograd.grad(losses.sum(), leaf)


def behind_torchs_back(x):
    return [torch.from_numpy(2 * x.numpy())]


@pytest.mark.parametrize(
    ("function", "runs"), [(with_a_literal, 2), (through_views, 2), (gradients, 2), (behind_torchs_back, 5)]
)
def test_it_is_replayed_exactly_or_not_at_all(function, runs):
    calls = []
    replayed = Replayed(lambda x: (calls.append(x), function(x))[1])
    for x in torch.randn(5, 4, 3, generator=torch.Generator().manual_seed(0)):
        assert all(torch.equal(*pair) for pair in zip(replayed(x), function(x), strict=True))
    assert len(calls) == runs
