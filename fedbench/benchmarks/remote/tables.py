"""Table benchmarks across processes. The server conducts them, and holds no rows."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import Tensor

from fedbench.batching import one_thread
from fedbench.benchmarks.base import Cost, Outcome
from fedbench.benchmarks.experiment import Experiment
from fedbench.benchmarks.methods import blamed_on_method
from fedbench.benchmarks.remote import private, risk_counts, table_files
from fedbench.benchmarks.remote.study import Study
from fedbench.benchmarks.remote.table_files import columns_of
from fedbench.benchmarks.remote.table_hospital import (
    FEDERATIONS_AT_ONCE,
    TableFederation,
    TableHospital,
    all_columns,
    holding,
    random_of,
)
from fedbench.benchmarks.scores import Series
from fedbench.benchmarks.tabular import TabularBenchmark, tuning_tally
from fedbench.benchmarks.tuning import best_candidates
from fedbench.errors import FedbenchError
from fedbench.progress import log
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.lockstep import Ask, Deserted, Finished, RemoteLink, in_lockstep

PATIENCE = 900.0


def silos(benchmark: TabularBenchmark) -> Sequence[str]:
    return benchmark.silos


def schema(benchmark: TabularBenchmark, silos: Sequence[str]) -> Mapping[str, Any]:
    """A hospital that is not in the dataset is asked for the columns that all of the dataset's have."""
    dataset = benchmark.dataset
    return {silo: list(map(vars, dataset.columns.get(silo, dataset.common_columns))) for silo in silos}


def write_data(benchmark: TabularBenchmark, silo: str, folder: Path) -> None:
    if silo in (dataset := benchmark.dataset):
        ids = {table_files.PATIENT: dataset.patient_ids[silo]} if dataset.patient_ids else {}
        table_files.write_table(folder, dataset[silo].assign(**ids), benchmark.synthetic)


def open_hospital(study: Study, silo: str, folder: Path) -> TableHospital:
    frame = table_files.read_table(folder, columns_of(study, silo))
    return private.PrivateHospital(study, silo, frame, folder) if study.secret else TableHospital(study, silo, frame)


def conduct(study: Study, position: int, hub: Hub) -> Outcome:
    method, columns = study.methods[position], all_columns(study)
    benchmark = holding(study, "server", table_files.stand_in(columns), columns)
    # The server needs only the learner, and not what a subclass does to the tables.
    conductor = _Conductor(study, position, TabularBenchmark.experiment(benchmark, study.options.seed, method), hub)
    repeats = [int(repeat) for repeat in study.options.repeats]
    size = study.options.chunk or FEDERATIONS_AT_ONCE // max(len(study.silos) + 1, len(conductor.candidates))
    values, choices = [], []
    with one_thread(), blamed_on_method():
        for start in range(0, len(repeats), size):
            chunk = repeats[start : start + size]
            log.info("%s: repeats %d to %d of %d.", method.name, start + 1, start + len(chunk), len(repeats))
            choices.append(conductor.choose(chunk))
            values.append(conductor.evaluate(chunk, choices[-1]))
    arms = ("federated", "free-riding")[: len(study.silos)]
    series = {Series(method.name, arm): np.concatenate(values)[:, number] for number, arm in enumerate(arms)}
    tuned = len(conductor.candidates) > 1
    details: dict[str, Any] = {"tuning": tuning_tally(conductor.candidates, np.concatenate(choices))} if tuned else {}
    if study.secret:
        details[private.PRIVACY] = private.statement(study, hub.facts)
    return Outcome(dataclasses.replace(benchmark._scores(series), silos=study.silos), conductor.cost, details)


class _Conductor:
    """The server's part, which follows `Task.evaluate` with scores in the place of predictions."""

    def __init__(self, study: Study, position: int, experiment: Experiment, hub: Hub) -> None:
        self.candidates = study.methods[position].candidates(experiment.budget.trials)
        self.cost = Cost()
        self._study, self._position, self._experiment, self._hub = study, position, experiment, hub

    def choose(self, repeats: Sequence[int]) -> np.ndarray:
        if len(self.candidates) == 1:
            return np.zeros(len(repeats), int)
        pairs = itertools.product(range(len(self.candidates)), repeats)
        results = self._run([TableFederation(self._position, *pair, tuning=True) for pair in pairs])
        finished, present = cast(list[Finished], results), self._present()
        losses = np.array([[float(one.scores[silo]) for silo in present] for one in finished])
        spent = np.array([one.bytes for one in finished]).reshape(-1, len(repeats)).max(1).sum()
        self.cost = self.cost.or_more(Cost(tuning_bytes=int(spent)))
        held_out = [self._hub.facts[silo]["training"] - self._hub.facts[silo]["tuning"] for silo in present]
        return best_candidates(list(losses.reshape(-1, len(repeats), len(present))), np.array(held_out))

    def evaluate(self, repeats: Sequence[int], choices: np.ndarray) -> np.ndarray:
        """(repeats, 2 arms, silos, metrics), with NaN for a lost silo."""
        silos, present = self._study.silos, self._present()
        riders = [None, *(present if len(present) > 1 else ())]
        cells = list(itertools.product(range(len(repeats)), riders))
        results = self._run(
            [TableFederation(self._position, int(choices[r]), repeats[r], False, one) for r, one in cells]
        )
        values = np.full((len(repeats), 2, len(silos), len(self._study.benchmark.metrics)), np.nan)
        for (r, rider), finished in zip(cells, results, strict=True):
            for silo, scores in finished.scores.items() if finished else ():
                values[r, int(rider is not None), silos.index(silo)] = self._metrics(silo, scores)
            if finished and rider is None:
                self.cost = self.cost.or_more(Cost(finished.rounds, finished.bytes, finished.trainings))
        return values

    def _metrics(self, silo: str, sent: Tensor) -> np.ndarray:
        metrics, facts = self._study.benchmark.metrics, self._hub.facts[silo]
        if sent.shape != (risk_counts.SHAPE if self._study.secret else (len(metrics),)):
            raise FedbenchError(f"Silo {silo!r} sent scores of shape {tuple(sent.shape)}, and was refused.")
        if self._study.secret:
            return risk_counts.estimate(sent.numpy(), facts["patients"] - facts["training"], metrics)
        return sent.numpy()

    def _present(self) -> list[str]:
        return [silo for silo in self._study.silos if silo not in self._hub.lost]

    def _run(self, federations: Sequence[TableFederation]) -> list[Finished | None]:
        return in_lockstep(self._hub, [functools.partial(self._federate, which) for which in federations])

    def _federate(self, which: TableFederation, ask: Ask) -> Finished | None:
        size = "tuning" if which.tuning else "training"
        sizes = {silo: self._hub.facts[silo][size] for silo in self._present() if silo != which.without}
        link = RemoteLink(ask, vars(which), sizes, finite=not which.tuning)
        parts = (self.candidates[which.candidate], self._experiment.learner, self._experiment.budget)
        try:
            return link.run(
                *parts, random_of(self._study, which.repeat), [which.without] if which.without else [*sizes]
            )
        except Deserted:
            # A free-rider can be left with nobody to learn from, which costs only its own score.
            if which.without is None:
                raise
            return None
