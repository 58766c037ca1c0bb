"""A study that fits one final model across hospitals: a site's part, and the server's."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import pandas as pd

from fedbench.deployment.disclosure import Rules
from fedbench.deployment.study import Study
from fedbench.deployment.table_hospital import RULES_FACT, TableHospital, all_columns
from fedbench.deployment.table_model import write_model
from fedbench.engine.final.fit import Final, Program, fit
from fedbench.engine.final.performance import LEAST_IN_GROUP
from fedbench.engine.final.plan import FinalPlan
from fedbench.engine.final.site import FinalSite, Fitted
from fedbench.engine.methods import Method
from fedbench.engine.remote import RemoteSilos
from fedbench.engine.tables.benchmark import TabularBenchmark
from fedbench.engine.tables.experiment import Experiment
from fedbench.engine.trials import Trial
from fedbench.outputs import output_folder
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.lockstep import Ask, in_lockstep
from fedbench.runtimes.site import Site

OWN_MODEL = "model"


def plan_of(study: Study) -> FinalPlan:
    assert study.final
    return FinalPlan(cast(TabularBenchmark, study.benchmark), study.methods[0], all_columns(study), study.final.penalty)


class FinalHospital(TableHospital):
    def __init__(self, study: Study, silo: str, frame: pd.DataFrame, rules: Rules | None, folder: Path) -> None:
        self._plan, self._folder = plan_of(study), folder
        super().__init__(study, silo, frame, rules)

    def _experiment(self, benchmark: TabularBenchmark, method: Method) -> Experiment:
        return dataclasses.replace(self._plan, benchmark=benchmark).experiment(self._study.options.seed)

    def site(self, federation: Mapping[str, Any]) -> Site:
        least = max(LEAST_IN_GROUP, self._rules.min_count if self._rules else 0)
        parts = vars(super().site(federation))
        return FinalSite(**parts, plan=self._plan, frame=self._frame, keep=self._keep, least_in_group=least)

    def _keep(self, fitted: Fitted) -> None:
        with output_folder(self._folder / OWN_MODEL, overwrite=True) as folder:
            write_model(folder, self._plan, fitted)


def conduct(study: Study, hub: Hub, engine: Any) -> Final:
    """`engine` is the table track's."""

    def run(program: Program, trial: Trial, ask: Ask) -> Any:
        sizes = {silo: engine.training_size(silo, trial) for silo in trial.arm.hospitals}
        return program(trial, RemoteSilos(ask, trial, sizes, engine))

    def carry(trials: Sequence[Trial], program: Program) -> list[Any]:
        return in_lockstep(hub, [partial(run, program, trial) for trial in trials])

    final = fit(plan_of(study), study.silos, study.options, engine, carry)
    rules = {silo: str(Rules(**facts[RULES_FACT])) for silo, facts in hub.facts.items() if RULES_FACT in facts}
    return dataclasses.replace(
        final, hashes={silo: facts["hashes"]["data"] for silo, facts in hub.facts.items()}, rules=rules
    )
