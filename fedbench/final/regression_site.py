"""A site in the default fit. It keeps its intercepts, means and completed tables, and sends sums without them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbench import outcomes
from fedbench.datasets.tabular import TabularDataset
from fedbench.final import imputation, performance, summaries
from fedbench.final.cells import Cells, Screen, SiteCells
from fedbench.final.coding import Coding
from fedbench.final.compatible import Parameters, Sampler
from fedbench.final.counts import Counts, SiteRows, Sums, require_sum_over_rows, require_values
from fedbench.final.life_table import LifeTable
from fedbench.final.likelihood import Derivatives, Likelihood
from fedbench.final.plan import FinalPlan, has_intercept
from fedbench.final.regression import Solution
from fedbench.final.site import FinalSite, Fitted, saved_profiles, taken
from fedbench.final.steps import CROSS, MOMENTS, NEWTON, SCREEN, SUMMED_STEPS, TOTALS, as_reply
from fedbench.final.summaries import SiteModel
from fedbench.learners.rows import TableRows
from fedbench.runtimes.link import INFORMATION, KEEP, Reply, Request, Setup
from fedbench.utils.randomness import Random

_GAPS, _OWN = "<imputed values>", ("<own gradient>", "<own Hessian>", "<own intercepts>", "<own response>")
_COVARIATES = "<imputed covariates>"
_VALUES_AT_ONCE = 4_000_000
# The least share of the information in any direction that the other sites are taken to have.
_LEAST_SHARE = 0.02
FARTHEST_STEP = 3.0
"""A step that moves some patient's logit by more has left the range in which the others' likelihood is quadratic."""


@dataclass(frozen=True, eq=False)
class _Table:
    """A site's terms and outcome once the server has screened the terms."""

    cells: SiteCells
    screen: Screen
    seed: int

    @property
    def coding(self) -> Coding:
        return self.cells.cells.coding

    @cached_property
    def likelihood(self) -> Likelihood:
        own, (level, unit) = self.cells.rows.likelihood, self.coding.outcome_scale
        if not own.outcome.in_units:
            return own
        return Likelihood.of(
            own.outcome, (own.targets - level) / unit, None if own.offsets is None else own.offsets / unit
        )

    @cached_property
    def free(self) -> np.ndarray:
        return (self.coding.free & self.screen.kept).ravel()

    def random(self, turn: int) -> np.random.RandomState:
        """Return draws that follow from the site's rows. A server that knew them could subtract them from the sums."""
        values = np.nan_to_num(self.cells.rows.values, nan=np.inf).astype("<f8")
        digest = hashlib.sha256(f"imputation {self.seed} {turn}".encode() + values.tobytes()).digest()
        return np.random.RandomState(np.frombuffer(digest, "<u4"))

    def _filled_alone(self, values: np.ndarray, variances: np.ndarray, turn: int) -> np.ndarray:
        """Return these columns and then the outcome's, with every gap filled from this site's rows alone."""
        coding, likelihood = self.coding, self.likelihood
        outcome = likelihood.for_imputation(coding.outputs & ~coding.baseline)
        outcome = outcome - np.nansum(outcome, 0) / np.maximum((~np.isnan(outcome)).sum(0), 1)
        whole = np.array([*variances, *[1.0 if likelihood.outcome.in_units else 0.25] * outcome.shape[1]])
        return imputation.filled_alone(np.concatenate([values, outcome], 1), whole, len(variances), self.random(turn))

    @cached_property
    def start(self) -> np.ndarray:
        """(rows, terms and the outcome's columns), without gaps."""
        return self._filled_alone(np.where(self.screen.kept, self.cells.x, 0.0), self.coding.variances, 0)

    @cached_property
    def sampler(self) -> Sampler:
        covariates, kept = self.cells.covariates, self.screen.kept
        width = covariates.values.shape[1]
        start = self._filled_alone(covariates.values, np.ones(width), -1)[:, :width]
        drawn = self.drawn[:, : len(kept)]
        return Sampler(covariates, self.likelihood, start, drawn, kept, self.cells.cells.fewest_drawn)

    @cached_property
    def drawn(self) -> np.ndarray:
        """Shaped as `start`: the gaps that differ between the completed tables."""
        drawn, of_term = np.zeros(self.start.shape, bool), self.cells.cells.drawn[:, None] == self.coding.variable
        drawn[:, : len(self.screen.kept)] = self.cells.drawn(self.screen) @ of_term & np.isnan(self.cells.x)
        drawn[:, : len(self.screen.kept)] &= self.screen.kept
        return drawn

    def completed(self, gaps: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield some of the completed tables at a time, with their positions, for (tables, drawn) values."""
        width = self.start.shape[1] * self.likelihood.outcome.outputs
        step = max(_VALUES_AT_ONCE // (width * max(width, len(self.start))), 1)
        for first in range(0, len(gaps), step):
            tables = np.repeat(self.start[None], len(own := gaps[first : first + step]), 0)
            tables[:, self.drawn] = own
            yield slice(first, first + step), tables

    def derivatives(
        self, likelihood: Likelihood, gaps: np.ndarray, slopes: np.ndarray, patients: np.ndarray | None = None
    ) -> tuple[Derivatives, np.ndarray]:
        """Return them with only what may leave in the Hessian and the meat, and then the whole mean Hessian.

        Where the matrices are large, they are averaged over the tables.
        """
        each, whole, free = [], np.zeros((len(self.free),) * 2), np.outer(self.free, self.free)
        apart = len(gaps) * whole.size <= _VALUES_AT_ONCE / 4
        hidden = (self.cells.cells.in_hessian(self.screen.hidden), self.screen.hidden)
        for at, tables in self.completed(gaps):
            found = likelihood.derivatives(tables[..., : slopes.shape[2]], slopes[at], patients)
            whole += found.hessian.sum(0) / len(gaps)
            matrices = {}
            for number, name in enumerate(("hessian", "meat")):
                own = (getattr(found, name) - self.screen.left_out(found.products[:, number], hidden[number])) * free
                matrices[name] = own if apart else own.sum(0, keepdims=True) / len(gaps)
            each.append(found._replace(**matrices, products=np.zeros(0)))
        found = Derivatives._make(map(np.concatenate, zip(*each, strict=True)))
        if not apart:
            found = found._replace(hessian=found.hessian.sum(0)[None], meat=found.meat.sum(0)[None])
        return found._replace(gradient=found.gradient * self.free, response=found.response * self.free), whole


@dataclass(kw_only=True)
class RegressionSite(FinalSite):
    seed: int
    _cells: tuple[bytes, SiteCells] | None = field(default=None, init=False, repr=False)
    _table: tuple[bytes, _Table] | None = field(default=None, init=False, repr=False)

    @property
    def cells(self) -> Cells:
        """The cells of the latest request."""
        assert self._cells
        return self._cells[1].cells

    def _step(self, request: Request) -> Reply:
        """The method has no steps in this fit."""
        return self._answer(request)

    def _of_the_model(self, request: Request, rows: SiteRows, tensors: Sequence[Tensor]) -> Reply:
        arrays = (one.numpy() for one in tensors)
        counts, sums, admitted = taken(Counts, arrays), taken(Sums, arrays), next(arrays)
        key = b"".join(one.tobytes() for one in (request.tensors[0].numpy(), *counts, *sums, admitted))
        if self._cells is None or self._cells[0] != key:
            self._cells = key, SiteCells(Cells(Coding(self.plan, rows.rules, counts, sums)), rows, admitted)
        cells = self._cells[1]
        if request.step == CROSS:
            require_sum_over_rows(rows.likelihood)
            return as_reply(*cells.crossed())
        screen = taken(Screen, arrays)
        if request.step == SCREEN:
            return as_reply(*cells.screened(screen, next(arrays)))
        key += b"".join(one.tobytes() for one in screen)
        if self._table is None or self._table[0] != key:
            self._table = key, _Table(cells, screen, self.seed)
        table = self._table[1]
        sums_of = {MOMENTS: self._moments, NEWTON: self._newton, INFORMATION: self._information_at}
        if request.step in sums_of:
            return as_reply(*sums_of[request.step](table, *arrays))  # type: ignore[operator]
        return self._of_the_solution(request.step, table, taken(Solution, arrays), list(arrays))

    def _drawn_compatibly(self, table: _Table, turn: int, given: Parameters) -> np.ndarray:
        """Move each chain on by a turn, and return its (tables, drawn terms). All start from the same table."""
        sampler, random, memory = table.sampler, table.random(turn), self.memory.model
        covariates = sampler.start[sampler.drawn] if turn == 1 else memory[_COVARIATES].numpy()
        gaps, covariates = (
            np.array(np.broadcast_to(one, (len(given.slopes), one.shape[-1])))
            for one in (memory[_GAPS].numpy(), covariates)
        )
        for at, tables in table.completed(gaps):
            own, terms = Parameters._make(one[at] for one in given), tables[..., : len(sampler.kept)]
            covariates[at], gaps[at] = sampler.turn(covariates[at], terms, own, random)
        memory[_COVARIATES] = torch.from_numpy(covariates)
        return gaps

    def _moments(
        self, table: _Table, turn: np.ndarray, precisions: np.ndarray, *model: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw the gaps anew, and return each table's products about the site's means, and the drawn terms' sums."""
        gaps, terms = np.tile(table.start[table.drawn], (max(len(precisions), 1), 1)), len(table.screen.kept)
        if model and table.drawn.any():
            gaps = self._drawn_compatibly(table, int(turn), Parameters(precisions, *model))
        elif len(precisions) and table.drawn.any():
            values = np.where(table.drawn, np.nan, table.start)
            gaps = imputation.drawn_gaps(values, precisions, terms, table.random(int(turn)))
        self.memory.model[_GAPS] = torch.from_numpy(gaps)
        products, sums, hidden = [], np.zeros(terms), table.cells.cells.unweighted(table.screen.hidden)
        for _, tables in table.completed(gaps):
            used = tables[:, table.likelihood.used]
            centred = used - used.sum(1, keepdims=True) / max(used.shape[1], 1)
            products.append(centred.mT @ centred)
            if hidden.any():
                design = np.concatenate([np.ones((*used.shape[:2], 1)), used[..., :terms]], 2)
                products[-1][:, :terms, :terms] -= table.screen.left_out((design.mT @ design)[:, None, :, None], hidden)
            sums += tables[..., :terms].sum((0, 1)) / len(gaps)
        return np.concatenate(products), sums * table.cells.cells.is_drawn(table.screen)

    def _newton(self, table: _Table, slopes: np.ndarray) -> tuple[np.ndarray, ...]:
        return table.derivatives(table.likelihood, self.memory.model[_GAPS].numpy(), slopes)[0][:3]

    def _information_at(self, table: _Table, slopes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return what the standard errors and the average intercept need."""
        rows, gaps, counts = table.cells.rows, self.memory.model[_GAPS].numpy(), table.coding.counts
        patients = rows.patients
        if patients is None and counts.patients < counts.rows:
            patients = np.arange(len(rows.frame))
        found, hessian = table.derivatives(table.likelihood, gaps, slopes, patients)
        meat = np.zeros(0) if patients is None else found.meat
        if patients is None and isinstance(self.plan.outcome, outcomes.Counts):
            # It tells whether the counts vary more than Poisson's.
            meat = table.derivatives(table.likelihood, gaps, slopes, np.arange(len(rows.frame)))[0].meat
        level, weights = found, table.likelihood.known.sum(0)
        if (finite := table.likelihood.with_finite_intercepts()) is not table.likelihood:
            level = table.derivatives(finite, gaps, slopes, patients)[0]
        own = (found.gradient.mean(0), hessian, level.intercepts.mean(0), level.response.mean(0))
        self.memory.model.update(zip(_OWN, as_reply(*own), strict=True))
        return (
            found.loss,
            found.hessian,
            meat,
            weights,
            weights * level.intercepts,
            weights[:, None] * level.response.mean(0),
            np.outer(weights, weights) * level.variance.mean(0),
        )

    def _of_the_solution(self, step: str, table: _Table, solution: Solution, pooled: Sequence[np.ndarray]) -> Reply:
        plan, rows, coding = self.plan, table.cells.rows, table.coding
        outputs = solution.regression(coding).outputs(plan, rows.frame)
        model = SiteModel(outputs, partial(self._completed, table, solution))
        if step == KEEP:
            own = solution.in_units(coding, self.memory.model[_OWN[2]].numpy())
            finite = table.likelihood.informative.any(0) | (not has_intercept(plan.outcome))
            by_site = {self.name: torch.from_numpy(np.where(finite, own, np.nan))}
            baselines = summaries.own_baselines(rows, self.name, LifeTable(*pooled), lambda: model)
            self.keep(regression_fitted(coding, solution)._replace(by_site=by_site, baselines=baselines))
            return torch.empty(0)
        if step == TOTALS:
            return as_reply(performance.totals(plan.outcome, outputs, rows.likelihood.targets))
        if (formula := plan.formula) and formula.published:
            outputs = formula.numbers(rows.frame)[:, 0] + formula.summed_offsets(rows.frame)
            # A published Cox model comes with no baseline hazard, so its risks are those of its recalibration.
            model = SiteModel(outputs) if has_intercept(plan.outcome) else model
        if step in SUMMED_STEPS:
            return as_reply(*SUMMED_STEPS[step].answer(rows, model, *pooled))
        times = taken(LifeTable, arrays := iter(pooled))
        timed = summaries.timed_risks(rows, times, model.outputs, times.baseline())
        if summed := list(arrays):
            left_out = self._without_this_site(table, solution, *summed).regression(coding).outputs(plan, rows.frame)
            # For least squares, one step is exact.
            if plan.outcome.in_units or not (np.abs(left_out - outputs) > FARTHEST_STEP).any():
                others = summaries.timed_risks(
                    rows, times, left_out, summaries.others_baseline(rows, times, model, left_out)
                )
                return as_reply(self._judged(outputs, rows, timed, False), self._judged(left_out, rows, others))
        return as_reply(self._judged(outputs, rows, timed))

    def _completed(self, table: _Table, solution: Solution) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each completed table's terms, and its log hazard ratios against the average patient."""
        (slopes,), offsets = solution.slopes, table.likelihood.offsets
        for _, tables in table.completed(self.memory.model[_GAPS].numpy()):
            for terms in tables[..., : len(slopes)]:
                yield terms, (terms - solution.means) @ slopes + (0.0 if offsets is None else offsets)

    def judged(self, other: Fitted, grid: LifeTable) -> np.ndarray:
        """Return the performance of another model on this site's patients, once the site has taken part in a fit."""
        assert self._table and other.regression
        rows = self._table[1].cells.rows
        outputs = other.regression.outputs(self.plan, rows.frame)
        return self._judged(outputs, rows, summaries.timed_risks(rows, grid, outputs, other.baselines.get("")))

    def _without_this_site(
        self, table: _Table, solution: Solution, whole: np.ndarray, weights: np.ndarray, response: np.ndarray
    ) -> Solution:
        """Return nearly the other sites' fit: one Newton step from the pooled one, less this site's Hessian."""
        gradient, hessian, intercepts, own_response = (self.memory.model[key].numpy() for key in _OWN)
        slopes, others = solution.slopes.ravel(), whole - hessian
        at = np.flatnonzero((whole.diagonal() > 0) & (others.diagonal() > 1e-6 * whole.diagonal()))
        to_white = np.linalg.inv(np.linalg.cholesky(imputation.regular(whole[np.ix_(at, at)])))
        shares, directions = np.linalg.eigh(to_white @ others[np.ix_(at, at)] @ to_white.T)
        directions = to_white.T @ directions
        # A term that only this site informs is unknown to the others.
        step = -slopes
        step[at] = directions @ (gradient[at] @ directions / np.maximum(shares, _LEAST_SHARE))
        own = table.likelihood.known.sum(0)
        summed = weights * solution.intercepts - own * intercepts - (response - own[:, None] * own_response) @ step
        changed = (slopes + step).reshape(solution.slopes.shape)
        return solution._replace(intercepts=summed / np.maximum(weights - own, 1), slopes=changed)


def regression_fitted(coding: Coding, solution: Solution) -> Fitted:
    """Return the default fit's shared model."""
    plan, regression = coding.plan, solution.regression(coding)
    shared = (plan.method.strategy, Setup(int(coding.counts.rows)), torch.empty(0))
    profiles = saved_profiles(plan, coding.rules, coding.counts, coding.sums)
    return Fitted(*shared, profiles, {}, regression, *solution.without_support(coding))


def regression_site(silo: str, seed: int, *, plan: FinalPlan, dataset: TabularDataset, **others: Any) -> RegressionSite:
    """Return a site of the default fit, which reads its rows from the dataset and not as a learner does."""
    require_values(plan, dataset[silo], silo)
    rows = TableRows(torch.empty(0), torch.arange(len(dataset[silo])))
    shared = (plan.method.strategy, plan.learner, plan.benchmark.budget, Random(torch.tensor(0), (seed,)))
    return RegressionSite(silo, rows, *shared, plan=plan, dataset=dataset, seed=seed, **others)
