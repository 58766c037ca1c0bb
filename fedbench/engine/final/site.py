"""A site in a final fit, which also answers the steps that the report and the saved model need."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from fedbench.core import Strategy
from fedbench.engine.final import description, performance
from fedbench.engine.final.description import Profile
from fedbench.engine.final.plan import FinalPlan
from fedbench.engine.tables.holding import checked
from fedbench.errors import FedbenchError
from fedbench.learners.rows import TableRows
from fedbench.runtimes.link import DESCRIBE, EVALUATE, INFORMATION, KEEP, Reply, Request, Setup
from fedbench.runtimes.site import Site, SiteSilo, global_predictor
from fedbench.strategies.glore import Glore


class Fitted(NamedTuple):
    """All that is needed to predict."""

    strategy: Strategy
    setup: Setup
    weights: Tensor
    profiles: list[Profile]
    """Of each column, in all sites' patients."""
    by_site: Mapping[str, Tensor | None]
    """Personalized weights. None stands for a model that the method holds only as a function."""


@dataclass(kw_only=True)
class FinalSite(Site):
    plan: FinalPlan
    frame: pd.DataFrame = field(repr=False)
    keep: Callable[[Fitted], None]
    """Gets the model with this site's own version, which is sent nowhere."""
    least_in_group: int = performance.LEAST_IN_GROUP

    def handle(self, request: Request) -> Reply:
        outcome = self.plan.benchmark.outcome
        if request.step == DESCRIBE:
            return description.packed(description.describe(self.frame, (*self.plan.columns, *outcome.columns)))
        if request.step == EVALUATE:
            predict = global_predictor(
                self.strategy, request.setup.model(self.learner, self.strategy), *request.tensors
            )
            outputs = checked(predict, TableRows(self.rows.table, self.rows.index), outcome).to("cpu", torch.float64)
            if not outputs.isfinite().all():
                raise FedbenchError(f"{self.strategy.name} predicted NaN or infinity for silo {self.name!r}.")
            return performance.evaluate(outcome, outputs.numpy(), self.rows.labels.numpy(), self.least_in_group)
        if request.step == KEEP:
            weights, profiles = request.tensors
            own = self.personalized(request.setup, weights)
            pooled = description.unpacked(profiles, self.plan.columns)
            by_site = {self.name: own if isinstance(own, Tensor) else None}
            self.keep(Fitted(self.strategy, request.setup, weights, pooled, by_site))
            return torch.empty(0)
        return super().handle(request)

    def _step(self, request: Request) -> Reply:
        if request.step != INFORMATION:
            return super()._step(request)
        silo, (weights,) = SiteSilo(self, request.setup, None), request.tensors
        # A Newton method's own step allows for what it fits at each site, such as an intercept.
        parts = self.strategy.local(silo, weights) if isinstance(self.strategy, Glore) else silo.derivatives(weights)
        return tuple(silo.size * part for part in parts)
