import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedbench.runtimes import wire
from fedbench.utils.errors import FedbenchError

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


@given(st.lists(st.tuples(st.lists(st.integers(0, 3), max_size=3), st.sampled_from(DTYPES)), max_size=4), st.text())
def test_a_message_arrives_as_it_was_sent(layouts, text):
    random = torch.Generator().manual_seed(0)
    tensors = [(100 * torch.rand(shape, dtype=torch.float64, generator=random)).to(dtype) for shape, dtype in layouts]
    tensors += [tensor.mT for tensor in tensors if tensor.ndim > 1]
    message = {"text": text, "nested": {"tensors": tensors}}
    found = wire.decode(wire.encode(message))
    assert found["text"] == text
    torch.testing.assert_close(found["nested"]["tensors"], tensors, rtol=0, atol=0)
    assert wire.encode(found) == wire.encode(message)


def test_a_pickle_is_refused_and_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with pytest.raises(FedbenchError, match="not written by fedbench"):
        wire.decode(pickle.dumps(Touch()))
    assert not (tmp_path / "ran").exists()


def test_a_cut_message_and_another_format_are_refused():
    with pytest.raises(FedbenchError, match="damaged"):
        wire.decode(wire.encode({"weights": torch.ones(5)})[:-1])
    with pytest.raises(FedbenchError, match="one version of fedbench"):
        wire.decode(wire.encode({"format": 2}))


def test_only_tensors_can_be_sent():
    with pytest.raises(FedbenchError, match="not set"):
        wire.encode({"state": {1}})
