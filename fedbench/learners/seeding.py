"""Seeding the generators from which other people's networks and datasets draw."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from fedbench.learners.on_cuda import repeatable
from fedbench.utils.batching import is_batching
from fedbench.utils.randomness import Random

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator


def seed_globals(*key: int) -> None:
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, from which initialization and augmentation draw. They are restored afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            seed_globals(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def seeded_unless_batching(draws: Random | None, device: torch.device | None = None) -> Iterator[None]:
    """Seed a user's code. Under batching, torch refuses code that draws for itself, and repeats then run one by one."""
    if is_batching():
        yield
        return
    with seeded(seed := draws.seed() if draws else 0), ExitStack() as stack:
        if device and device.type == "cuda":
            stack.enter_context(repeatable(device, seed))
        elif device and device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield


def is_generator(found: object) -> bool:
    return isinstance(found, Generator) and not isinstance(found, random.SystemRandom)


@contextmanager
def reseeded(generators: Sequence[Generator], advance: bool = True) -> Iterator[None]:
    """Seed a dataset's own generators from NumPy's global one. Their owner gets them back as they were."""
    if not generators:
        yield
        return
    before = None if advance else np.random.get_state()
    seeds = np.random.randint(2**32, size=len(generators), dtype=np.int64).tolist()
    if before is not None:
        np.random.set_state(before)
    with ExitStack() as restoring:
        for generator, seed in zip(generators, seeds, strict=True):
            if isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                restoring.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(seed).state
            elif isinstance(generator, random.Random):
                restoring.callback(generator.setstate, generator.getstate())
                generator.seed(seed)
            elif isinstance(generator, torch.Generator):
                restoring.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
            else:
                restoring.callback(generator.set_state, generator.get_state())
                generator.seed(seed)
        yield


def draws_in(call: Callable[[], object]) -> bool:
    """Return whether the call draws from the global generator of Python or of NumPy."""
    with seeded(0):
        untouched = random.random(), np.random.random()
    with seeded(0):
        call()
        return (random.random(), np.random.random()) != untouched
