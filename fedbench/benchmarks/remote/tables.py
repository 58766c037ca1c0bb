"""Table benchmarks across processes. Each hospital splits, trains on and scores its own table."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.batching import one_thread
from fedbench.benchmarks.arms import Member, Target
from fedbench.benchmarks.base import Cost, Outcome
from fedbench.benchmarks.evaluation import checked, require_finite, score
from fedbench.benchmarks.experiment import Draw, Experiment
from fedbench.benchmarks.methods import blamed_on_method
from fedbench.benchmarks.remote import table_files
from fedbench.benchmarks.remote.study import Study
from fedbench.benchmarks.remote.table_files import columns_of
from fedbench.benchmarks.scores import Series
from fedbench.benchmarks.tabular import TabularBenchmark, tuning_tally
from fedbench.benchmarks.tuning import CRITERION, best_candidates
from fedbench.datasets.base import Card
from fedbench.datasets.tabular import Column, TabularDataset
from fedbench.errors import FedbenchError
from fedbench.learners.rows import TableRows
from fedbench.progress import log
from fedbench.randomness import Random
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.link import Request
from fedbench.runtimes.lockstep import Ask, Deserted, Finished, RemoteLink, in_lockstep
from fedbench.runtimes.site import Site, global_predictor

PATIENCE = 900.0
_FEDERATIONS_AT_ONCE = 1000


def silos(benchmark: TabularBenchmark) -> Sequence[str]:
    return benchmark.silos


def schema(benchmark: TabularBenchmark, silos: Sequence[str]) -> Mapping[str, Any]:
    """A hospital that is not in the dataset is asked for the columns that all of the dataset's have."""
    dataset = benchmark.dataset
    return {silo: list(map(vars, dataset.columns.get(silo, dataset.common_columns))) for silo in silos}


def write_data(benchmark: TabularBenchmark, silo: str, folder: Path) -> None:
    if silo in benchmark.dataset:
        table_files.write_table(folder, benchmark.dataset[silo], benchmark.synthetic)


def open_hospital(study: Study, silo: str, folder: Path) -> "TableHospital":
    return TableHospital(study, silo, table_files.read_table(folder, columns_of(study, silo)))


def _holding(study: Study, silo: str, frame: pd.DataFrame, columns: tuple[Column, ...]) -> TabularBenchmark:
    """The benchmark as a machine with only this table sees it."""
    dataset = TabularDataset(Card(study.benchmark.name, "", "", "", "", {}), {silo: frame}, {silo: columns})
    return dataclasses.replace(cast(TabularBenchmark, study.benchmark), load=lambda: dataset)


def _all_columns(study: Study) -> tuple[Column, ...]:
    """Every silo's, in the order in which a machine with all the tables lays them out."""
    return tuple(dict.fromkeys(column for silo in sorted(study.silos) for column in columns_of(study, silo)))


@dataclasses.dataclass(frozen=True)
class _Federation:
    method: int
    candidate: int
    repeat: int
    tuning: bool = False
    without: str | None = None
    """The free-rider, which is the only silo scored."""


def _random(study: Study, repeat: int) -> Random:
    return Random(torch.tensor(repeat), (study.options.seed,))


class TableHospital:
    """Implements `Hospital`."""

    def __init__(self, study: Study, silo: str, frame: pd.DataFrame) -> None:
        self._study, self._name = study, silo
        benchmark = _holding(study, silo, frame, _all_columns(study))
        self._experiments = [benchmark.experiment(study.options.seed, method) for method in study.methods]
        self._candidates = [method.candidates(benchmark.budget.trials) for method in study.methods]
        self._draw = functools.lru_cache(maxsize=_FEDERATIONS_AT_ONCE)(self._drawn)
        own = _holding(study, silo, frame, columns_of(study, silo))
        first = study.options.repeats[0]
        self.facts = {
            "silo": silo,
            "terms": study.terms,
            "hashes": own.fingerprint(study.options),
            "patients": len(frame),
            "training": len(self._draw(0, first, False)[1]),
            "tuning": len(self._draw(0, first, True)[1]),
        }

    @contextmanager
    def working(self) -> Iterator[None]:
        with one_thread(), blamed_on_method():
            yield

    def site(self, federation: Mapping[str, Any]) -> Site:
        which = _Federation(**federation)
        draw, rows = self._draw(which.method, which.repeat, which.tuning)
        strategy, experiment = self._candidates[which.method][which.candidate], draw.experiment
        random = _random(self._study, which.repeat)
        return Site(self._name, rows, strategy, experiment.learner, experiment.budget, random)

    def score(self, federation: Mapping[str, Any], site: Site, request: Request) -> Tensor:
        which, target = _Federation(**federation), Target(self._name)
        setup, (weights,) = request.setup, request.tensors
        if which.without is None:
            predictor = site.predictor(setup, weights)
        elif which.without == self._name:
            predictor = global_predictor(site.strategy, setup.model(site.learner, site.strategy), weights)
        else:
            return torch.empty(0)
        draw, rows = self._draw(which.method, which.repeat, which.tuning)
        held_out = TableRows(rows.table, torch.from_numpy(draw.scored(target)[0]))
        logits = checked(predictor, held_out).detach().double().contiguous().numpy()[None]
        if not which.tuning:
            require_finite(site.strategy, target, logits, draw)
        metrics = [CRITERION] if which.tuning else self._study.benchmark.metrics
        with np.errstate(invalid="ignore", over="ignore"):
            return torch.from_numpy(score([logits], [target], draw, metrics)[0, 0])

    def _drawn(self, method: int, repeat: int, tuning: bool) -> tuple[Draw, TableRows]:
        draw = Draw(self._experiments[method], np.array([repeat]), validation=tuning)
        positions, labels = (torch.from_numpy(part[0]) for part in draw.training(Member((self._name,))))
        return draw, TableRows(torch.from_numpy(draw.experiment.table_of([self._name])), positions, labels)


def conduct(study: Study, position: int, hub: Hub) -> Outcome:
    method, columns = study.methods[position], _all_columns(study)
    benchmark = _holding(study, "server", table_files.stand_in(columns), columns)
    # The server needs only the learner, and not what a subclass does to the tables.
    conductor = _Conductor(study, position, TabularBenchmark.experiment(benchmark, study.options.seed, method), hub)
    repeats = [int(repeat) for repeat in study.options.repeats]
    size = study.options.chunk or _FEDERATIONS_AT_ONCE // max(len(study.silos) + 1, len(conductor.candidates))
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
    details = {"tuning": tuning_tally(conductor.candidates, np.concatenate(choices))} if tuned else {}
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
        results = self._run([_Federation(self._position, *pair, tuning=True) for pair in pairs])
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
        results = self._run([_Federation(self._position, int(choices[r]), repeats[r], False, one) for r, one in cells])
        values = np.full((len(repeats), 2, len(silos), len(self._study.benchmark.metrics)), np.nan)
        for (r, rider), finished in zip(cells, results, strict=True):
            for silo, scores in finished.scores.items() if finished else ():
                if scores.shape != values.shape[3:]:
                    raise FedbenchError(f"Silo {silo!r} sent scores of shape {tuple(scores.shape)}, and was refused.")
                values[r, int(rider is not None), silos.index(silo)] = scores.numpy()
            if finished and rider is None:
                self.cost = self.cost.or_more(Cost(finished.rounds, finished.bytes, finished.trainings))
        return values

    def _present(self) -> list[str]:
        return [silo for silo in self._study.silos if silo not in self._hub.lost]

    def _run(self, federations: Sequence[_Federation]) -> list[Finished | None]:
        return in_lockstep(self._hub, [functools.partial(self._federate, which) for which in federations])

    def _federate(self, which: _Federation, ask: Ask) -> Finished | None:
        size = "tuning" if which.tuning else "training"
        sizes = {silo: self._hub.facts[silo][size] for silo in self._present() if silo != which.without}
        link = RemoteLink(ask, vars(which), sizes, finite=not which.tuning)
        parts = (self.candidates[which.candidate], self._experiment.learner, self._experiment.budget)
        try:
            return link.run(*parts, _random(self._study, which.repeat), [which.without] if which.without else [*sizes])
        except Deserted:
            # A free-rider can be left with nobody to learn from, which costs only its own score.
            if which.without is None:
                raise
            return None
