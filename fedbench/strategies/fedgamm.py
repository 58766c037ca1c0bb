"""fedbench's own method: a federated generalized additive mixed model.

Each silo's coefficients are shared ones plus a deviation of its own, and a measurement's effect may bend. How large
slopes, bends and deviations are is estimated from the silos' sums, by the updates of MacKay 1992 and Schall 1991, so
nothing is tuned. A column that a silo lacks says nothing there, and its slope comes from the others.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fedbench.core import ConvexModel, Federation, Model, Rows, Silo, Strategy
from fedbench.strategies.fedgamm_terms import (
    RAMPS,
    Terms,
    describe,
    describe_angles,
    knots_of,
    shares_below,
    well_apart,
)

# Prior standard deviations of an intercept, a slope and a ramp, where the data says nothing.
SHARED = (10.0, 0.5, 0.2)
DEVIATIONS = (0.3, 0.1, 0.05)
OWN_EVIDENCE = 10.0
"""The degrees of freedom at which one column's variance is half its own, and half that of its kind."""
SETTLING_ROUNDS = 3
"""Before the variances are estimated. The ramps get their first estimates in the last of these."""
LARGEST_MOVE = 2.0
"""Of a coefficient in one round. Newton's method can overshoot in a rare category."""


class Fit(NamedTuple):
    description: Tensor
    shared: Tensor
    variances: Tensor
    """Of each coefficient's deviations."""
    noise: Tensor
    """The residual variance of a number, and otherwise 1."""

    def packed(self) -> Tensor:
        return torch.cat([part.flatten() for part in self])

    @staticmethod
    def unpacked(weights: Tensor, model: Model) -> "Fit":
        described = (RAMPS + 5) * (len(model.head) // model.outcome.outputs - 1)
        shared, variances = weights[described:-1].chunk(2)
        return Fit(weights[:described].reshape(RAMPS + 5, -1), shared, variances, weights[-1])

    def model(self, plain: Model) -> ConvexModel:
        return Terms(self.description).model(cast(ConvexModel, plain))


@dataclass(frozen=True)
class FedGamm(Strategy):
    name = "fedgamm"
    needs = frozenset({"convex", "tabular"})
    preconditioned = False
    standardized = True

    def describe(self, silo: Silo) -> Tensor:
        return describe(_inputs(silo))

    def local(self, silo: Silo, weights: Tensor) -> tuple[Tensor, ...]:
        """The silo's quadratic in the shared coefficients, with its own deviation integrated out."""
        fit = Fit.unpacked(weights, silo.model)
        model, own = fit.model(silo.model), silo.state.get("own", torch.zeros_like(fit.shared))
        if "own" in silo.state:
            move = fit.shared + silo.state["offset"] - silo.state["shrinkage"] @ fit.shared - own
            own = own + move / (move.abs().max() / LARGEST_MOVE).clamp(min=1)
        loss, gradient, hessian = (silo.size * part / fit.noise for part in model.derivatives(own, silo.rows))
        if getattr(silo.rows, "averaged", None) is not None:
            # This site has disclosure rules.
            hessian = Terms(fit.description).uncrossed(hessian)
        system = torch.eye(len(own), dtype=own.dtype) + hessian * fit.variances
        solved = torch.linalg.solve_ex(system, torch.cat([hessian, (hessian @ own - gradient)[:, None]], 1)).result
        information, score = solved[:, :-1], solved[:, -1]
        silo.state.update(own=own, offset=fit.variances * score, shrinkage=fit.variances[:, None] * information)
        deviation = fit.variances * (score - information @ fit.shared)
        # As a matrix, which no channel compresses. These are no updates, so error feedback could not mend them.
        return tuple(part / silo.size for part in (information, torch.stack([score, deviation.square()]), loss))

    def local_and_angles(self, silo: Silo, weights: Tensor, pooled: Tensor) -> tuple[Tensor, ...]:
        return *self.local(silo, weights), describe_angles(_inputs(silo), pooled)

    def local_and_shares(self, silo: Silo, weights: Tensor, knots: Tensor) -> tuple[Tensor, ...]:
        return *self.local(silo, weights), shares_below(_inputs(silo), knots)

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        pooled, outcome = fed.mean(fed.ask(self.describe)), fed.model.outcome
        terms = Terms.of(pooled, torch.zeros(RAMPS + 1, 1))
        kinds, groups = _kinds_and_groups(terms, outcome.outputs)
        shared_prior, deviation_prior = (
            torch.tensor(one, dtype=torch.float64).square() for one in (SHARED, DEVIATIONS)
        )
        one, spreads, head = torch.tensor(1.0, dtype=torch.float64), shared_prior[kinds], kinds == 0
        fit = Fit(terms.description, torch.zeros_like(spreads), deviation_prior[kinds], one)
        yield fit.packed()
        for round in range(1, fed.rounds):
            # The first two steps are linear, and carry the sums that place the knots, which so cost no round.
            if round == 1:
                *means, angles = fed.mean(fed.ask(self.local_and_angles, fit.packed(), pooled))
                knots = knots_of(pooled, angles)
            elif round == 2:
                *means, shares = fed.mean(fed.ask(self.local_and_shares, fit.packed(), knots))
                fit = fit._replace(description=Terms.of(pooled, well_apart(knots, fed.patients * shares)).description)
            else:
                means = fed.mean(fed.ask(self.local, fit.packed()))
            information, (score, deviations), loss = (fed.patients * part for part in means)
            covariance = torch.linalg.inv_ex(information + torch.diag(1 / spreads)).inverse
            shared = covariance @ score
            if round > SETTLING_ROUNDS:
                determined = 1 - covariance.diagonal() / spreads
                spreads = torch.where(
                    head, spreads, _variances(shared.square(), determined, kinds, groups, shared_prior)
                )
                # The shared coefficients take one silo's worth of the deviations' freedom.
                freedom = fit.variances * information.diagonal() * (1 - determined / len(fed.sizes))
                left = (fed.patients - determined.sum() - freedom.sum()).clamp(min=fed.patients / 2)
                fit = fit._replace(
                    variances=_variances(deviations, freedom, kinds, groups, deviation_prior),
                    noise=(2 * loss * fit.noise / left).clamp(min=1e-6) if outcome.in_units else one,
                )
            fit = fit._replace(shared=shared)
            yield fit.packed()

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor:
        fit = Fit.unpacked(weights, silo.model)
        own = fit.model(silo.model).solve(silo.rows, fit.shared, torch.diag(fit.noise / fit.variances))
        return fit._replace(shared=own).packed()

    def predict(self, model: Model, weights: Tensor, rows: Rows) -> Tensor:
        fit = Fit.unpacked(weights, model)
        return fit.model(model).predict(fit.shared, rows)


def _inputs(silo: Silo) -> Tensor:
    return cast(ConvexModel, silo.model).inputs(silo.rows)


def _kinds_and_groups(terms: Terms, outputs: int) -> tuple[Tensor, Tensor]:
    """Each coefficient's kind, and its group: a column's slope or its ramps, in all outputs."""
    kinds = torch.tensor([0] + [1] * terms.columns + [2] * (terms.count - terms.columns))
    ramps = torch.arange(len(terms.bending)).repeat_interleave(RAMPS)
    return kinds.repeat(outputs), torch.cat([torch.arange(1 + terms.columns), 1 + terms.columns + ramps]).repeat(
        outputs
    )


def _variances(squares: Tensor, freedom: Tensor, kinds: Tensor, groups: Tensor, prior: Tensor) -> Tensor:
    """Sums of squares over degrees of freedom. A group's is shrunk to its kind's, and that to the `prior`."""

    def totals(values: Tensor, by: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_add(0, by, values)[by]

    of_kind = (totals(squares, kinds) + prior[kinds]) / (totals(freedom, kinds) + 1)
    return (totals(squares, groups) + OWN_EVIDENCE * of_kind) / (totals(freedom, groups) + OWN_EVIDENCE)
