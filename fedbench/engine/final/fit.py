"""The server's part in a final fit, in process or across hospitals. It holds no rows."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedbench.batching import one_thread
from fedbench.engine import arms
from fedbench.engine.final import description
from fedbench.engine.final.description import Profile
from fedbench.engine.final.formula import Errors, errors_of, formula_of
from fedbench.engine.final.performance import Performance
from fedbench.engine.final.plan import FinalPlan
from fedbench.engine.final.site import FinalSite, Fitted
from fedbench.engine.methods import blamed_on_method
from fedbench.engine.options import Options
from fedbench.engine.tables.design import SplitEngine, Task
from fedbench.engine.tables.experiment import Draw
from fedbench.engine.tables.holding import TableEngine, TableHolding
from fedbench.engine.trials import Trial
from fedbench.errors import FedbenchError
from fedbench.progress import progress_bar
from fedbench.runtimes.link import DESCRIBE, EVALUATE, INFORMATION, KEEP, Link, Request
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.server import Server

Program = Callable[[Trial, Link], Any]
Carrier = Callable[[Sequence[Trial], Program], list[Any]]
"""Runs a program for each trial, over a link whose members are the trial's and which reaches every site."""

_ONLY_REPEAT = np.arange(1)


@dataclass(frozen=True)
class Final:
    plan: FinalPlan
    options: Options
    fitted: Fitted
    coefficients: np.ndarray | None
    errors: Errors | None
    """Both are None unless the model is linear."""
    profiles: dict[str, list[Profile]]
    """Each site's columns, and then its outcome's."""
    apparent: dict[str, list[Performance]]
    """Of the final model, on the patients that it was fitted to."""
    rounds: int
    bytes: int
    left_out: dict[str, list[Performance]] = dataclasses.field(default_factory=dict)
    """Of the model that was fitted without that site."""
    hashes: dict[str, str] = dataclasses.field(default_factory=dict)
    """Of each site's table."""
    rules: dict[str, str] = dataclasses.field(default_factory=dict)
    """The disclosure rules of each site that has any."""


def fit(plan: FinalPlan, silos: Sequence[str], options: Options, engine: SplitEngine, carry: Carrier) -> Final:
    """Settings are chosen once, on held-out rows of all sites. The fits that leave a site out keep them."""
    conditions, everyone = engine.conditions, arms.federated(silos)
    task = Task(plan.method.candidates(conditions.budget.trials), (everyone,))
    choice = int(task.choose(engine, _ONLY_REPEAT)[0][0])
    strategy, riders = task.candidates[choice], arms.free_riders(silos, options.free_riders, options.seed)

    def program(trial: Trial, link: Link) -> Final | list[Performance]:
        server = Server(strategy, conditions.learner, conditions.budget, link, conditions.random(torch.tensor(0)))
        weights, targets = server.run(), [target.hospital for target in trial.arm.targets]
        if not weights.isfinite().all():
            raise FedbenchError(f"{strategy.name} gave NaN or infinity. Take a lower rate, or a --penalty above 0.")

        def ask(step: str, *tensors: Tensor) -> dict[str, Tensor]:
            replies = link.call(sorted(targets), Request(-1, step, tensors, server.setup))
            return {silo: cast(Tensor, replies[silo]) for silo in targets}

        judged = {silo: list(map(Performance.unpacked, sent.numpy())) for silo, sent in ask(EVALUATE, weights).items()}
        if trial.arm is not everyone:
            return judged[targets[0]]
        columns = (*plan.columns, *plan.benchmark.outcome.columns)
        profiles = {silo: description.unpacked(sent, columns) for silo, sent in ask(DESCRIBE).items()}
        pooled = list(map(description.pooled, zip(*map(profiles.__getitem__, sorted(silos)), strict=True)))
        fitted = Fitted(strategy, server.setup, weights, pooled[: len(plan.columns)], {})
        formula = formula_of(server.model, strategy, weights, plan.features)
        errors = (
            errors_of(server.model, server.total(INFORMATION, formula.weights), server.patients) if formula else None
        )
        ask(KEEP, weights, description.packed(fitted.profiles))
        cost = (server.rounds_used, server.bytes_up + server.bytes_down)
        return Final(plan, options, fitted, formula.coefficients if formula else None, errors, profiles, judged, *cost)

    memberships = (everyone, *(arms.free_riding(rider, silos) for rider in riders))
    with one_thread(), blamed_on_method():
        final, *others = carry([Trial(strategy, arm, _ONLY_REPEAT, choice) for arm in memberships], program)
    return dataclasses.replace(final, left_out=dict(zip(riders, others, strict=True)))


class _Members(LocalLink):
    def __init__(self, sites: Sequence[FinalSite], members: Sequence[str]) -> None:
        super().__init__(sites)
        self._members = members

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(self.sites[name].rows) for name in self._members}


def fit_in_process(plan: FinalPlan, options: Options) -> Final:
    """Its `fitted` has every site's own model."""
    dataset, engine = plan.benchmark.dataset, TableEngine(plan.experiment(options.seed), None)
    holding = TableHolding(Draw(engine.experiment, _ONLY_REPEAT), torch.tensor(0), plan.method.name, None)
    shared = (plan.learner, plan.benchmark.budget, engine.conditions.random(torch.tensor(0)))
    by_site: dict[str, Tensor | None] = {}

    def keep(fitted: Fitted) -> None:
        by_site.update(fitted.by_site)

    def link(trial: Trial) -> Link:
        rows = {silo: holding.training(arms.Member((silo,))) for silo in dataset}
        sites = [
            FinalSite(silo, rows[silo], trial.strategy, *shared, plan=plan, frame=frame, keep=keep)
            for silo, frame in dataset.items()
        ]
        return _Members(sites, trial.arm.hospitals)

    def carry(trials: Sequence[Trial], program: Program) -> list[Any]:
        return [program(trial, link(trial)) for trial in progress_bar("fitting", len(trials), "model", iterable=trials)]

    final = fit(plan, tuple(dataset), options, engine, carry)
    hashes = {silo: dataset.select(silo).digest() for silo in dataset}
    return dataclasses.replace(final, fitted=final.fitted._replace(by_site=by_site), hashes=hashes)
