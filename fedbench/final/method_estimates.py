"""What the report says of a method's linear model: its coefficients, their errors, and which of them to doubt."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import cast

import numpy as np
import torch
from scipy.special import stdtrit

from fedbench.core import Model
from fedbench.final.counts import Counts, Sums
from fedbench.final.formula import Errors, Formula, class_contrasts, errors_of, method_terms, references_of, term_names
from fedbench.final.plan import FinalPlan, has_intercept
from fedbench.final.regression import commonest_values
from fedbench.final.steps import Sites
from fedbench.learners.linear import LinearModel
from fedbench.runtimes.link import INFORMATION

# A coefficient that the data does not determine, and that moves a logit by this much, is on its way to infinity.
_FAR = 5.0


@dataclass(frozen=True, eq=False)
class MethodEstimates:
    sites: Sites
    plan: FinalPlan
    counts: Counts
    sums: Sums
    formula: Formula
    deployed: bool

    @property
    def _model(self) -> Model:
        return self.sites.server.model

    @property
    def clustered(self) -> bool:
        """Whether the errors are clustered by patient.

        A Cox model's gradient is no sum over patients, and a method's deployment has no rules for what this would send.
        """
        repeated = bool(self.counts.patients < self.counts.rows)
        return repeated and has_intercept(self.plan.outcome) and not self.deployed

    @cached_property
    def _summed(self) -> list[np.ndarray]:
        return self.sites.total(INFORMATION, self.formula.weights, self.clustered)

    @cached_property
    def references(self) -> dict[str, str]:
        return {} if self.plan.has_formula else references_of(self.plan, self.counts)

    @cached_property
    def _restated(self) -> tuple[list[str], np.ndarray]:
        return method_terms(self.plan, self.references)

    @property
    def terms(self) -> list[str]:
        return self._restated[0]

    @cached_property
    def _errors(self) -> tuple[Errors, np.ndarray]:
        return errors_of(self._model, self._summed[:4], self.counts, self._restated[1])

    @cached_property
    def errors(self) -> Errors:
        found = self._errors[0]
        independent = self.clustered or self.counts.patients == self.counts.rows
        return found if independent else replace(found, se=np.full_like(found.se, np.nan))

    @cached_property
    def coefficients(self) -> np.ndarray:
        """(outputs, 1 + terms), with NaN for one that the data does not determine."""
        return np.where(self._errors[1], self._contrasted(self.formula.coefficients, self._restated[1]), np.nan)

    def _contrasted(self, coefficients: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
        return class_contrasts(self.plan.outcome) @ coefficients @ contrasts.T

    @cached_property
    def infinite(self) -> np.ndarray:
        """A mask of the infinite coefficients among `term_names`, as a `Solution` has it."""
        plan, outcome = self.plan, self.plan.outcome
        terms, contrasts = method_terms(plan, references_of(plan, self.counts, commonest=True))
        typical = commonest_values(plan, self.counts, self.sums.means)
        contrasts[0] = [1.0, *(typical.get(term, 0.0) for term in plan.terms)]
        measured = dict(zip(plan.counted.names, self.sums.variances * (self.counts.not_flags > 0), strict=True))
        steps = np.sqrt([1.0, *(measured.get(term) or 1.0 for term in terms)])
        far = np.abs(self._contrasted(self.formula.coefficients, contrasts)) * steps > _FAR
        loose = ~errors_of(self._model, self._summed[:4], self.counts, contrasts)[1]
        found = (far & loose).any(0) & (not outcome.in_units)
        names = set(compress(terms, found[1:]))
        return np.array([found[0] and has_intercept(outcome), *(name in names for name in term_names(plan))])

    @cached_property
    def changed_by_site_terms(self) -> list[str]:
        """The terms whose sign or significance would differ with an intercept for each site.

        That model is one Newton step from this one. Only glore's sites send what the step needs.
        """
        if len(self._summed) == 4:
            return []
        (loss, gradient, hessian), units = self._summed[4:], cast(LinearModel, self._model).units()
        step = np.linalg.lstsq(hessian, gradient, rcond=1e-12)[0]
        moved = (units.matrix @ units.to_design @ torch.from_numpy(step)).reshape(len(self.coefficients), -1).numpy()
        others = self._contrasted(self.formula.coefficients - moved, self._restated[1])
        with_terms, without = (
            errors_of(self._model, (*summed, np.zeros(0)), self.counts, self._restated[1])[0].se
            for summed in ((loss - gradient @ step / 2, 0 * gradient, hessian), self._summed[:3])
        )
        # Any clustering is taken to widen both models' errors alike.
        se, reach = self.errors.se * with_terms / without, stdtrit(self.errors.freedom, 0.975)
        before = np.sign(self.coefficients) * (np.abs(self.coefficients) > reach * self.errors.se)
        after = np.sign(others) * (np.abs(others) > reach * se)
        changed = (before != after) & (np.abs(others - self.coefficients) > self.errors.se / 2) & ~np.isnan(se)
        return list(compress(self.terms, changed.any(0)[1:]))
