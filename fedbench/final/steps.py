"""The steps of a final fit, and the server's end of them. Every request opens with the study's minimum count."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbench.final.counts import Counts, Sums, require_summable, summed_by_all
from fedbench.final.plan import FinalPlan
from fedbench.runtimes.link import Link, Request, parts_of
from fedbench.runtimes.server import Server
from fedbench.small_cells import Rules

COUNT, SUM, TOTALS = "<count>", "<sum>", "<totals>"
"""Every final fit sums these: `Counts`, `Sums` and the model's `Totals`."""
CROSS, SCREEN, MOMENTS, NEWTON = "<cross>", "<screen>", "<moments>", "<newton>"
"""The default fit sums these too."""


class Totals(NamedTuple):
    """Of one output of the final model, in all sites' rows."""

    rows: float
    events: float
    loss: float
    null_loss: float
    """That of a model which gives all of a site's patients the same output."""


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

    def total(self, step: str, *arrays: Any) -> list[np.ndarray]:
        """Return the sum of all sites' replies. Under masks, the server sees nothing else of them."""
        return [part.numpy() for part in self.server.total(step, *as_tensors(self.rules.min_count, *arrays))]

    def each(self, silos: Sequence[str], step: str, *arrays: Any) -> dict[str, tuple[Tensor, ...]]:
        """Return these sites' own replies, which are never masked."""
        request = Request(-1, step, as_tensors(self.rules.min_count, *arrays), self.server.setup)
        replies = self.link.call(sorted(silos), request) if silos else {}
        return {silo: parts_of(replies[silo]) for silo in silos}

    def totals(self, *model: Any) -> list[Totals]:
        return list(map(Totals._make, self.total(TOTALS, *model)[0].tolist()))

    def counted(self, plan: FinalPlan) -> tuple[Counts, Sums]:
        counts = Counts(*self.total(COUNT))
        require_summable(plan, counts)
        return counts, Sums(*self.total(SUM, summed_by_all(plan, self.rules, counts)))
