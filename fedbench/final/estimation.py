"""The server's part in the default fit: it screens the terms, runs the imputations, and takes Newton's steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from fedbench.final import compatible, imputation, isolation
from fedbench.final.cells import Cells, Crossed, Screen
from fedbench.final.coding import Coding
from fedbench.final.covariates import require_compatible
from fedbench.final.likelihood import inverse_of
from fedbench.final.steps import CROSS, MOMENTS, NEWTON, SCREEN, Sites
from fedbench.runtimes.link import INFORMATION
from fedbench.runtimes.lockstep import together
from fedbench.utils.errors import FedbenchError

MOST_STEPS = 60
# Of the squared distance to the optimum, in standard errors. The step that is then taken closes most of the rest.
_CONVERGED = 1e-7
# The chains of imputation start within a standard error of their first fit. Their prior has this precision for a unit
# of the output, which keeps their slopes finite under separation.
_CONVERGED_START, _PRIOR = 1.0, 0.1


class Imputed(NamedTuple):
    tables: int
    means: np.ndarray
    covariance: np.ndarray
    """The covariance of the terms, within sites."""


class Optimum(NamedTuple):
    slopes: np.ndarray
    """(tables, outputs, terms)."""
    steps: int
    distance: float
    """From the optimum before the last step, in standard errors."""
    earlier: np.ndarray
    """The Hessians before the last step."""
    loss: np.ndarray
    """Before the last step."""

    @property
    def converged(self) -> bool:
        return self.distance**2 < _CONVERGED


class Information(NamedTuple):
    """The sums at the optimum. The last three are weighted by the sites' rows."""

    loss: np.ndarray
    hessian: np.ndarray
    meat: np.ndarray
    weights: np.ndarray
    intercepts: np.ndarray
    response: np.ndarray
    variance: np.ndarray


@dataclass(frozen=True, eq=False)
class Estimation:
    """Each property asks the sites once, after those that it builds on."""

    sites: Sites
    coding: Coding
    seed: int

    def __post_init__(self) -> None:
        coding, least = self.coding, self.coding.rules.min_count
        if not coding.outputs.any():
            raise FedbenchError(
                f"A model needs {least} or more patients with the outcome and {least} without, at sites that have both "
                "kinds. With fewer, its sums would be those patients' records. Add sites, or take a commoner outcome."
            )
        if not coding.free.any():
            raise FedbenchError(
                f"No column varies within the sites in {least} or more patients, so there is no slope to estimate "
                "beside the sites' intercepts. --method glore fits one intercept for all."
            )
        if (terms := int(coding.free.sum())) > (allowed := int(coding.rules.max_terms * coding.counts.informative[2])):
            raise FedbenchError(
                f"The model has {terms:,} terms, and the sites' rules allow {allowed:,} for this many patients. Leave "
                "columns out of the study, or merge levels."
            )

    @cached_property
    def cells(self) -> Cells:
        return Cells(self.coding)

    @cached_property
    def _admitted(self) -> np.ndarray:
        return isolation.admitted_terms(self.sites, self.cells)

    @property
    def _counted(self) -> tuple[np.ndarray, ...]:
        return (*self.coding.counts, *self.coding.sums, self._admitted)

    @cached_property
    def crossed(self) -> Crossed:
        return Crossed(*self.sites.total(CROSS, *self._counted))

    @cached_property
    def _screened(self) -> tuple[Screen, np.ndarray]:
        """The screen, and the patients whose gaps are drawn, for each variable that may be."""
        cells, screen = self.cells, self.cells.screen(self.crossed, self._admitted)
        drawn = self.crossed.gaps[:, -1]
        while self.coding.rules.min_count > 1 and (self.coding.discrete.any() or len(drawn)):
            inverse = inverse_of(self.crossed.patterns * np.outer(screen.kept, screen.kept), 1e-9)
            isolating, drawn = self.sites.total(SCREEN, *self._counted, *screen, inverse)
            if not isolating.any():
                break
            screen = screen._replace(kept=screen.kept & (isolating == 0))
        too_few = drawn < cells.fewest_drawn
        screen.fixed[:, -1] |= too_few
        return screen._replace(hidden=cells.hidden(self.crossed, screen.kept)), drawn * ~too_few

    @property
    def screen(self) -> Screen:
        return self._screened[0]

    @property
    def agreed(self) -> tuple[np.ndarray, ...]:
        """What every later request opens with."""
        return (*self._counted, *self.screen)

    def _total(self, step: str, *arrays: Any) -> list[np.ndarray]:
        return self.sites.total(step, *self.agreed, *arrays)

    def _moments(self, turn: int, *drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Have the sites draw their gaps, and return each completed table's products, and the drawn terms' sums."""
        (products, sums), terms = self._total(MOMENTS, turn, *drawn), len(self.screen.kept)
        hidden = self.cells.unweighted(self.screen.hidden)
        products[:, :terms, :terms] = self.cells.filled(products[:, :terms, :terms], hidden, self.crossed, None)
        return products, sums

    @cached_property
    def imputed(self) -> Imputed:
        (sites, rows, patients), terms = self.coding.counts.informative, len(self.screen.kept)
        random, share = np.random.RandomState(self.seed % 2**32), self._screened[1].max(initial=0) / patients
        once = dict(zip(self.cells.drawn, self.crossed.gaps[:, -1] - self._screened[1], strict=True))
        require_compatible(self.coding, self.cells.is_drawn(self.screen), self.cells.fewest_drawn, once)
        products, sums = self._moments(0, np.zeros(0))
        if share and self.coding.plan.imputes_compatibly:
            products, sums = self._imputed_compatibly(products[:, :terms, :terms], share, random)
        elif share:
            products, last = np.repeat(products, imputation.TABLES, 0), products[0]
            for turn in range(imputation.turns_for(share)):
                ahead, last = imputation.ahead(products, last, share), products.mean(0)
                drawn = imputation.drawn_precisions(ahead, int(rows - sites), random)
                products, sums = self._moments(1 + turn, drawn)
        covariance = products.mean(0)[:terms, :terms] / max(rows - sites, 1)
        return Imputed(len(products), sums / self.coding.counts.rows, covariance)

    def _imputed_compatibly(
        self, products: np.ndarray, share: float, random: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run the chains of `compatible` from the products of the first table, and return their last `_moments`.

        In one exchange, the sites draw their gaps and send the sums for a Newton step to each new table's fit.
        """
        coding, (sites, rows, _), terms = self.coding, self.coding.counts.informative, len(self.screen.kept)
        freedom, free, tables = max(int(rows - sites), 1), coding.free & self.screen.kept, imputation.TABLES
        covariance, both, in_units = products[0] / freedom, np.outer(free, free), coding.plan.outcome.in_units
        reach = np.kron(np.eye(len(free)), covariance + np.diag(coding.discrete + 1e-5)) * both
        penalties = (coding.plan.penalty or 0.0) * coding.variances * free
        prior = np.diag(penalties.ravel()) + (1e-6 if in_units else _PRIOR) * reach

        def hessian_of(summed: np.ndarray) -> np.ndarray:
            hidden = self.cells.in_hessian(self.screen.hidden)
            return self.cells.filled(summed, hidden, self.crossed, scatter) * both + prior

        scatter = products[0].diagonal()
        start = self._maximized(1, free, prior, hessian_of, _CONVERGED_START)
        slopes, hessian, loss = np.repeat(start.slopes, tables, 0), start.earlier, start.loss
        products = np.repeat(products, tables, 0)
        for turn in range(compatible.turns_for(share)):
            noise = np.maximum(2 * loss / random.chisquare(max(freedom - terms, 1), tables), 1e-12)
            noise = noise if in_units else np.ones(tables)
            root = np.linalg.cholesky(imputation.regular(inverse_of(hessian))) * noise[:, None, None] ** 0.5
            errors = (root @ random.standard_normal((tables, free.size, 1))).reshape(slopes.shape) * free
            precisions = imputation.drawn_precisions(products[:, :terms, :terms], freedom, random)
            (products, sums), (loss, gradient, summed) = together(
                partial(self._moments, 1 + turn, *compatible.Parameters(precisions, slopes + errors, noise)),
                partial(self._total, NEWTON, slopes),
            )
            hessian, gradient = hessian_of(summed), gradient * free.ravel() + slopes.reshape(tables, -1) @ prior
            step = (inverse_of(hessian) @ gradient[..., None])[..., 0]
            # A step that moves the outputs by more than a unit has left the range in which the loss is quadratic.
            step /= np.maximum(((step @ reach) * step).sum(1, keepdims=True), 1.0) ** 0.5
            slopes = slopes - step.reshape(slopes.shape)
        return products, sums

    @cached_property
    def free(self) -> np.ndarray:
        """(outputs, terms): the slopes that are estimated. A term that repeats earlier ones has none."""
        covariance = self.imputed.covariance
        distinct = covariance.diagonal() > 1e-16
        rest = covariance.copy()
        for term in () if self.coding.plan.penalty else np.flatnonzero(distinct):
            distinct[term] = abs(rest[term, term]) > 1e-10 * covariance[term, term]
            if distinct[term]:
                rest[term:, term:] -= np.outer(rest[term:, term], rest[term, term:] / rest[term, term])
        return self.coding.free & self.screen.kept & distinct

    @cached_property
    def penalties(self) -> np.ndarray:
        """The penalty of each slope. The penalty is on terms with a standard deviation of 1."""
        return ((self.coding.plan.penalty or 0.0) * self.coding.variances * self.free).ravel()

    def whole(self, products: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        """Return summed products over the free slopes, with stand-ins for what stayed at the sites."""
        sites, rows, _ = self.coding.counts.informative
        scatter = self.imputed.covariance.diagonal() * max(rows - sites, 1)
        return self.cells.filled(products, hidden, self.crossed, scatter) * np.outer(self.free, self.free)

    def hessian(self, summed: np.ndarray) -> np.ndarray:
        return self.whole(summed, self.cells.in_hessian(self.screen.hidden)) + np.diag(self.penalties)

    @cached_property
    def optimum(self) -> Optimum:
        return self._maximized(self.imputed.tables, self.free, np.diag(self.penalties), self.hessian, _CONVERGED)

    def _maximized(
        self,
        tables: int,
        free: np.ndarray,
        prior: np.ndarray,
        hessian_of: Callable[[np.ndarray], np.ndarray],
        enough: float,
    ) -> Optimum:
        """Fit all completed tables in the same messages, with this quadratic penalty, to this squared distance."""
        shape, free = (tables, *free.shape), free.ravel()
        slopes, step, best = np.zeros((shape[0], free.size)), np.zeros((shape[0], free.size)), np.full(shape[0], np.inf)
        in_units, steps = self.coding.plan.outcome.in_units, 0
        while True:
            loss, gradient, summed = self._total(NEWTON, slopes.reshape(shape))
            noise = np.maximum(2 * loss / self.coding.counts.rows, 1e-14) if in_units else 1.0
            loss, gradient = loss + (slopes @ prior * slopes).sum(1) / 2, (gradient + slopes @ prior) * free
            hessian = hessian_of(summed)
            newton = (inverse_of(hessian) @ gradient[..., None])[..., 0]
            # A step that made the loss worse is halved.
            better = (loss <= best + 1e-12 * np.abs(loss))[:, None]
            best, step = np.where(better[:, 0], loss, best), np.where(better, newton, step / 2)
            slopes, steps = np.where(better, slopes - step, slopes + step), steps + 1
            distance = np.sqrt(np.abs((newton * gradient).sum(1) / noise).max())
            found = Optimum(slopes.reshape(shape), steps, float(distance), hessian, loss)
            if distance**2 < enough or steps == MOST_STEPS:
                return found

    @cached_property
    def information(self) -> Information:
        found = Information(*self._total(INFORMATION, self.optimum.slopes))
        meat = self.whole(found.meat, self.screen.hidden) if found.meat.size else found.meat
        return found._replace(
            hessian=self.hessian(found.hessian), meat=meat, response=found.response * self.free.ravel()
        )
