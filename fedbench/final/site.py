"""A site in a final fit, which also answers the steps that the report and the saved model need."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.core import ConvexModel, Predictor, Rows, Strategy
from fedbench.core.own_model import tensors_of
from fedbench.data.tables import checked
from fedbench.datasets.tabular import TabularDataset
from fedbench.final import description, performance, summaries, suppression
from fedbench.final.baseline import Baseline
from fedbench.final.benefit import TimedRisks
from fedbench.final.counts import Counts, Peers, SiteRows, Sums
from fedbench.final.description import ColumnProfile
from fedbench.final.formula import term_names
from fedbench.final.life_table import LifeTable
from fedbench.final.linear_model import Regression
from fedbench.final.performance import Performance
from fedbench.final.plan import FinalPlan, has_intercept
from fedbench.final.regression import without_support
from fedbench.final.steps import COUNT, SUM, SUMMED_STEPS, TOTALS, as_reply
from fedbench.final.summaries import SiteModel
from fedbench.learners.rows import TableRows
from fedbench.runtimes.link import DESCRIBE, EVALUATE, INFORMATION, KEEP, REPORTING, Reply, Request, Setup
from fedbench.runtimes.refusal import Refusal
from fedbench.runtimes.site import Site, SiteSilo, global_predictor
from fedbench.small_cells import Rules
from fedbench.strategies.glore import Glore
from fedbench.strategies.shared_slopes import SharedSlopes
from fedbench.utils.errors import FedbenchError

# The pull leaves a site's intercept all but free, and keeps it finite where the site has no events.
_WITH_SITE_TERMS = SharedSlopes(pull=1e-3)


class Fitted(NamedTuple):
    """All that is needed to predict."""

    strategy: Strategy
    setup: Setup
    weights: Tensor
    profiles: list[ColumnProfile]
    """The profile of each column, in all sites' patients."""
    by_site: Mapping[str, Tensor | Mapping[str, Tensor] | None]
    """Personalized weights, or the default fit's intercepts, which are NaN where a site's outcomes are all alike.

    None stands for a model that the method holds only as a function.
    """
    regression: Regression | None = None
    """The default fit, which has no weights."""
    unsupported: Mapping[str, list[str]] = MappingProxyType({})
    """The values of each column for which there is no finite estimate. "" stands for a gap."""
    separated: Sequence[str] = ()
    """Terms with an infinite slope, which leave no patient with a prediction."""
    baselines: Mapping[str, Baseline] = MappingProxyType({})
    """For survival: each site's, and under "" the shared one."""


def saved_profiles(plan: FinalPlan, rules: Rules, counts: Counts, sums: Sums) -> list[ColumnProfile]:
    pooled = description.pooled_profiles(plan, counts, sums)[: len(plan.columns)]
    return [description.for_a_saved_model(one, rules) for one in pooled]


def taken(kind: Any, arrays: Iterator[np.ndarray]) -> Any:
    """Return a named tuple of this kind, made of the next arrays."""
    return kind(*islice(arrays, len(kind._fields)))


@dataclass(kw_only=True)
class FinalSite(Site):
    """A site whose method fits the model."""

    plan: FinalPlan
    dataset: TabularDataset = field(repr=False)
    """Has this site's table."""
    keep: Callable[[Fitted], None]
    """Gets the model with this site's own version, which is sent nowhere."""
    min_count: int = 1
    """The lowest that this site lets a study have."""
    peers: Peers | None = field(default=None, repr=False)
    _kept_rows: tuple[list[float], SiteRows] | None = field(default=None, init=False, repr=False)

    def handle(self, request: Request) -> Reply:
        return self._answer(request) if request.step in REPORTING else super().handle(request)

    def own_survey(self, rows: Rows) -> Tensor | None:
        """Return it without exact counts, since a model of this site alone is saved with it."""
        survey, rules = super().own_survey(rows), self._kept_rows[1].rules if self._kept_rows else Rules()
        return survey if survey is None else self.learner.coarsened(survey, len(rows), rules.min_count, alone=True)

    def _step(self, request: Request) -> Reply:
        ours = request.step in (COUNT, SUM, TOTALS, INFORMATION, *SUMMED_STEPS)
        return self._answer(request) if ours else super()._step(request)

    def _answer(self, request: Request) -> Reply:
        opening, tensors = request.tensors[0].tolist(), request.tensors[1:]
        least, hiding, *learned = opening
        if int(least) < self.min_count:
            raise Refusal("It was asked to allow smaller cells than its rules do, and refused.")
        if self._kept_rows is None or self._kept_rows[0] != opening:
            self.plan, ids = self.plan.with_learned(learned), (self.dataset.patient_ids or {}).get(self.name)
            rows = SiteRows.of(self.plan, Rules(int(least)), self.dataset[self.name], ids)
            rows = replace(rows, peers=self.peers, hides_events=suppression.hides_events(rows, hiding))
            if self.peers:
                self.peers.rows[self.name] = rows
            self._kept_rows = opening, rows
        rows = self._kept_rows[1]
        if request.step == COUNT:
            return as_reply(*rows.counts())
        if request.step == SUM:
            return as_reply(*rows.sums(*(one.numpy() for one in tensors)))
        if (step := SUMMED_STEPS.get(request.step)) and not step.of_the_model:
            return as_reply(*step.answer(rows, *(one.numpy() for one in tensors)))
        if request.step == DESCRIBE:
            patients = rows.patients_in(np.ones((len(rows.frame), 1), bool))
            covering, *grid = (one.numpy() for one in tensors)
            profiles = description.describe(rows, suppression.withheld_entries(rows, covering))
            return as_reply(patients, description.packed(profiles), summaries.shown_times(rows, LifeTable(*grid)))
        return self._of_the_model(request, rows, tensors)

    def _of_the_model(self, request: Request, rows: SiteRows, tensors: Sequence[Tensor]) -> Reply:
        setup, (weights, *others), outcome = request.setup, tensors, self.plan.outcome
        if request.step == INFORMATION:
            return as_reply(
                *self._information(SiteSilo(self, setup, None), weights, rows, bool(others[0]) and self.min_count == 1)
            )
        if request.step == KEEP:
            arrays = (one.numpy() for one in others)
            pooled = (taken(Counts, arrays), taken(Sums, arrays), next(arrays))
            fitted = method_fitted(self.plan, rows.rules, self.strategy, setup, weights, *pooled)
            own, table = self.personalized(setup, weights), taken(LifeTable, arrays)
            baselines = summaries.own_baselines(rows, self.name, table, lambda: self._model(setup, own))
            self.keep(fitted._replace(by_site={self.name: tensors_of(own)}, baselines=baselines))
            return torch.empty(0)
        model, arrays = self._model(setup, weights), (one.numpy() for one in others)
        if request.step == TOTALS:
            return as_reply(performance.totals(outcome, model.outputs, rows.likelihood.targets))
        if step := SUMMED_STEPS.get(request.step):
            return as_reply(*step.answer(rows, model, *arrays))
        assert request.step == EVALUATE
        if not np.isfinite(model.outputs).all():
            raise FedbenchError(f"{self.strategy.name} predicted NaN or infinity for silo {self.name!r}.")
        grouped, table = bool(next(arrays)), taken(LifeTable, arrays)
        timed = summaries.timed_risks(rows, table, model.outputs, table.baseline())
        return as_reply(self._judged(model.outputs, rows, timed, grouped))

    def _model(self, setup: Setup, own: Tensor | Predictor) -> SiteModel:
        """Return these weights, or this predictor, in the site's rows."""
        if isinstance(own, Tensor):
            own = global_predictor(self.strategy, setup.model(self.learner, self.strategy), own)
        outputs = checked(own, TableRows(self.rows.table, self.rows.index), self.plan.outcome)
        return SiteModel(outputs.to("cpu", torch.float64).numpy())

    def _judged(
        self, outputs: np.ndarray, rows: SiteRows, timed: TimedRisks | None, grouped: bool = True
    ) -> np.ndarray:
        """A site sends the calibration groups of one model only, since those of two differ by a few patients."""
        outcome = self.plan.outcome
        found = performance.evaluate(
            outcome, outputs, rows.likelihood.targets, rows.rules, rows.patients, timed, rows.exact
        )
        found = found if grouped or rows.exact else performance.without_groups(found)
        if rows.hides_events:
            found = np.array([performance.without_events(Performance.unpacked(one)).packed() for one in found])
        if outcome.in_units and (rows.withheld & ~rows.flags).any():
            # The mean prediction of a linear model, less the part of the means on show, would give the withheld one.
            return performance.without_level(found)
        return found

    def _information(self, silo: SiteSilo, weights: Tensor, rows: SiteRows, clustered: bool) -> Iterator[Tensor]:
        """Yield the summed loss, gradient and Hessian, the products of patients' gradients, and glore's check."""
        # A Newton method's own step allows for what it fits at each site, such as an intercept.
        parts = self.strategy.local(silo, weights) if isinstance(self.strategy, Glore) else silo.derivatives(weights)
        yield from (silo.size * part for part in parts)
        yield self._meat(silo, weights, rows) if clustered else torch.empty(0)
        if type(self.strategy) is Glore and has_intercept(self.plan.outcome):
            yield from (silo.size * part for part in _WITH_SITE_TERMS.local(silo, weights))

    def _meat(self, silo: SiteSilo, weights: Tensor, rows: SiteRows) -> Tensor:
        model: ConvexModel = silo.model  # type: ignore[assignment]
        strategy, patients = self.strategy, np.arange(silo.size) if rows.patients is None else rows.patients
        own = strategy.personalize(silo, weights) if isinstance(strategy, SharedSlopes) else weights
        groups = pd.Series(patients).groupby(patients).indices.values()
        each = [len(at) * model.derivatives(own, self.rows.take(torch.from_numpy(at)))[1] for at in groups]
        scores = torch.stack(each)
        if isinstance(strategy, SharedSlopes):
            mixed = silo.derivatives(own)[2][model.head]
            curvature = mixed[:, model.head] + strategy.pull / silo.size * torch.eye(len(mixed))
            scores = scores - scores[:, model.head] @ torch.linalg.solve(curvature, mixed)
        return scores.mT @ scores


def method_fitted(
    plan: FinalPlan,
    rules: Rules,
    strategy: Strategy,
    setup: Setup,
    weights: Tensor,
    counts: Counts,
    sums: Sums,
    infinite: np.ndarray,
) -> Fitted:
    """Return a method's shared model. `infinite` is as a `Solution` has it, for `term_names`."""
    support = without_support(plan, counts, term_names(plan), infinite)
    return Fitted(strategy, setup, weights, saved_profiles(plan, rules, counts, sums), {}, None, *support)
