"""How a benchmark is run, apart from its protocol."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fedbench.runtimes.store import Progress
from fedbench.utils.errors import FedbenchError, check_jobs, unknown_name
from fedbench.utils.scalars import number, whole

MAX_REPEATS = 100_000
RUNTIMES = ("local", "flower", "nvflare")
FREE_RIDERS = 20
"""Each is one more federation, so a fixed number keeps the cost of a run in proportion to its silos."""


@dataclass(frozen=True)
class Options:
    """The options of a run. Only `repeats` and `seed` can change a score, and `quorum` if a silo is lost.

    Imaging is the exception: workers can get fewer threads, and a network's weights depend on their number.
    """

    repeats: Sequence[int]
    """The repeats' numbers, which count from 0."""
    seed: int
    jobs: int = 1
    chunk: int | None = None
    """How many repeats are batched together."""
    runtime: str = "local"
    resume: bool = True
    """Keep finished chunks in the cache until the run ends, and use those that an earlier attempt left."""
    ray_address: str | None = None
    """A running Ray cluster, which takes the place of `jobs`."""
    quorum: int | None = None
    """The fewest silos that a run across processes may go on with. None needs all of them."""
    patience: float | None = None
    """How many seconds a silo may take over one reply, being lost included. None is the benchmark's default."""
    free_riders: int = FREE_RIDERS
    """The most silos that are left out in turn."""
    curves: bool = False
    """Whether the method is also scored after each round."""
    progress: Progress | None = field(default=None, compare=False)
    """Keeps finished work until the whole command has ended. Without it, each part removes its own."""

    def __post_init__(self) -> None:
        for name in ("seed", "jobs", "free_riders", "chunk", "quorum"):
            if name not in ("chunk", "quorum") or getattr(self, name) is not None:
                object.__setattr__(self, name, whole(name, getattr(self, name)))
        if self.patience is not None:
            object.__setattr__(self, "patience", number("patience", self.patience))
        if not isinstance(self.repeats, range):
            object.__setattr__(self, "repeats", [whole("A repeat", repeat) for repeat in self.repeats])
        # A slice, because the length of a huge range overflows.
        if not 0 < len(self.repeats[: MAX_REPEATS + 1]) <= MAX_REPEATS:
            raise FedbenchError(f"repeats must be from 1 to {MAX_REPEATS:,}.")
        if not 0 <= self.seed < 2**32:
            raise FedbenchError(f"seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        check_jobs(self.jobs)
        if self.free_riders < 0:
            raise FedbenchError(f"free_riders must be 0 or more, not {self.free_riders}.")
        if self.chunk is not None and self.chunk < 1:
            raise FedbenchError(f"chunk must be at least 1, not {self.chunk}.")
        if self.runtime not in RUNTIMES:
            raise unknown_name("runtime", self.runtime, RUNTIMES)
        if self.runtime == "local" and (self.quorum is not None or self.patience is not None):
            raise FedbenchError("No silo can be lost in process. quorum and patience need runtime flower or nvflare.")
        if self.runtime != "local" and self.ray_address is not None:
            raise FedbenchError(f"A Ray cluster spreads in-process runs. It cannot be used with {self.runtime}.")
