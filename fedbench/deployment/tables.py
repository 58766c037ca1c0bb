"""Table benchmarks across processes. The server conducts them, and holds no rows."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from fedbench.deployment import census, disclosure, final_fit, private, risk_counts, table_files
from fedbench.deployment.disclosure import RULES_FACT
from fedbench.deployment.guarded import GuardedHospital
from fedbench.deployment.study import Study
from fedbench.deployment.table_files import all_columns
from fedbench.deployment.table_hospital import FEDERATIONS_AT_ONCE, SentTrial, TableHospital
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.evaluation import Scored, run_method
from fedbench.engine.remote import RemoteEngine
from fedbench.engine.trials import Conditions, Finished, Trial
from fedbench.final.fit import Final
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.node import Hospital
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log

PATIENCE = 900.0
CHANGES = "disclosure_changes"
"""The key, in a manifest's details, of what the rules made the sites change."""


def silos(benchmark: Benchmark) -> Sequence[str]:
    return benchmark.silos


def schema(benchmark: Benchmark, silos: Sequence[str]) -> Mapping[str, Any]:
    """A hospital that is not in the dataset is asked for the columns that all of the dataset's have."""
    dataset = benchmark.dataset
    return {silo: list(map(vars, dataset.columns.get(silo, dataset.common_columns))) for silo in silos}


def write_data(benchmark: Benchmark, silo: str, folder: Path) -> None:
    if silo in (dataset := benchmark.dataset):
        ids = {table_files.PATIENT: dataset.patient_ids[silo]} if dataset.patient_ids else {}
        table_files.write_table(folder, dataset[silo].assign(**ids), benchmark.synthetic)


def holds_synthetic(folder: Path) -> bool:
    return table_files.holds_synthetic(folder)


def open_hospital(study: Study, silo: str, folder: Path) -> Hospital:
    frame = table_files.read_table(folder, study, silo)
    if study.secret:
        # Noise covers every cell, and a refusal would itself depend on the patients.
        return private.PrivateHospital(study, silo, frame, folder)
    rules = disclosure.rules_in(folder, study)
    if study.final and study.final.incomplete:
        return final_fit.RegressionHospital(study, silo, frame, rules, folder)

    def hospital(table: pd.DataFrame) -> TableHospital:
        if study.final:
            return final_fit.FinalHospital(study, silo, table, rules, folder)
        return TableHospital(study, silo, table, rules)

    return GuardedHospital(study, frame, rules, study.state_in(folder), hospital)


def conduct_final(study: Study, hub: Hub) -> Final:
    return final_fit.conduct(study, hub, lambda: _Engine(study, 0, hub))


def conduct(study: Study, position: int, hub: Hub) -> Scored:
    method, engine = study.methods[position], _Engine(study, position, hub)
    options = dataclasses.replace(study.options, repeats=study.options.repeats[: engine.allowance.repeats])
    at_once = max(min(options.free_riders, len(study.silos)) + 1, len(method.candidates(study.benchmark.budget.trials)))
    scored = run_method(engine, study.benchmark, study.silos, method, options, max(FEDERATIONS_AT_ONCE // at_once, 1))
    privacy: dict[str, Any] = {private.PRIVACY: private.statement(study, hub.facts)} if study.secret else {}
    if rules := {silo: facts[RULES_FACT] for silo, facts in hub.facts.items() if RULES_FACT in facts}:
        why = {
            name: ["its site withheld it, for a small cell", scored.scores.reasons.get(name)] for name in engine.metrics
        }
        reasons = {name: " or ".join(filter(None, causes)) for name, causes in why.items()}
        scored = dataclasses.replace(scored, scores=dataclasses.replace(scored.scores, reasons=reasons))
        privacy[RULES_FACT] = rules
    if engine.notes:
        privacy[CHANGES] = engine.notes
    return dataclasses.replace(scored, details={**scored.details, **privacy})


class _Engine:
    """Implements `SplitEngine`, and the `Agreement` that its remote engine needs. Making one takes the census."""

    def __init__(self, study: Study, position: int, hub: Hub) -> None:
        benchmark, options = study.benchmark, study.options
        if study.final:
            learner = final_fit.plan_of(study).learner
        else:
            learner = benchmark.learner_for(all_columns(study), study.methods[position])
        self.conditions = Conditions(learner, benchmark.budget, options.seed)
        self.outcome, self.metrics = benchmark.outcome, benchmark.metrics
        self._study, self._position, self._hub = study, position, hub
        self.allowance = census.conduct(study, hub)
        self.notes = list(self.allowance.notes)

    def run(self, trials: Sequence[Trial]) -> Iterator[Finished]:
        if trials[0].tuning and not self.allowance.tuning:
            # With no losses to choose by, the first candidate is taken.
            return iter(())
        repeats = np.concatenate([trial.repeats for trial in trials]) + 1
        doing = "tuning in repeats" if trials[0].tuning else "repeats"
        total = self.allowance.repeats
        log.info("%s: %s %d to %d of %d.", trials[0].strategy.name, doing, repeats.min(), repeats.max(), total)
        return RemoteEngine(self.conditions, self._hub, self).run(trials)

    def held_out(self, hospital: str) -> int:
        facts = self._hub.facts[hospital]
        return facts.get("held out", facts["training"] - facts["tuning"])

    def described(self, trial: Trial) -> Mapping[str, Any]:
        counted = {census.KEY: self.allowance.digest} if self.allowance.digest else {}
        return vars(SentTrial.of(trial, self._position, self._study.silos)) | counted

    def training_size(self, silo: str, trial: Trial) -> int:
        return self._hub.facts[silo]["tuning" if trial.tuning else "training"]

    def scores_in(self, sent: Tensor, silo: str, trial: Trial) -> np.ndarray:
        facts, secret = self._hub.facts[silo], self._study.secret
        if sent.shape != (risk_counts.SHAPE if secret else (1 if trial.tuning else len(self.metrics),)):
            raise FedbenchError(f"Silo {silo!r} sent scores of shape {tuple(sent.shape)}, and was refused.")
        if secret:
            return risk_counts.estimate(sent.numpy(), facts["patients"] - facts["training"], self.metrics)
        return sent.numpy()
