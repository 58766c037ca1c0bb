"""The server's half of a federation, which is the same on every runtime."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from torch import Tensor

from fedbench.channels import MASKED, channel_of
from fedbench.core import Budget, Learner, Model, Strategy
from fedbench.core.stress import DROPOUT, amount_of
from fedbench.runtimes.link import (
    KEYS,
    SURVEY,
    Link,
    Masking,
    Replies,
    Reply,
    Request,
    Setup,
    bytes_in,
    initial_weights,
    part_of,
    parts_of,
    placed,
    surveyed,
)
from fedbench.runtimes.masking import SINGLE_REPLIES, MaskedReplies, as_bytes
from fedbench.runtimes.site import require_an_end
from fedbench.utils.batching import in_every_repeat
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.randomness import Random


class Server:
    """Implements `Federation` over a link, and counts the rounds and the bytes of tensors that cross it."""

    def __init__(self, strategy: Strategy, learner: Learner, budget: Budget, link: Link, random: Random) -> None:
        self.budget = budget
        self.random, self._draws = random.about("server"), random
        # Sorted, so that sums do not depend on the order in which silos were listed or answered.
        self._members = dict(sorted(link.sizes.items()))
        self.patients = sum(self._members.values())
        self.setup = Setup(self.patients)
        self.bytes_up = self.bytes_down = 0
        self._strategy, self._learner, self._link = strategy, learner, link
        self._channel = channel_of(budget.channel)
        self._public_keys: dict[str, str] = {}
        self._without_keys = set(self._members)
        self._asked: Counter[str] = Counter()
        self._answered = list(self._members)
        self._requests = self._round = 0
        self._rounds_with_requests: set[int] = set()
        self.sizes = self._participants()

    @property
    def rounds(self) -> int:
        return self.budget.rounds

    @property
    def rounds_used(self) -> int:
        """The rounds in which some silo was asked, or how often the busiest was, if that is more."""
        return max([*self._asked.values(), len(self._rounds_with_requests)])

    def bytes_to_hand_out(self, weights: Tensor) -> int:
        """A federation ends by sending every member the model."""
        return len(self._members) * bytes_in(weights)

    @property
    def initial_weights(self) -> Tensor:
        return initial_weights(self.model, self._draws)

    @property
    def model(self) -> Model:
        return self.setup.model(self._learner, self._strategy)

    def part(self, *names: str) -> Tensor:
        return part_of(self._learner, self.model, names)

    def ask(self, step: Callable[..., Any], *tensors: Tensor, silos: Sequence[str] | None = None) -> Mapping[str, Any]:
        name = getattr(step, "__name__", repr(step))
        if getattr(step, "__self__", None) is not self._strategy or getattr(self._strategy, name, None) != step:
            raise FedbenchError(
                f"fed.ask got {name}, which cannot be found from another process. "
                "Pass a method of the strategy, as in fed.ask(self.local, weights)."
            )
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise FedbenchError(f"fed.ask(self.{name}, ...) can send only tensors. Wrap numbers in torch.tensor.")
        asked = list(self.sizes) if silos is None else [self._present(silo) for silo in sorted(set(silos))]
        if asked:
            self._asked.update(asked)
            self._rounds_with_requests.add(self._round)
            require_an_end(self._asked[asked[0]], self.budget, f"asked silo {asked[0]!r}")
        if self.budget.channel == MASKED and asked:
            return self._masked(asked, name, tensors, weighted=True)
        sent, channel = self._call(asked, name, tensors), self._channel
        if home := self._learner.home:
            arrived = sent
            sent = Replies(arrived, lambda silo: placed(arrived[silo], home))
        if channel is None:
            return sent
        # The method may go on to change its tensors in place.
        request = [tensor.clone() for tensor in tensors]
        return Replies(sent, lambda silo: channel.receive(sent[silo], request))

    def shuffled(self, *purpose: str | int, shared: bool = False) -> list[str]:
        repeat = 0 if shared else int(self.random.repeat)
        return self._in_order(self.sizes, "order", *purpose, *(("repeat", repeat) if repeat else ()))

    def mean(self, replies: Mapping[str, Any]) -> Any:
        silos = sorted(replies)
        patients = sum(self._members[silo] for silo in silos)
        if isinstance(replies, MaskedReplies):
            return placed(replies.summed(patients), self._learner.home)
        return _weighted_sum(replies, {silo: self._members[silo] / patients for silo in silos})

    def total(self, step: str, *tensors: Tensor) -> Any:
        """The sum of all members' replies to a step that is not the strategy's."""
        if self.budget.channel == MASKED:
            return self._masked(list(self._members), step, tensors, weighted=False).summed()
        replies = self._call(list(self._members), step, tensors)
        # Under a quorum, some members may not have answered.
        self._answered = sorted(replies)
        return _weighted_sum(replies, dict.fromkeys(self._answered, 1))

    def checkpoints(self) -> Iterator[Tensor]:
        """Run the set-up exchange and the strategy, and yield each global model."""
        if (survey := self._pooled_survey()) is not None:
            self.setup = Setup(self.setup.patients, survey)
            self.bytes_down += self.bytes_to_hand_out(survey)
        rounds = self._strategy.federate(self)
        for weights in rounds if isinstance(rounds, Iterator) else ():
            if not isinstance(weights, Tensor):
                raise FedbenchError(f"federate of {self._strategy.name} must yield a tensor, not {type(weights)}.")
            self._round += 1
            require_an_end(self._round, self.budget, "yielded a model")
            yield weights
            self.sizes = self._participants()
        if not self._round:
            raise FedbenchError(f"federate of {self._strategy.name} yielded nothing. It must yield the weights.")

    def run(self) -> Tensor:
        """The last global model."""
        for weights in self.checkpoints():
            last = weights
        return last

    def _participants(self) -> Mapping[str, int]:
        """Each silo has a draw of its own, so federations that share members mostly sample the same ones."""
        if self.budget.participation == 1:
            return self._members
        count = max(round(self.budget.participation * len(self._members)), 1)
        if amount_of(DROPOUT, self.budget.stress):
            present = self.random.about("dropout", self._round).uniform(len(self._members)) < self.budget.participation
            count = max(int(present.sum()), 1)
        order = self._in_order(self._members, "participation", int(self.random.repeat), self._round)
        return {silo: self._members[silo] for silo in sorted(order[:count])}

    def _in_order(self, silos: Mapping[str, int], *purpose: str | int) -> list[str]:
        return sorted(silos, key=lambda silo: self.random.about(*purpose, silo).stream)

    def _present(self, silo: str) -> str:
        if silo not in self._members:
            raise unknown_name("member", silo, self._members)
        if silo not in self.sizes:
            raise FedbenchError(
                f"Silo {silo!r} takes no part in round {self._round + 1}. With participation below 1, choose from "
                "fed.sizes or fed.shuffled anew in each round."
            )
        return silo

    def _pooled_survey(self) -> Tensor | None:
        return surveyed(self._learner, self._strategy, self._survey)

    def _survey(self, *earlier: Tensor) -> Tensor:
        summed = self.total(SURVEY, *earlier)
        if self.budget.channel == MASKED and not in_every_repeat(summed.isfinite().all()):
            raise FedbenchError("A column has values too large for a masked sum, which holds 1e36. Rescale it.")
        self.setup = Setup(sum(self._members[silo] for silo in self._answered))
        return summed

    def _masked(self, silos: Sequence[str], step: str, tensors: tuple[Tensor, ...], weighted: bool) -> MaskedReplies:
        if len(silos) == 1 < len(self._members):
            raise FedbenchError(f"{self._strategy.name} asks one silo alone. So it {SINGLE_REPLIES}.")
        if not self._public_keys:
            keys = self._call(list(self._members), KEYS, ())
            self._public_keys = {silo: as_bytes(cast(Tensor, keys[silo])).hex() for silo in keys}
        some = None if len(silos) == len(self._members) else silos
        masking = Masking(weighted, some, self._public_keys if self._without_keys.intersection(silos) else None)
        self._without_keys.difference_update(silos)
        return MaskedReplies(self._call(silos, step, tensors, masking), silos, self._strategy.name)

    def _call(
        self, silos: Sequence[str], step: str, tensors: tuple[Tensor, ...], masking: Masking | None = None
    ) -> Mapping[str, Reply]:
        round = self._round if self.budget.participation < 1 else None
        replies = self._link.call(silos, Request(self._requests, step, tensors, self.setup, round, masking))
        self._requests += 1
        self.bytes_down += len(silos) * bytes_in(tensors)
        self.bytes_up += sum(bytes_in(replies[silo]) for silo in replies)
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
