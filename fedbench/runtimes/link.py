"""What passes between the server and the silos. A runtime is an implementation of `Link`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, cast

import torch
from torch import Tensor

from fedbench.channels.base import Reply
from fedbench.core import Learner, Model, NetworkModel, Strategy
from fedbench.utils.errors import unknown_name
from fedbench.utils.randomness import Random

SURVEY = "<survey>"
"""The step that asks for `Learner.survey`. No method of a strategy can have this name."""
KEYS = "<keys>"
"""The step in which a silo makes its secret for this federation's masks, and answers with the public key."""
CENSUS = "<census>"
"""The step in which a silo counts the patients in its cells, before a deployed study trains."""
VALIDATE = "<validate>"
"""The step in which a silo scores a global model on the way."""
PREVIEW = "<preview>"
"""The step in which a silo scores what it would have if the federation ended now. Its memory stays as it is."""
FINISH = "<finish>"
"""The step in which a silo personalizes the final model and scores it."""
SCORING = (VALIDATE, PREVIEW, FINISH)
DESCRIBE, EVALUATE, KEEP = REPORTING = ("<describe>", "<evaluate>", "<keep>")
"""After a final fit, a silo describes its patients, judges a global model on them, and keeps its own model."""
INFORMATION = "<information>"
"""The step whose sum gives a final model's standard errors."""


def is_methods(step: str) -> bool:
    """Whether the step is a method of the strategy."""
    return not step.startswith("<")


@dataclass(eq=False)
class Setup:
    """What a federation settled before its first round. Every silo derives the same model from it."""

    patients: int
    survey: Tensor | None = None
    _model: Model | None = field(default=None, init=False, repr=False)

    def model(self, learner: Learner, strategy: Strategy) -> Model:
        if self._model is None:
            self._model = learner.model(strategy, self.survey, self.patients)
        return self._model


def initial_weights(model: Model, random: Random) -> Tensor:
    """Return a federation's initial weights, from the draws of its repeat."""
    return model.initial_weights(random.about("server", "initial weights"))


def part_of(learner: Learner, model: Model, names: Sequence[str]) -> Tensor:
    """Return the mask of these parts. A model that is no network has only a head."""
    mask = torch.zeros_like(model.head)
    for name in names:
        if "network" in learner.offers:
            mask = mask | cast(NetworkModel, model).part(name)
        elif name == "head":
            mask = mask | model.head
        elif name not in ("norms", "buffers"):
            raise unknown_name("part", name, ("head", "norms", "buffers"))
    return mask


@dataclass(frozen=True)
class Masking:
    """Tells a silo to mask its reply."""

    weighted: bool
    """Whether the reply is first multiplied by the silo's training patients."""
    silos: Sequence[str] | None = None
    """The silos whose replies are summed. None is every member."""
    public_keys: Mapping[str, str] | None = None
    """Each member's public key, in hexadecimal. They come until every member has had them."""


@dataclass(frozen=True)
class Request:
    number: int
    """Counts a federation's requests from 0, so that one sent twice can be recognized."""
    step: str
    """The name of a method of the strategy, `SURVEY`, or one of `SCORING`."""
    tensors: tuple[Tensor, ...]
    setup: Setup
    round: int | None = None
    """How many rounds have ended, where a silo cannot count them itself."""
    masking: Masking | None = None


class Link(Protocol):
    @property
    def sizes(self) -> Mapping[str, int]:
        """Each member's number of training patients."""

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        """Have each of `silos` handle the request. The mapping may load a reply only when it is read."""


def surveyed(learner: Learner, strategy: Strategy, summed: Callable[..., Tensor]) -> Tensor | None:
    """All that a learner's set-up exchanges found. `summed(*earlier)` is the sum of the silos' answers in one."""
    sums: list[Tensor] = []
    for _ in range(learner.needs_survey(strategy)):
        sums.append(summed(*sums))
    if len(sums) > 1:
        return torch.cat([part.flatten() for part in sums])
    return sums[0] if sums else None


class Replies(Mapping[str, Reply]):
    """Replies that are loaded each time they are read, so that the server holds one at a time."""

    def __init__(self, silos: Collection[str], load: Callable[[str], Reply]) -> None:
        self._silos, self._load = dict.fromkeys(silos), load

    def __getitem__(self, silo: str) -> Reply:
        if silo not in self._silos:
            raise KeyError(silo)
        return self._load(silo)

    def __iter__(self) -> Iterator[str]:
        return iter(self._silos)

    def __len__(self) -> int:
        return len(self._silos)


def as_reply(decoded: Tensor | Sequence[Tensor]) -> Reply:
    """JSON has no tuples."""
    return decoded if isinstance(decoded, Tensor) else tuple(decoded)


def parts_of(reply: Reply) -> tuple[Tensor, ...]:
    return reply if isinstance(reply, tuple) else (reply,)


def placed(reply: Reply, home: torch.device | None) -> Reply:
    if home is None:
        return reply
    return tuple(part.to(home) for part in reply) if isinstance(reply, tuple) else reply.to(home)


def bytes_in(reply: Reply) -> int:
    return sum(part.numel() * part.element_size() for part in parts_of(reply))
