"""A final fit with every site in this process, by the steps and under the rules of a deployment."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fedbench.engine import arms
from fedbench.engine.experiment import Draw
from fedbench.engine.local import LocalEngine
from fedbench.engine.options import Options
from fedbench.engine.trial_data import SplitData
from fedbench.engine.trials import Trial
from fedbench.final.fit import ONLY_REPEAT, Final, Program, fit_by_method, fit_regression
from fedbench.final.plan import FinalPlan
from fedbench.final.regression_site import regression_site
from fedbench.final.site import FinalSite, Fitted
from fedbench.runtimes.link import Link
from fedbench.runtimes.local import LocalLink
from fedbench.small_cells import Rules
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import progress_bar

USUAL_RULES = Rules(max_terms=1e9)
"""Where no site has rules of its own. A report is published, so it has no small cells either."""


class _Members(LocalLink):
    def __init__(self, sites: Sequence[FinalSite], members: Sequence[str]) -> None:
        super().__init__(sites)
        self._members = members

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(self.sites[name].rows) for name in self._members}


def fit_in_process(plan: FinalPlan, options: Options, rules: Rules = USUAL_RULES) -> Final:
    """Its `fitted` has every site's own model."""
    dataset, by_site = plan.benchmark.dataset, dict[str, Any]()

    def keep(fitted: Fitted) -> None:
        by_site.update(fitted.by_site)

    for silo, frame in dataset.items():
        if fault := plan.benchmark.outcome.fault_in(frame):
            raise FedbenchError(f"Every patient's outcome must be {fault}. At silo {silo!r}, some is not.")
    ids = dataset.patient_ids or {}
    parts = {
        silo: {"plan": plan, "frame": frame, "patient_ids": ids.get(silo), "keep": keep}
        for silo, frame in dataset.items()
    }
    if plan.is_default:
        sites = [regression_site(silo, options.seed, **own) for silo, own in parts.items()]
        final = fit_regression(plan, tuple(dataset), options, rules, LocalLink(sites))
    else:
        final = _by_method(plan, options, rules, parts)
    dropped = sum(map(Counter, (dataset.left_out or {}).values()), Counter[str]()) + Counter(final.dropped)
    hashes = {silo: dataset.select(silo).digest() for silo in dataset}
    fitted = final.fitted._replace(by_site={silo: by_site[silo] for silo in dataset})
    return dataclasses.replace(final, fitted=fitted, dropped=dict(dropped), hashes=hashes)


def _by_method(plan: FinalPlan, options: Options, rules: Rules, parts: Mapping[str, dict[str, Any]]) -> Final:
    engine = LocalEngine(plan.experiment(options.seed), None)
    holding = SplitData(Draw(engine.experiment, ONLY_REPEAT), torch.tensor(0), plan.method.name, None)
    shared = (plan.learner, plan.benchmark.budget, engine.conditions.random(torch.tensor(0)))

    def link(trial: Trial) -> Link:
        rows = {silo: holding.training(arms.Member((silo,))) for silo in parts}
        sites = [FinalSite(silo, rows[silo], trial.strategy, *shared, **own) for silo, own in parts.items()]
        return _Members(sites, trial.arm.hospitals)

    def carry(trials: Sequence[Trial], program: Program) -> list[Any]:
        return [program(trial, link(trial)) for trial in progress_bar("fitting", len(trials), "model", iterable=trials)]

    return fit_by_method(plan, tuple(parts), options, rules, engine, carry)
