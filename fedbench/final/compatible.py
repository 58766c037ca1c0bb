"""Multiple imputation that is compatible with the model that is fitted (Bartlett, Seaman, White and Carpenter 2015).

A normal model of terms and outcome contradicts a curve, an interaction or a logarithmic link, and so flattens them.
Here, a site proposes its gaps from a normal model of the covariates alone, computes the terms from them, and accepts
them by the outcome's likelihood. Between such turns, the server draws each chain's slopes and the terms' covariance.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedbench.final import imputation
from fedbench.final.covariates import Covariates
from fedbench.final.likelihood import Likelihood

# The share of the covariates' spread by which each proposal moves. Short ones serve where the outcome tells much.
_STRIDES = (1.0, 1.0, 0.6, 1.0, 0.3, 1.0, 0.6, 0.3, 0.1, 0.03)
# A site's own covariance counts for half if it knows each covariate in this many patients, and in five more for each.
_HALF_WEIGHT = 50
_MADE_UP_ROWS, _MADE_UP_WEIGHT = 200, 5.0


class Parameters(NamedTuple):
    """One draw for each chain."""

    precisions: np.ndarray
    """The precisions of the terms, within sites."""
    slopes: np.ndarray
    noise: np.ndarray
    """The variance of a numeric outcome about the model."""


def turns_for(share: float) -> int:
    """Return the turns of a chain. A curve loses more of its information to gaps than their share."""
    return imputation.turns_for(share ** (1 / 3))


@dataclass(frozen=True, eq=False)
class Sampler:
    """One site's part in the chains."""

    covariates: Covariates
    likelihood: Likelihood
    start: np.ndarray
    """(rows, covariates), with every gap filled."""
    drawn_terms: np.ndarray
    """(rows, terms): those that may differ between the completed tables."""
    kept: np.ndarray
    fewest_drawn: int

    @cached_property
    def drawn(self) -> np.ndarray:
        """(rows, covariates): the gaps whose terms may all differ between the completed tables."""
        reads = self.covariates.in_terms & self.kept[:, None]
        free = reads.any(0) & ~(~self.drawn_terms @ reads) & (self.covariates.gaps >= self.fewest_drawn)
        return np.isnan(self.covariates.values) & free

    @cached_property
    def _from_terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The intercepts, slopes and residual covariance of the covariates' regression on the terms.

        It turns the terms' pooled covariance into the covariates', so no further sums leave the site. It is exact for
        a covariate that is itself a term. Made-up rows determine it where the site's own do not.
        """
        made_up = np.random.RandomState(0).standard_normal((_MADE_UP_ROWS + 2 * len(self.kept), self.start.shape[1]))
        values = np.concatenate([self.start, made_up])
        design = np.insert(self.covariates.terms(values) * self.kept, 0, 1.0, 1)
        weights = np.where(np.arange(len(values)) < len(self.start), 1.0, _MADE_UP_WEIGHT / len(made_up))
        roots = np.sqrt(weights[:, None] / weights.sum()) * np.isfinite(design).all(1, keepdims=True)
        design, values = roots * np.where(np.isfinite(design), design, 0.0), roots * values
        # The ridge keeps a spline's terms from cancelling in huge slopes, which other sites' values would upset.
        coefficients = np.linalg.solve(design.T @ design + 1e-4 * np.eye(design.shape[1]), design.T @ values)
        residuals = values - design @ coefficients
        return coefficients[0], coefficients[1:], residuals.T @ residuals

    def _normal_model(
        self, values: np.ndarray, precisions: np.ndarray, random: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a draw of the covariates' means and precisions at this site, for (tables, rows, covariates)."""
        (pooled_means, slopes, residual), (_, rows, width) = self._from_terms, values.shape
        covariance, means = slopes.T @ np.linalg.solve(precisions, slopes[None]) + residual, values.mean(1)
        known, centred = (~np.isnan(self.covariates.values)).sum(0), values - means[:, None]
        if known.min() > width + 2:
            own = np.linalg.inv(imputation.drawn_precisions(centred.mT @ centred, rows - 1, random))
            covariance += (own - covariance) * known.min() / (known.min() + _HALF_WEIGHT + 5 * width)
        covariance = imputation.regular(covariance)
        means += (np.linalg.cholesky(covariance) @ random.standard_normal((*means.shape, 1)))[..., 0] / rows**0.5
        if (lacked := known == 0).any():
            # The site's intercept then suits the values that a new patient of the site is given.
            had = covariance[:, ~lacked]
            shift = (means - pooled_means)[:, None, ~lacked] @ np.linalg.solve(had[..., ~lacked], had[..., lacked])
            means[:, lacked] = pooled_means[lacked] + shift[:, 0]
        return means, np.linalg.inv(covariance)

    def turn(
        self, gaps: np.ndarray, terms: np.ndarray, given: Parameters, random: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the chains' next (tables, drawn covariates), and their next (tables, drawn terms).

        `gaps` and (tables, rows, terms) `terms` are their state. A proposal leaves the normal model as it is (Neal
        1998), so Metropolis's rule needs only the outcome's likelihood.
        """
        values, rows = np.repeat(self.start[None], len(gaps), 0), np.flatnonzero(self.drawn_terms.any(1))
        values[:, self.drawn] = gaps
        means, precisions = self._normal_model(values, given.precisions, random)
        drawn, changing = self.drawn[rows], self.drawn_terms[rows]
        centres, noises = _given_the_rest(values[:, rows], drawn, means, precisions, random)
        loss = self.likelihood.drawn_row_loss(terms @ given.slopes.mT, given.noise, rows, random)
        values, unchanging = values[:, rows], terms[:, rows]

        def judged(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            own = np.where(changing, self.covariates.terms(values), unchanging)
            with np.errstate(all="ignore"):
                losses = loss(own @ given.slopes.mT)
            return own, np.where(np.isfinite(own).all(2) & np.isfinite(losses), losses, np.inf)

        terms, losses = judged(values)
        terms = np.where(np.isfinite(terms), terms, unchanging)
        for stride, noise in zip(_STRIDES, noises, strict=True):
            proposed = values.copy()
            proposed[:, drawn] = centres + (1 - stride**2) ** 0.5 * (values[:, drawn] - centres) + stride * noise
            new_terms, new_losses = judged(proposed)
            better = new_losses < losses + random.standard_exponential(losses.shape)
            values[better], terms[better], losses[better] = proposed[better], new_terms[better], new_losses[better]
        return values[:, drawn], terms[:, changing]


def _given_the_rest(
    values: np.ndarray, gaps: np.ndarray, means: np.ndarray, precisions: np.ndarray, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (tables, gaps) means given the rest of each row, and a draw of their errors for each proposal."""
    position, known = (np.cumsum(gaps) - 1).reshape(gaps.shape), (values - means[:, None]) * ~gaps
    centres, noises = (
        np.zeros((len(values), gaps.sum())),
        random.standard_normal((len(_STRIDES), len(values), gaps.sum())),
    )
    for rows, at in imputation.patterns(gaps):
        covariance, own = np.linalg.inv(precisions[:, at[:, None], at]), position[np.ix_(rows, at)]
        centres[:, own] = means[:, None, at] - known[:, rows] @ precisions[:, :, at] @ covariance
        noises[:, :, own] = noises[:, :, own] @ np.linalg.cholesky(covariance).mT
    return centres, noises
