"""What every benchmark offers to `run`, `verify` and the leaderboards."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from fedbench.benchmarks.methods import Method
from fedbench.benchmarks.scores import Scores
from fedbench.core import Budget, privacy_of
from fedbench.errors import FedbenchError, check_jobs, unknown_name
from fedbench.metrics.intervals import Interval, Uncertainty
from fedbench.scalars import number, whole

MAX_REPEATS = 100_000
RUNTIMES = ("local", "flower", "nvflare")
SHORTFALL = "quorum_shortfall"
"""The key in an outcome's details that names the silos which `Options.quorum` let it go on without."""


@dataclass(frozen=True)
class Options:
    """How to run. Only `repeats` and `seed` can change a score, and `quorum` if a silo is lost.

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

    def __post_init__(self) -> None:
        for name in ("seed", "jobs", "chunk", "quorum"):
            if name in ("seed", "jobs") or getattr(self, name) is not None:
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
        if self.chunk is not None and self.chunk < 1:
            raise FedbenchError(f"chunk must be at least 1, not {self.chunk}.")
        if self.runtime not in RUNTIMES:
            raise unknown_name("runtime", self.runtime, RUNTIMES)
        if self.runtime == "local" and (self.quorum is not None or self.patience is not None):
            raise FedbenchError("No silo can be lost in process. quorum and patience need runtime flower or nvflare.")
        if self.runtime != "local" and self.ray_address is not None:
            raise FedbenchError(f"A Ray cluster spreads in-process runs. It cannot be used with {self.runtime}.")


@dataclass(frozen=True)
class Cost:
    """What one federation of all silos spent, in the repeat that spent most."""

    rounds: int = 0
    """How often the busiest silo was asked."""
    bytes: int = 0
    """Of all tensors sent either way, with the set-up exchange and the final model."""
    trainings: int = 0
    """Calls of `Silo.train` at the busiest silo, with personalization."""
    tuning_bytes: int = 0

    def or_more(self, other: "Cost") -> "Cost":
        return Cost(*map(max, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class Outcome:
    scores: Scores
    cost: Cost = Cost()
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further facts for the manifest, such as how often tuning chose each candidate."""


@dataclass(frozen=True, kw_only=True)
class Benchmark(ABC):
    """A versioned protocol. Any change that moves a score needs a new `version`."""

    name: str
    version: int
    title: str
    budget: Budget
    offers: frozenset[str]
    """What strategies may need of its learner, such as "convex" and "tabular"."""
    metrics: tuple[str, ...]
    """The first ranks the board."""
    uncertainty: Uncertainty
    repeats: int
    seed: int = 1234
    synthetic: bool = False
    verified_repeats: int | None = None
    """How many repeats `verify` reruns by default. None is all of them."""
    published: Mapping[str, Mapping[str, Interval]] = field(default_factory=dict)
    """Rows for the board that a paper printed and nobody reran: each one's figures, by metric."""

    def unsuited(self, method: Method) -> str | None:
        """Why this method cannot run here, if it cannot."""
        needs = set(method.strategy.needs) | ({"open features"} if method.brings_features else set())
        needs |= {"privacy"} if privacy_of(method.strategy) else set()
        if lacking := needs - self.offers:
            return f"{method.name} needs {' and '.join(map(repr, sorted(lacking)))}, which {self.name} does not offer."
        return None

    def marked_synthetic(self) -> Self:
        """For generated data under a benchmark that is meant for real data, as with a user's own exports."""
        return self if self.synthetic else replace(self, synthetic=True, title=f"{self.title} (synthetic)")

    def at_version(self, version: int) -> Self:
        """The protocol that a stored run of this version followed, where it is kept. Otherwise, this one."""
        return self

    def with_metrics(self, names: Sequence[str]) -> Self:
        return replace(self, metrics=tuple(names))

    def test_size(self, patients: int) -> int | None:
        """How many of a silo's patients are scored in one repeat, if a rule says."""
        return None

    def labelled(self) -> Self:
        """This benchmark, marked synthetic if its data turns out to be."""
        return self

    def write_predictions(self, method: Method | None, options: Options, folder: Path) -> None:  # noqa: B027
        """Fill `folder` with what `rescore` takes, after a method or the references have run. Tables need none."""

    def rescore(self, predictions: Path, method: str, options: Options) -> Scores:
        """Score the `predictions` folder of a run, on a benchmark that is too costly to rerun."""
        raise FedbenchError(f"{self.name} takes methods, not predictions.")

    @abstractmethod
    def patients(self) -> Mapping[str, int]:
        """The size of each scored silo."""

    @abstractmethod
    def fingerprint(self, options: Options) -> Mapping[str, str]:
        """The sha256 of the `data`, and of the `splits` in these repeats."""

    @abstractmethod
    def run_method(self, method: Method, options: Options) -> Outcome:
        """Score a method in the `federated` arm, and in the `free-riding` arm where there is one."""

    @abstractmethod
    def run_references(self, method: Method | None, options: Options) -> Scores:
        """Score local and centralized training and any fixed baselines, on `method`'s columns if it brings its own."""
