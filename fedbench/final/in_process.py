"""A final fit with every site in this process, by the steps and under the rules of a deployment."""

import dataclasses
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from fedbench.engine import arms
from fedbench.engine.experiment import Draw
from fedbench.engine.local import LocalEngine
from fedbench.engine.options import Options
from fedbench.engine.trial_data import SplitData
from fedbench.engine.trials import Trial
from fedbench.final.counts import Peers
from fedbench.final.fit import ONLY_REPEAT, Final, Program, fit_by_method, fit_regression
from fedbench.final.performance import Performance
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
    """Return the final model, whose `fitted` has every site's own."""
    dataset, kept = plan.benchmark.dataset, list[Fitted]()
    for silo in dataset:
        # This refuses a table with a target that the outcome cannot have.
        plan.benchmark.data.index(silo, plan.outcome)
    parts: dict[str, Any] = {"plan": plan, "dataset": dataset, "keep": kept.append}
    final = (_by_default if plan.is_default else _by_method)(plan, options, rules, parts)
    dropped = sum(map(Counter, (dataset.left_out or {}).values()), Counter[str]()) + Counter(final.dropped)
    hashes = {silo: dataset.select(silo).digest() for silo in dataset}
    by_site, baselines = (
        ChainMap(*(dict(one.by_site) for one in kept)),
        ChainMap(*(dict(one.baselines) for one in kept)),
    )
    fitted = final.fitted._replace(by_site={silo: by_site[silo] for silo in dataset}, baselines=dict(baselines))
    return dataclasses.replace(final, fitted=fitted, dropped=dict(dropped), hashes=hashes)


def _by_default(plan: FinalPlan, options: Options, rules: Rules, parts: Mapping[str, Any]) -> Final:
    """Return the default fit.

    Where a site cannot leave itself out by one step, the others are fitted again, which no deployment may do.
    """
    silos = plan.benchmark.silos
    parts = {**parts, "peers": Peers()}
    sites = {silo: regression_site(silo, options.seed, **parts) for silo in silos}
    final, left_out = fit_regression(plan, silos, options, rules, LocalLink(sites.values())), {}
    for silo in arms.free_riders(silos, options.free_riders, options.seed):
        if silo in final.left_out:
            left_out[silo] = final.left_out[silo]
            continue
        others = [other for other in silos if other != silo]
        unkept = {**parts, "peers": Peers(), "keep": lambda fitted: None}
        link = LocalLink(regression_site(other, options.seed, **unkept) for other in others)
        # The others alone may be too few to fit.
        with suppress(FedbenchError):
            refitted = fit_regression(plan, others, dataclasses.replace(options, free_riders=0), rules, link).fitted
            left_out[silo] = list(map(Performance.unpacked, sites[silo].judged(refitted, final.summaries.table)))
    return dataclasses.replace(final, left_out=left_out)


def _by_method(plan: FinalPlan, options: Options, rules: Rules, parts: Mapping[str, Any]) -> Final:
    engine, silos = LocalEngine(plan.experiment(options.seed), None), plan.benchmark.silos
    data = SplitData(Draw(engine.experiment, ONLY_REPEAT), torch.tensor(0), plan.method.name, None)
    shared = (plan.learner, plan.benchmark.budget, engine.conditions.random(torch.tensor(0)))

    def link(trial: Trial) -> Link:
        own = {**parts, "peers": Peers()}
        sites = [FinalSite(silo, data.training(arms.Member((silo,))), trial.strategy, *shared, **own) for silo in silos]
        return _Members(sites, trial.arm.hospitals)

    def carry(trials: Sequence[Trial], program: Program) -> list[Any]:
        return [program(trial, link(trial)) for trial in progress_bar("fitting", len(trials), "model", iterable=trials)]

    return fit_by_method(plan, silos, options, rules, engine, carry)
