"""The server's part in a final fit, in process or across hospitals. It holds no rows."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbench.core import Strategy
from fedbench.engine import arms
from fedbench.engine.options import Options
from fedbench.engine.tasks import SplitEngine, Task
from fedbench.engine.trials import Trial
from fedbench.final import description, statement, summaries, suppression, units
from fedbench.final.coding import Coding
from fedbench.final.column_profile import ColumnProfile
from fedbench.final.counts import Counts, Sums, require_summable, summed_by_all
from fedbench.final.estimation import Estimation
from fedbench.final.formula import Errors, formula_of, method_terms, term_names
from fedbench.final.formula_survey import surveyed
from fedbench.final.formulas.model_formula import ModelFormula
from fedbench.final.inference import Inference
from fedbench.final.isolation import exposed_entries
from fedbench.final.life_table import LifeTable
from fedbench.final.method_estimates import MethodEstimates
from fedbench.final.performance import Performance
from fedbench.final.plan import FinalPlan
from fedbench.final.regression_site import regression_fitted
from fedbench.final.site import Fitted, method_fitted
from fedbench.final.steps import COUNT, SUM, Sites, Totals
from fedbench.final.summaries import Summaries, Summing
from fedbench.runtimes.link import DESCRIBE, EVALUATE, KEEP, Link
from fedbench.runtimes.lockstep import together
from fedbench.runtimes.server import Server
from fedbench.small_cells import Rules
from fedbench.strategies.glore import Glore
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils.batching import one_thread
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.randomness import Random

Program = Callable[[Trial, Link], Any]
Carrier = Callable[[Sequence[Trial], Program], list[Any]]
"""Runs a program for each trial, over a link whose members are the trial's and which reaches every site."""

ONLY_REPEAT = np.arange(1)
# Of a Newton step in the standardized weights. The next would be about its square.
_CONVERGED = 1e-8


@dataclass(frozen=True, kw_only=True)
class Final:
    plan: FinalPlan
    options: Options
    fitted: Fitted
    terms: list[str]
    references: dict[str, str]
    """The level of each column that the terms stand against."""
    coefficients: np.ndarray | None
    """(outputs, 1 + terms), with NaN for one that has no finite estimate. Classes stand against the first."""
    errors: Errors | None
    """Both are None unless the model is linear."""
    statement: list[str]
    """Sentences that say what was fitted."""
    cautions: list[str]
    rows: int
    patients: int
    site_patients: dict[str, int]
    dropped: dict[str, int]
    """The rows that were left out, by reason. A deployment's server does not hear of those lost in reading a table."""
    pooled: list[ColumnProfile]
    profiles: dict[str, list[ColumnProfile]]
    """Both are of the columns, and then of the outcome's."""
    totals: list[Totals]
    summaries: Summaries
    site_tables: dict[str, LifeTable]
    """For survival. That of a site which withholds its events is empty."""
    apparent: dict[str, list[Performance]]
    """The performance of the final model, on the patients that it was fitted to."""
    rounds: int
    bytes: int
    left_out: dict[str, list[Performance]]
    """The performance of the model that was fitted without that site."""
    hashes: dict[str, str] = dataclasses.field(default_factory=dict)
    """The hash of each site's table."""
    rules: dict[str, str] = dataclasses.field(default_factory=dict)
    """The disclosure rules of each site that has any."""

    @property
    def formula(self) -> ModelFormula | None:
        """The user's, with its knots and centres."""
        return self.plan.formula

    @property
    def published(self) -> dict[str, float] | None:
        """A given model's estimates. `coefficients` are then its recalibration, and `apparent` is its validation."""
        return self.formula.published if self.formula else None

    def rebased(self, coefficients: np.ndarray) -> np.ndarray:
        """Return a method's (outputs, 1 + plan.terms) coefficients as those of `terms`."""
        return coefficients @ method_terms(self.plan, self.references)[1].T


def _performances(sent: Tensor) -> list[Performance]:
    return list(map(Performance.unpacked, sent.numpy()))


def _profiles(plan: FinalPlan, described: Mapping[str, Sequence[Tensor]]) -> dict[str, list[ColumnProfile]]:
    return {silo: description.unpacked(sent, plan.described) for silo, (_, sent, _) in described.items()}


def _described(summing: Summing, silos: Sequence[str]) -> dict[str, tuple[Tensor, ...]]:
    """Return each site's patients, packed profiles and life table. Tables in one process were compared when read."""
    described = summing.sites.each(silos, DESCRIBE, summing.sites.covering, *summing.grid)
    if not summing.exact:
        units.require_one_unit(summing.plan, _profiles(summing.plan, described))
    return described


def _final(
    sites: Sites,
    silos: Sequence[str],
    pooled: tuple[Counts, Sums],
    estimates: Inference | MethodEstimates | None,
    judged: Mapping[str, Sequence[Tensor]],
    described: Mapping[str, Sequence[Tensor]],
    **fields: Any,
) -> Final:
    """Return the `Final` of the sites' last replies, with these other fields."""
    (counts, sums), plan = pooled, fields["plan"]
    reasons = ("they have a gap", f"their site has fewer than {sites.rules.min_count} patients")
    left_out = {silo: _performances(judged[silo][1]) for silo in silos if len(judged[silo]) > 1}
    return Final(
        terms=estimates.terms if estimates else plan.terms,
        references=estimates.references if estimates else {},
        coefficients=estimates.coefficients if estimates else None,
        errors=estimates.errors if estimates else None,
        statement=[*(statement.of(estimates) if estimates else ()), *[statement.LEFT_OUT_BY_A_STEP] * bool(left_out)],
        cautions=list(statement.cautions(estimates) if estimates else ()),
        rows=int(counts.rows),
        patients=int(counts.patients),
        site_patients={silo: int(patients) for silo, (patients, *_) in described.items()},
        dropped={reason: int(rows) for reason, rows in zip(reasons, counts.dropped, strict=True) if rows},
        pooled=description.pooled_profiles(plan, counts, sums),
        profiles=_profiles(plan, described),
        site_tables={silo: fields["summaries"].table.filled(*own[2].numpy()) for silo, own in described.items()},
        apparent={silo: _performances(judged[silo][0]) for silo in silos},
        left_out=left_out,
        bytes=sites.server.bytes_up + sites.server.bytes_down,
        **fields,
    )


def counted(sites: Sites, plan: FinalPlan) -> tuple[Sites, tuple[Counts, Sums]]:
    """Return the sites once it is known who withholds what, and the pooled counts and sums."""
    counts = Counts(*sites.total(COUNT))
    require_summable(plan, counts)
    by_all = summed_by_all(plan, sites.rules, counts)
    sums, hiding, covering = together(
        lambda: sites.total(SUM, by_all, exposed_entries(sites, plan, counts)),
        lambda: suppression.hiding_size(sites),
        lambda: suppression.covering_sizes(sites, plan, counts),
    )
    return dataclasses.replace(sites, hiding=hiding, covering=tuple(covering)), (counts, Sums(*sums))


def regression_sites(plan: FinalPlan, seed: int, rules: Rules, link: Link) -> Sites:
    random = Random(torch.tensor(0), (seed,))
    return Sites(Server(plan.method.strategy, plan.learner, plan.benchmark.budget, link, random), link, rules)


def fit_regression(plan: FinalPlan, silos: Sequence[str], options: Options, rules: Rules, link: Link) -> Final:
    """Return the default fit. Every sum is over all sites, since each leaves itself out."""
    sites = regression_sites(plan, options.seed, rules, link)
    # A published model has seen none of the sites, so none is left out.
    riders = (
        () if plan.formula and plan.formula.published else arms.free_riders(silos, options.free_riders, options.seed)
    )
    with one_thread():
        sites, plan = surveyed(sites, plan)
        sites, pooled = counted(sites, plan)
        fit = Estimation(sites, Coding(plan, rules, *pooled), options.seed)
        summing = Summing(sites, plan, *pooled, options.runtime == "local")
        described, summed, _ = together(
            lambda: _described(summing, silos), lambda: fit.information, lambda: summing.allowed
        )
        model = (*fit.agreed, *(found := Inference(fit)).solution)
        shown, table = summing.life_tables(*model)
        left_out, others, totals, further, _ = together(
            lambda: sites.each(
                riders, EVALUATE, *model, *table, summed.hessian.mean(0), summed.weights, summed.response
            ),
            lambda: sites.each([silo for silo in silos if silo not in riders], EVALUATE, *model, *table),
            lambda: sites.totals(*model),
            lambda: summing.summaries(shown, table, found, *model),
            lambda: sites.each(silos, KEEP, *model, *table),
        )
        fitted = regression_fitted(fit.coding, found.solution)._replace(baselines=summaries.baselines(table))
        own = {"totals": totals, "fitted": fitted, "summaries": further, "rounds": fit.optimum.steps}
        final = _final(sites, silos, pooled, found, left_out | others, described, plan=plan, options=options, **own)
    if too_far := [silo for silo in riders if silo not in final.left_out]:
        said = statement.FITTED_AGAIN if options.runtime == "local" else statement.NOT_VALIDATED
        return dataclasses.replace(final, statement=[*final.statement, said.format(listed(too_far))])
    return final


class _SavingServer(Server):
    """A server whose model is saved with its survey, which so must have no small count."""

    rules: Rules

    def _pooled_survey(self) -> Tensor | None:
        if (survey := super()._pooled_survey()) is None:
            return None
        return self._learner.coarsened(survey, self.patients, self.rules.min_count, alone=False)


def fit_by_method(
    plan: FinalPlan, silos: Sequence[str], options: Options, rules: Rules, engine: SplitEngine, carry: Carrier
) -> Final:
    """Settings are chosen once, on held-out rows of all sites. The fits that leave a site out keep them."""
    conditions, everyone = engine.conditions, arms.federated(silos)
    task = Task(plan.method.candidates(conditions.budget.trials), (everyone,))
    choice = int(task.choose(engine, ONLY_REPEAT)[0][0])
    strategy, riders = task.candidates[choice], arms.free_riders(silos, options.free_riders, options.seed)
    diverged = f"{strategy.name} diverged. Take a lower rate or a --penalty above 0, or leave out --method."

    def program(trial: Trial, link: Link) -> tuple[Sites, Final | Tensor]:
        server = _SavingServer(
            strategy, conditions.learner, conditions.budget, link, conditions.random(torch.tensor(0))
        )
        server.rules = rules
        sites = Sites(server, link, rules)
        sites, pooled = counted(sites, plan) if trial.arm is everyone else (sites, None)
        if not (weights := _converged(server, strategy)).isfinite().all():
            raise FedbenchError(diverged)
        if pooled is None:
            return sites, weights
        summing = Summing(sites, plan, *pooled, options.runtime == "local")
        totals, described, (shown, table), _ = together(
            lambda: sites.totals(weights),
            lambda: _described(summing, silos),
            lambda: summing.life_tables(weights),
            lambda: summing.allowed,
        )
        if any(_has_diverged(plan, own, *pooled) for own in totals):
            raise FedbenchError(diverged)
        formula = formula_of(server.model, strategy, weights, plan.features)
        found = MethodEstimates(sites, plan, *pooled, formula, options.runtime != "local") if formula else None
        infinite = found.infinite if found else np.zeros(1 + len(term_names(plan)), bool)
        _, sent, further = together(
            lambda: sites.each(silos, KEEP, weights, *pooled[0], *pooled[1], infinite, *table),
            # A fit without a site has no baseline hazard, and so no calibration groups.
            lambda: sites.each(silos, EVALUATE, weights, not riders or len(table.times) > 0, *table),
            lambda: summing.summaries(shown, table, None, weights),
        )
        fitted = method_fitted(plan, rules, strategy, server.setup, weights, *pooled, infinite)
        own = {"totals": totals, "summaries": further, "fitted": fitted._replace(baselines=summaries.baselines(table))}
        return sites, _final(
            sites, silos, pooled, found, sent, described, plan=plan, options=options, rounds=server.rounds_used, **own
        )

    memberships = (everyone, *(arms.free_riding(rider, silos) for rider in riders))
    trials = [Trial(strategy, arm, ONLY_REPEAT, choice) for arm in memberships]
    with one_thread(), blamed_on_user():
        (counted_sites, final), *others = carry(trials, program)
        without = dict(zip(riders, others, strict=True))

        def judged(trial: Trial, link: Link) -> list[Performance]:
            """A rider is asked last, since only the fit of all sites finds whether it must withhold its events."""
            sites, weights = without[rider := trial.arm.targets[0].hospital]
            sites = dataclasses.replace(sites, link=link, hiding=counted_sites.hiding)
            return _performances(*sites.each([rider], EVALUATE, weights, True, *LifeTable.empty())[rider])

        return dataclasses.replace(final, left_out=dict(zip(riders, carry(trials[1:], judged), strict=True)))


def _converged(server: Server, strategy: Strategy) -> Tensor:
    """Return the last global model. Newton's method stops before its budget of rounds, once it has converged."""
    last = None
    for weights in server.checkpoints():
        if isinstance(strategy, Glore) and last is not None and (weights - last).abs().max() < _CONVERGED:
            break
        last = weights
    return weights


def _has_diverged(plan: FinalPlan, totals: Totals, counts: Counts, sums: Sums) -> bool:
    """Return whether a loss is far above that of a model which gives all patients of all sites the same output."""
    excess = totals.rows * math.log(2)
    if plan.outcome.in_units:
        pooled = description.pooled_profiles(plan, counts, sums)[-1]
        excess = totals.rows * np.nan_to_num(pooled.variance + 1e-6 * pooled.means[0] ** 2)
    # A network gets more room, as its shared model may be meant to be personalized.
    room = 2 if "convex" in plan.benchmark.offers else 20
    return not totals.loss <= totals.null_loss + room * excess
