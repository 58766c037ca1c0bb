"""The two ends of the masked channel. A silo's secrets lie in its `Memory`, so they are saved with its replies."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fedbench.channels import masked
from fedbench.runtimes.link import Reply, Request
from fedbench.runtimes.refusal import Refusal
from fedbench.utils.batching import unbatched
from fedbench.utils.errors import FedbenchError

_SECRET, _PAIR = "<secret>", "<key shared with> "
SINGLE_REPLIES = "needs single silos' replies, and --channel masked gives the server only their sum"


def begin(memory: dict[str, Tensor]) -> Tensor:
    """Make this silo's secret, and return its public key."""
    secret = masked.new_secret()
    memory[_SECRET] = _tensor(secret)
    return _tensor(masked.public_key(secret))


def send(reply: Reply, request: Request, silo: str, size: int, memory: dict[str, Tensor], repeat: Tensor) -> Reply:
    if (masking := request.masking) is None or not (_SECRET in memory or peers(memory)):
        raise Refusal("The study's channel is masked, and this request asks for a reply without masks.")
    if _SECRET in memory:
        secret = as_bytes(memory.pop(_SECRET))
        for other, key in (masking.public_keys or {}).items():
            memory[_PAIR + other] = _tensor(masked.pair_key(secret, bytes.fromhex(key)))
    summed = peers(memory) if masking.silos is None else masking.silos
    occasion, keys = _occasion(request, summed, repeat), dict[str, bytes]()
    for other in (other for other in summed if other != silo):
        keys[other] = as_bytes(memory[_PAIR + other])
        # A reply also depends on what earlier requests left in the silo's memory, so each one changes the key.
        memory[_PAIR + other] = _tensor(hashlib.sha256(b"next key" + keys[other] + occasion).digest())
    return masked.masked(reply, size if masking.weighted else 1, silo, keys, occasion, repeat)


def peers(memory: Mapping[str, Tensor]) -> list[str]:
    """The members whose keys a silo has, itself included."""
    return sorted(name.removeprefix(_PAIR) for name in memory if name.startswith(_PAIR))


def as_bytes(key: Tensor) -> bytes:
    return bytes(key.tolist())


def _tensor(key: bytes) -> Tensor:
    return torch.tensor(list(key), dtype=torch.uint8)


def _occasion(request: Request, silos: Sequence[str], repeat: Tensor) -> bytes:
    """Two different replies under one mask would give their difference away, so all that a reply depends on is here."""
    setup, weighted = request.setup, request.masking and request.masking.weighted
    tensors = [unbatched(one, repeat) for one in (*request.tensors, setup.survey) if one is not None]
    layout = (len(request.tensors), [(tuple(one.shape), str(one.dtype)) for one in tensors])
    stated = (request.number, request.step, request.round, sorted(silos), weighted, setup.patients, layout)
    digest = hashlib.sha256(repr(stated).encode())
    for tensor in tensors:
        digest.update(
            tensor.detach()
            .cpu()
            .reshape(-1)
            .clone(memory_format=torch.contiguous_format)
            .view(torch.uint8)
            .numpy()
            .data
        )
    return digest.digest()


class MaskedReplies(Mapping[str, Reply]):
    """What `fed.ask` returns under masks. It says who answered, and only `fed.mean` can read it."""

    def __init__(self, sent: Mapping[str, Reply], asked: Sequence[str], method: str) -> None:
        if missing := [silo for silo in asked if silo not in sent]:
            raise FedbenchError(f"A masked sum needs every silo that was asked, and {missing[0]!r} did not answer.")
        self._sent, self._method = sent, method

    def summed(self, divisor: float = 1.0) -> Reply:
        return masked.summed((self._sent[silo] for silo in self._sent), divisor)

    def __getitem__(self, silo: str) -> Reply:
        raise FedbenchError(f"{self._method} {SINGLE_REPLIES}. Hand what fed.ask returns straight to fed.mean.")

    def __contains__(self, silo: object) -> bool:
        return silo in list(self._sent)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sent)

    def __len__(self) -> int:
        return len(self._sent)
