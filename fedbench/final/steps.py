"""The steps of a final fit, and the server's end of them. Every request opens with what the sites have agreed on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbench.runtimes.link import Link, Request, parts_of
from fedbench.runtimes.server import Server
from fedbench.small_cells import Rules

COUNT, SUM, TOTALS = "<count>", "<sum>", "<totals>"
"""Every final fit sums these: `Counts`, `Sums` and the model's `Totals`."""
CROSS, SCREEN, MOMENTS, NEWTON = "<cross>", "<screen>", "<moments>", "<newton>"
"""The default fit sums these too."""


class SummedStep(NamedTuple):
    """A further step whose replies are summed over all sites, with the words for a site's log."""

    meaning: str
    parts: Sequence[str]
    answer: Callable[..., Sequence[Any]]
    of_the_model: bool


SUMMED_STEPS: dict[str, SummedStep] = {}


def summed_step(meaning: str, *parts: str, of_the_model: bool = False) -> Callable[[Callable[..., Any]], str]:
    """Return a decorator that turns a site's function into a step's name, for `Sites.total`.

    The function takes the site's `SiteRows` and the request's arrays, and returns an array for each of `parts`. With
    `of_the_model`, the request opens with the final model, and the function gets it after the rows, as a `SiteModel`.
    """

    def register(answer: Callable[..., Any]) -> str:
        name = f"<{answer.__name__.lower()}>"
        SUMMED_STEPS[name] = SummedStep(meaning, parts, answer, of_the_model)
        return name

    return register


class Totals(NamedTuple):
    """The totals of one output of the final model, in all sites' rows."""

    rows: float
    events: float
    loss: float
    null_loss: float
    """The loss of a model which gives all of a site's patients the same output."""


def as_tensors(*arrays: Any) -> tuple[Tensor, ...]:
    return tuple(one if isinstance(one, Tensor) else torch.from_numpy(np.array(one, order="C")) for one in arrays)


def as_reply(*arrays: Any) -> tuple[Tensor, ...]:
    """Return the arrays as tensors that can be summed."""
    return tuple(one.double() for one in as_tensors(*arrays))


@dataclass(frozen=True)
class Sites:
    """All sites of a final fit, as the server reaches them."""

    server: Server
    link: Link
    rules: Rules
    hiding: float = 0.0
    """The rows up to which a site withholds its events."""
    covering: tuple[float, ...] = ()
    """The same for each counted entry of the sites' descriptions."""
    learned: tuple[float, ...] = ()
    """A formula's knots and centres."""

    @property
    def _opening(self) -> np.ndarray:
        return np.array([self.rules.min_count, self.hiding, *self.learned], float)

    def total(self, step: str, *arrays: Any) -> list[np.ndarray]:
        """Return the sum of all sites' replies. Under masks, the server sees nothing else of them."""
        return [part.numpy() for part in self.server.total(step, *as_tensors(self._opening, *arrays))]

    def each(self, silos: Sequence[str], step: str, *arrays: Any) -> dict[str, tuple[Tensor, ...]]:
        """Return these sites' own replies, which are never masked."""
        request = Request(-1, step, as_tensors(self._opening, *arrays), self.server.setup)
        replies = self.link.call(sorted(silos), request) if silos else {}
        return {silo: parts_of(replies[silo]) for silo in silos}

    def totals(self, *model: Any) -> list[Totals]:
        return list(map(Totals._make, self.total(TOTALS, *model)[0].tolist()))
