"""A study that fits one final model across hospitals: a site's part, and the server's."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import pandas as pd
from torch import Tensor

from fedbench.data.base import DataSource
from fedbench.data.tables import Tables
from fedbench.deployment import final_labels
from fedbench.deployment.census import is_census
from fedbench.deployment.disclosure import RULES_FACT
from fedbench.deployment.hospital import StudyHospital
from fedbench.deployment.sent_log import ReplyLabels
from fedbench.deployment.study import DeployedStudy
from fedbench.deployment.table_files import tables_of
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.experiment import Experiment
from fedbench.engine.methods import Method
from fedbench.engine.remote import RemoteSilos, call_of
from fedbench.engine.trials import Trial
from fedbench.final.fit import Final, Program, fit_by_method, fit_regression
from fedbench.final.in_process import USUAL_RULES
from fedbench.final.plan import LEFT_OUT, FinalPlan
from fedbench.final.regression_site import regression_site
from fedbench.final.site import FinalSite, Fitted
from fedbench.final.table_model import write_model
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.link import REPORTING, Reply, Request
from fedbench.runtimes.lockstep import Ask, in_lockstep
from fedbench.runtimes.refusal import Refusal
from fedbench.runtimes.site import Site
from fedbench.small_cells import Rules
from fedbench.utils.outputs import output_folder

OWN_MODEL = "model"
_FEDERATION = {"method": 0}


def plan_of(study: DeployedStudy) -> FinalPlan:
    assert study.final
    return study.final.plan(study.benchmark, study.methods[0], study.columns)


def open_hospital(
    study: DeployedStudy, silo: str, frame: pd.DataFrame, rules: Rules | None, folder: Path
) -> StudyHospital:
    """Return a hospital in a final fit of tables, which saves its own model in `folder`."""
    kind = _RegressionHospital if plan_of(study).is_default else _MethodHospital
    return kind(study, silo, tables_of(study, silo, frame), rules, folder)


class _MethodHospital(StudyHospital):
    """A hospital in a final fit by a method."""

    def __init__(self, study: DeployedStudy, silo: str, data: Tables, rules: Rules | None, folder: Path) -> None:
        self._plan, self._folder = plan_of(study), folder
        super().__init__(study, silo, data, rules, study.state_in(folder))

    def experiment_of(self, benchmark: Benchmark, method: Method) -> Experiment:
        return dataclasses.replace(self._plan, benchmark=benchmark).experiment(self.study.options.seed)

    def site(self, federation: Mapping[str, Any]) -> Site:
        site = super().site(federation)
        return site if is_census(federation) else FinalSite(**vars(site), **self._parts(self.data_for(federation)))

    def labels(self, call: Mapping[str, Any], parts: Sequence[Tensor]) -> ReplyLabels:
        own = not is_census(call["federation"]) and final_labels.of_any_fit(self._plan, call["step"], parts)
        return own or super().labels(call, parts)

    def _parts(self, data: DataSource) -> dict[str, Any]:
        """Return the fields that a `FinalSite` has beyond a `Site`'s."""
        least = self.rules.min_count if self.rules else 1
        return {"plan": self._plan, "dataset": cast(Tables, data).dataset, "keep": self._keep, "min_count": least}

    def _keep(self, fitted: Fitted) -> None:
        with output_folder(self._folder / OWN_MODEL, overwrite=True) as folder:
            write_model(folder, self._plan, fitted)


class _RegressionHospital(_MethodHospital):
    """A hospital in the default fit, whose rules hold for the sums of all sites. So it takes no census."""

    def _greeting(self) -> dict[str, Any]:
        if self.rules and self.rules.min_count > 1 and not self.study.masked and len(self.study.silos) > 1:
            raise Refusal(
                "The default fit holds the sum of all sites' replies to the minimum count, so it needs masks. Deploy "
                "it without --channel plain, or give this site --min-count 1."
            )
        data = self.benchmark.data
        self._site = regression_site(self.name, self.study.options.seed, **self._parts(data))
        return {"hashes": {"data": data.digest()}, "patients": data.index(self.name, self._plan.outcome).size}

    def site(self, federation: Mapping[str, Any]) -> Site:
        return self._site

    def score(self, federation: Mapping[str, Any], site: Site, request: Request) -> Tensor:
        raise Refusal("It was asked for scores, which a final fit does not have, and refused.")

    def labels(self, call: Mapping[str, Any], parts: Sequence[Tensor]) -> ReplyLabels:
        step = call["step"]
        return final_labels.of_any_fit(self._plan, step, parts) or final_labels.of_regression(self._site.cells, step)


@dataclasses.dataclass(frozen=True)
class _AllSites:
    """Implements `Link` for the default fit."""

    ask: Ask
    sizes: Mapping[str, int]

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        return self.ask(silos, call_of(_FEDERATION, request, finite=request.step not in REPORTING))


def run_study(study: DeployedStudy, hub: Hub, make_engine: Callable[[], Any]) -> Final:
    """Return the study's final model. `make_engine` gives its coordinator, which only a method's fit needs."""
    plan = plan_of(study)
    own = {silo: Rules(**facts[RULES_FACT]) for silo, facts in hub.facts.items() if RULES_FACT in facts}
    rules = Rules.strictest(*(own.get(silo, USUAL_RULES) for silo in study.silos))
    if plan.is_default:
        sizes = {silo: facts["patients"] for silo, facts in hub.facts.items()}
        options = dataclasses.replace(study.options, free_riders=LEFT_OUT)
        (final,) = in_lockstep(
            hub, [lambda ask: fit_regression(plan, study.silos, options, rules, _AllSites(ask, sizes))]
        )
    else:
        final = _by_method(study, hub, rules, make_engine())
    hashes = {silo: facts["hashes"]["data"] for silo, facts in hub.facts.items()}
    return dataclasses.replace(final, hashes=hashes, rules={silo: str(one) for silo, one in own.items()})


def _by_method(study: DeployedStudy, hub: Hub, rules: Rules, engine: Any) -> Final:
    def run(program: Program, trial: Trial, ask: Ask) -> Any:
        sizes = {silo: engine.training_size(silo, trial) for silo in trial.arm.hospitals}
        return program(trial, RemoteSilos(ask, trial, sizes, engine))

    def carry(trials: Sequence[Trial], program: Program) -> list[Any]:
        return in_lockstep(hub, [partial(run, program, trial) for trial in trials])

    final = fit_by_method(plan_of(study), study.silos, study.options, rules, engine, carry)
    return dataclasses.replace(final, cautions=[*engine.allowance.notes, *final.cautions])
