"""What can be tried of a network's CUDA settings without a GPU."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.backends import cudnn

from fedbench.learners.on_cuda import placed, repeatable, without_tf32
from fedbench.learners.seeding import seeded

SECOND = torch.device("cuda:1")


def as_placed(module):
    with mock.patch.object(nn.Module, "to", lambda module, device: module):
        return placed(copy.deepcopy(module), SECOND)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dropout_takes_the_masks_of_the_cpu(inplace, layout):
    x, plain = torch.rand(4, 3, 5, 6).contiguous(memory_format=layout), nn.Dropout(0.4, inplace)
    found = []
    for layer in (plain, as_placed(plain)):
        with seeded(0):
            found.append(torch.stack([layer(x.clone()), layer(x.clone()), layer.eval()(x.clone())]))
    assert found[0].equal(found[1])
    # The meta device draws nothing, so any draw is the CPU's.
    for size, drawn in ((100, True), (10**6, False)):
        before = torch.get_rng_state()
        assert as_placed(plain.train())(torch.ones(size, device="meta")).is_meta
        assert torch.get_rng_state().equal(before) != drawn


def test_only_recurrent_layers_go_without_cudnn(monkeypatch):
    seen = []
    monkeypatch.setattr(nn.GRU, "forward", lambda layer, x: seen.append(cudnn.enabled))
    layer = as_placed(nn.GRU(1, 1))
    layer(None), layer(None)
    assert seen == [False, False] and cudnn.enabled


def test_the_named_gpu_is_seeded_and_torchs_settings_are_put_back(monkeypatch):
    calls = mock.Mock(**{"device.return_value": nullcontext()})
    for name in ("device", "manual_seed"):
        monkeypatch.setattr(torch.cuda, name, getattr(calls, name))
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: nullcontext())
    monkeypatch.setattr(cudnn, "benchmark", True)

    def settings():
        return torch.are_deterministic_algorithms_enabled(), cudnn.benchmark, cudnn.allow_tf32

    with pytest.raises(KeyError), repeatable(SECOND, 7), without_tf32("cuda:1"):
        assert settings() == (True, False, False)
        raise KeyError
    assert settings() == (False, True, True)
    assert calls.mock_calls == [mock.call.device(SECOND), mock.call.manual_seed(7)]
