"""Secure aggregation by pairwise masks: Bonawitz et al. 2017, without the shares that recover from a dropout.

A reply becomes fixed-point numbers modulo a power of two, held as limbs of 32 bits. Each pair of silos agrees on a key
by X25519. One adds that key's ChaCha20 stream and the other subtracts it, so the masks cancel in the sum of all
replies, and in no smaller one. The arithmetic is exact, whatever the order of the silos.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

from fedbench.channels.base import Reply
from fedbench.utils.batching import batched
from fedbench.utils.errors import FedbenchError

_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Half of the bits lie on each side of the point. So float64 is kept to 2⁻¹²⁸, and a network's float32 to 2⁻⁴⁸.
_WIDE, _NARROW = 8, 3


def new_secret() -> bytes:
    """Return a private key, drawn by the operating system, since the server has the seed of every other draw."""
    return X25519PrivateKey.generate().private_bytes_raw()


def public_key(secret: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def pair_key(secret: bytes, theirs: bytes) -> bytes:
    shared = X25519PrivateKey.from_private_bytes(secret).exchange(X25519PublicKey.from_public_bytes(theirs))
    return HKDF(hashes.SHA256(), 32, None, b"fedbench masks 1").derive(shared)


def masked(reply: Reply, weight: int, silo: str, keys: Mapping[str, bytes], occasion: bytes, repeat: Tensor) -> Reply:
    """The reply's layout, and `weight` times its values under a mask for each other silo in `keys`.

    `occasion` must be the same at all those silos, and must never come again with another reply.
    """
    parts = reply if isinstance(reply, tuple) else (reply,)
    limbs = _NARROW if max(parts, key=Tensor.numel).dtype in _TYPES[1:] else _WIDE
    layout = [int(isinstance(reply, tuple))]
    for part in parts:
        layout += [_TYPES.index(part.dtype) if part.dtype in _TYPES else 0, part.ndim, *part.shape]
    values = torch.cat([part.reshape(-1).cpu().double() for part in parts]) * weight
    streams = [(1 if silo < other else -1, hashlib.sha256(key + occasion).digest()) for other, key in keys.items()]
    return torch.tensor(layout), _mask(values, repeat, limbs, streams)


def summed(replies: Iterable[Reply], divisor: float = 1.0) -> Reply:
    """The sum of what was masked, over `divisor`. It is all NaN if some value was not finite, or did not fit."""
    count, total, layout = 0, torch.zeros((), dtype=torch.int64), list[int]()
    for own_layout, limbs in replies:
        if count and own_layout.tolist() != layout:
            raise FedbenchError("The silos answered with different shapes, so their masked replies have no sum.")
        # A limb travels as a signed number, because torch has few operations on unsigned ones.
        count, total, layout = count + 1, total + (limbs.long() & 0xFFFFFFFF), own_layout.tolist()
    values, parts, numbers = _unmask(total, count) / divisor, [], iter(layout[1:])
    for kind in numbers:
        shape = [next(numbers) for _ in range(next(numbers))]
        parts.append(values[: math.prod(shape)].reshape(shape).to(_TYPES[kind]))
        values = values[math.prod(shape) :]
    return tuple(parts) if layout[0] else parts[0]


@batched
def _mask(values: np.ndarray, repeat: np.ndarray, limbs: int, streams: Sequence[tuple[int, bytes]]) -> np.ndarray:
    """(repeats, limbs, values + 2). The last two count the silos that answered, and those whose values do not fit."""
    values = np.broadcast_to(values, (max(len(values), len(repeat)), values.shape[1]))
    fits = (np.abs(values) < 2.0 ** (16 * limbs - 1) / (len(streams) + 1)).all(1, keepdims=True)
    values = np.concatenate([np.where(fits, values, 0.0), np.ones_like(fits), ~fits], 1)
    rest, signs = np.rint(np.abs(values) * 2.0 ** (16 * limbs)), np.sign(values)
    digits = np.empty((len(values), limbs, values.shape[1]), np.int64)
    for limb in reversed(range(limbs)):
        digit = np.floor(rest / 2.0 ** (32 * limb))
        rest -= digit * 2.0 ** (32 * limb)
        digits[:, limb] = digit * signs
    zeros = bytes(4 * digits.size)
    for sign, key in streams:
        stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(zeros)
        (np.add if sign > 0 else np.subtract)(digits, np.frombuffer(stream, "<u4").reshape(digits.shape), out=digits)
    return _carried(digits).astype(np.uint32).view(np.int32)


@batched
def _unmask(totals: np.ndarray, silos: int) -> np.ndarray:
    digits, limbs = _carried(totals.copy()), totals.shape[1]
    signs = np.where(digits[:, -1] >> 31, -1, 1)
    digits = _carried(digits * signs[:, None])
    values = signs * sum(digits[:, limb] * 2.0 ** (32 * limb - 16 * limbs) for limb in range(limbs))
    if (values[:, -2] != silos).any():
        raise FedbenchError("The masks do not cancel, so no sum was taken. A silo has lost its keys: start afresh.")
    return np.where(values[:, -1:] == 0, values[:, :-2], np.nan)


def _carried(digits: np.ndarray) -> np.ndarray:
    """Carry between the limbs, in place.

    Each limb comes to lie from 0 to 2³² − 1, and what the last one would carry is dropped.
    """
    for limb in range(digits.shape[1] - 1):
        digits[:, limb + 1] += digits[:, limb] >> 32
    digits &= 0xFFFFFFFF
    return digits
