"""The server's half of a federation, which is the same on every runtime."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from fedbench.core import Budget, Learner, Strategy
from fedbench.errors import FedbenchError, unknown_name
from fedbench.randomness import Random
from fedbench.runtimes.link import SURVEY, Link, Reply, Request, Setup, bytes_in, parts_of, surveyed


class Server:
    """Implements `Federation` over a link, and counts the rounds and the bytes of tensors that cross it."""

    def __init__(self, strategy: Strategy, learner: Learner, budget: Budget, link: Link, random: Random) -> None:
        self.budget = budget
        self.random = random.about("server")
        # Sorted, so that sums do not depend on the order in which silos were listed or answered.
        self.sizes: Mapping[str, int] = dict(sorted(link.sizes.items()))
        self.setup = Setup(sum(self.sizes.values()))
        self.bytes_sent = 0
        self._strategy, self._learner, self._link = strategy, learner, link
        self._asked: Counter[str] = Counter()
        self._requests = 0

    @property
    def rounds(self) -> int:
        return self.budget.rounds

    @property
    def rounds_used(self) -> int:
        """How often the busiest silo was asked."""
        return max(self._asked.values(), default=0)

    @property
    def initial_weights(self) -> Tensor:
        return self.setup.model(self._learner, self._strategy).initial_weights(self.random.about("initial weights"))

    def ask(self, step: Callable[..., Any], *tensors: Tensor, silos: Sequence[str] | None = None) -> Mapping[str, Any]:
        name = getattr(step, "__name__", repr(step))
        if getattr(step, "__self__", None) is not self._strategy or getattr(self._strategy, name, None) != step:
            raise FedbenchError(
                f"fed.ask got {name}, which cannot be found from another process. "
                "Pass a method of the strategy, as in fed.ask(self.local, weights)."
            )
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise FedbenchError(f"fed.ask(self.{name}, ...) can send only tensors. Wrap numbers in torch.tensor.")
        asked = list(self.sizes) if silos is None else sorted(set(silos))
        for silo in asked:
            if silo not in self.sizes:
                raise unknown_name("member", silo, self.sizes)
        self._asked.update(asked)
        return self._call(asked, name, tensors)

    def shuffled(self, *purpose: str | int) -> list[str]:
        return sorted(self.sizes, key=lambda silo: self.random.about("order", *purpose, silo).stream)

    def mean(self, replies: Mapping[str, Any]) -> Any:
        silos = sorted(replies)
        patients = sum(self.sizes[silo] for silo in silos)
        return _weighted_sum(replies, {silo: self.sizes[silo] / patients for silo in silos})

    def checkpoints(self) -> Iterator[Tensor]:
        """Run the set-up exchange and the strategy, and yield each global model."""
        members = list(self.sizes)
        if (survey := surveyed(self._learner, self._strategy, self._survey)) is not None:
            self.setup = Setup(self.setup.patients, survey)
            self.bytes_sent += len(members) * bytes_in(survey)
        rounds, weights = self._strategy.federate(self), None
        for weights in rounds if isinstance(rounds, Iterator) else ():
            if not isinstance(weights, Tensor):
                raise FedbenchError(f"federate of {self._strategy.name} must yield a tensor, not {type(weights)}.")
            yield weights
        if weights is None:
            raise FedbenchError(f"federate of {self._strategy.name} yielded nothing. It must yield the weights.")
        self.bytes_sent += len(members) * bytes_in(weights)

    def run(self) -> Tensor:
        """The last global model."""
        for weights in self.checkpoints():
            last = weights
        return last

    def _survey(self, *earlier: Tensor) -> Tensor:
        surveys = self._call(list(self.sizes), SURVEY, earlier)
        # Under a quorum, some members may not have answered.
        answered = sorted(surveys)
        self.setup = Setup(sum(self.sizes[silo] for silo in answered))
        return _weighted_sum(surveys, dict.fromkeys(answered, 1))

    def _call(self, silos: Sequence[str], step: str, tensors: tuple[Tensor, ...]) -> Mapping[str, Reply]:
        replies = self._link.call(silos, Request(self._requests, step, tensors, self.setup))
        self._requests += 1
        self.bytes_sent += len(silos) * bytes_in(tensors) + sum(bytes_in(replies[silo]) for silo in replies)
        return replies


def _weighted_sum(replies: Mapping[str, Reply], weights: Mapping[str, float]) -> Any:
    """Reads one reply at a time, so that memory does not grow with the number of silos."""
    totals: list[Tensor] = []
    for silo, weight in weights.items():
        reply = replies[silo]
        parts = [part * weight for part in parts_of(reply)]
        if totals and [part.shape for part in parts] != [total.shape for total in totals]:
            raise FedbenchError(odd_shapes(replies))
        totals = [total + part for total, part in zip(totals, parts, strict=True)] if totals else parts
    if not totals:
        raise FedbenchError("There are no replies to average.")
    return tuple(totals) if isinstance(reply, tuple) else totals[0]


def odd_shapes(replies: Mapping[str, Reply]) -> str | None:
    """Names the silos whose replies are shaped unlike most, if there are any."""
    groups: dict[str, list[str]] = {}
    for silo in sorted(replies):
        groups.setdefault(str([tuple(part.shape) for part in parts_of(replies[silo])]), []).append(repr(silo))
    if len(groups) < 2:
        return None
    (usual, most), *odd = sorted(groups.items(), key=lambda group: -len(group[1]))
    found = " and ".join(f"{', '.join(silos)} answered with shapes {shapes}" for shapes, silos in odd)
    others = "the others have" if len(most) > 1 else f"silo {most[0]} has"
    return f"Silo {found}, where {others} {usual}."
