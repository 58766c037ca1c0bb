"""What crosses a network: JSON with tensors in it, laid out as one safetensors file. Nothing is pickled."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import atomic_file
from fedbench.version import __version__

FORMAT_VERSION = 1
_OUTLINE, _TENSOR = "outline", "<tensor>"


class Damaged(FedbenchError):
    def __init__(self, source: bytes | Path) -> None:
        super().__init__(f"{_called(source)} is damaged, or was not written by fedbench.")


def encode(message: Mapping[str, Any]) -> bytes:
    """Return a message's bytes. The same message always gives the same bytes. Tuples come back as lists."""
    tensors: dict[str, Tensor] = {}

    def set_aside(value: Any) -> dict[str, str]:
        if not isinstance(value, Tensor):
            raise FedbenchError(f"Only tensors can be sent or kept in silo.state, not {type(value).__name__}.")
        name = str(len(tensors))
        # safetensors refuses tensors that share memory, as a reply and the state often do.
        tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {_TENSOR: name}

    outline = bytearray(json.dumps({"format": FORMAT_VERSION, **message}, default=set_aside).encode())
    return safetensors.torch.save({_OUTLINE: torch.frombuffer(outline, dtype=torch.uint8), **tensors})


def decode(source: bytes | Path) -> dict[str, Any]:
    """The tensors of a file are mapped, so they take memory only while they are used."""
    try:
        tensors = safetensors.torch.load_file(source) if isinstance(source, Path) else safetensors.torch.load(source)
        message = json.loads(
            tensors[_OUTLINE].numpy().tobytes(),
            object_hook=lambda found: tensors[found[_TENSOR]] if _TENSOR in found else found,
        )
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Damaged(source) from error
    if not isinstance(message, dict) or message.pop("format", None) != FORMAT_VERSION:
        raise FedbenchError(f"{_called(source)} is not of format {FORMAT_VERSION}. Use one version of fedbench.")
    return message


def answer_to(request: str, answer: Mapping[str, Any]) -> bytes:
    """Return a site's answer to the request with this digest."""
    return encode({"to": request, "fedbench": __version__, **answer})


def read_answer(data: bytes) -> dict[str, Any]:
    """Return a site's answer without its version, which is checked as it arrives and so never stored."""
    answer = decode(data)
    if (theirs := answer.pop("fedbench", None)) != __version__:
        raise FedbenchError(
            f"It has fedbench {str(theirs or '0.1.0')[:20]!r}, and the server has {__version__!r}. Install one version "
            "on both, and run the same commands again."
        )
    return answer


def _called(source: bytes | Path) -> str:
    return str(source) if isinstance(source, Path) else "The message"


def keep(path: Path, data: bytes) -> None:
    with atomic_file(path) as scratch:
        scratch.write_bytes(data)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def digest_of_facts(facts: Mapping[str, Any]) -> str:
    return digest(json.dumps(facts, sort_keys=True).encode())
