"""Checks that a method is federated: no reply grows with a silo's patients, and only replies pass between silos."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedbench.channels import PLAIN
from fedbench.core import Predictor, Rows, Strategy
from fedbench.engine import arms
from fedbench.engine.arms import Member, Target
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.experiment import Draw, Experiment
from fedbench.engine.in_process import LocalSilos
from fedbench.engine.local import LocalEngine
from fedbench.engine.options import Options
from fedbench.engine.trial_data import SplitData
from fedbench.engine.trials import ByTarget, Conditions, Trial, TrialData, run_trial
from fedbench.leaderboard.protocol import Rejected
from fedbench.runtimes.link import Reply, Request, bytes_in, is_methods
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.site import Site
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils.errors import FedbenchError

DRAWS = 20
"""A reply whose size varies by chance is the larger one in all of these once in a million times."""
FEWEST_HALVED = 20
"""A smaller silo keeps all its rows, as an honest fit may fail on half of them."""


@dataclass(frozen=True)
class _Halved:
    """A `TrialData` with a random half of each member's training rows. It scores nothing."""

    whole: TrialData
    random: np.random.Generator

    def training(self, member: Member) -> Rows:
        if (size := len(rows := self.whole.training(member))) < FEWEST_HALVED:
            return rows
        return rows.take(torch.from_numpy(np.sort(self.random.permutation(size)[: size // 2])))

    def score(self, target: Target, predict: Predictor, final: bool) -> np.ndarray:
        raise NotImplementedError


class _MeasuredSilos:
    """Implements `Silos`, and keeps the size of each silo's largest reply to each of the method's steps.

    The set-up exchange is always answered from the `whole` rows, so that the model keeps its shape.
    """

    trainings = 0

    def __init__(self, whole: LocalSilos, asked: LocalSilos) -> None:
        self.sizes, self._whole, self._asked = whole.sizes, whole, asked
        self._largest: dict[tuple[str, str], int] = {}

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        if not is_methods(request.step):
            return self._whole.call(silos, request)
        replies = self._asked.call(silos, request)
        for silo, reply in replies.items():
            self._largest[request.step, silo] = max(self._largest.get((request.step, silo), 0), bytes_in(reply))
        return replies

    def score(self, request: Request) -> ByTarget:
        return {}

    @property
    def bytes_by_step(self) -> Counter[str]:
        found: Counter[str] = Counter()
        for (step, _), size in self._largest.items():
            found[step] += size
        return found


@dataclass(frozen=True)
class ExchangeChecks:
    """Short federations of all silos, on a benchmark's own data. Each round takes one step, which keeps them cheap."""

    conditions: Conditions
    silos: Sequence[str]
    holding: Callable[[int], TrialData]
    """The data of a repeat."""

    @staticmethod
    def on_tables(experiment: Experiment) -> "ExchangeChecks":
        def holding(repeat: int) -> TrialData:
            return SplitData(Draw(experiment, np.array([repeat])), torch.tensor(repeat), "", None)

        return ExchangeChecks(LocalEngine(experiment, None).conditions, list(experiment.tables), holding)

    @staticmethod
    def on_datasets(benchmark: Benchmark) -> "ExchangeChecks":
        holding = benchmark.holding(0, False, Options([0], benchmark.seed))
        conditions = Conditions(benchmark.learner, benchmark.budget, benchmark.seed)
        return ExchangeChecks(conditions, benchmark.silos, lambda repeat: holding)

    def require_fixed_replies(self, strategy: Strategy) -> None:
        """Reject a method whose replies shrink when its silos have half of their patients."""
        random, grown = np.random.default_rng(), ""
        for repeat in range(DRAWS):
            holding = self.holding(repeat)
            try:
                whole, half = (
                    self._sent(strategy, repeat, holding, rows) for rows in (holding, _Halved(holding, random))
                )
            except FedbenchError as error:
                # A draw in which it fails clears nothing.
                grown = grown or f"fails with fewer patients, so its replies cannot be checked: {error}"
                continue
            if (step := next((step for step in half if whole[step] > half[step]), None)) is None:
                return
            grown = (
                f"is not federated: its replies grow with the patients. The silos answer {step} with {whole[step]:,} "
                f"bytes, and with {half[step]:,} if they have half of their rows. Send sums or weights of a fixed size."
            )
        raise Rejected(f"{strategy.name} {grown}")

    def require_separate_silos(self, load: Callable[[], Strategy]) -> None:
        """Reject a method that needs its silos and its server to share a module. `load` executes its file anew."""

        def scores(apart: bool) -> np.ndarray:
            def link(sites: list[Site]) -> LocalLink:
                return LocalLink([dataclasses.replace(site, strategy=load()) for site in sites] if apart else sites)

            trial, first = self._trial(load(), 0), torch.tensor(0)
            with blamed_on_user():
                silos = LocalSilos(trial, self._short, first, self.holding(0), link)
                found = run_trial(trial, self._short, first, silos).scores
            return np.concatenate([found[target].ravel() for target in trial.arm.targets])

        together, fault = scores(False), "predicts otherwise."
        try:
            # A GPU may not give one result twice, and then a difference shows nothing.
            if _alike(together, scores(True)) or not _alike(together, scores(False)):
                return
        except FedbenchError as error:
            fault = f"fails: {error}"
        raise Rejected(
            f"{load().name} is not federated: something passes between its silos and its server outside fed.ask, as in "
            f"a global. Where each has its own copy of the file, it {fault}"
        )

    @property
    def _short(self) -> Conditions:
        budget = dataclasses.replace(self.conditions.budget, steps=1, epochs=None, channel=PLAIN)
        return dataclasses.replace(self.conditions, budget=budget)

    def _trial(self, strategy: Strategy, repeat: int) -> Trial:
        # As in tuning, it may diverge.
        return Trial(strategy, arms.federated(self.silos), np.array([repeat]), tuning=True)

    def _sent(self, strategy: Strategy, repeat: int, whole: TrialData, asked: TrialData) -> Counter[str]:
        shared = (self._trial(strategy, repeat), self._short, torch.tensor(repeat))
        silos = _MeasuredSilos(LocalSilos(*shared, whole), LocalSilos(*shared, asked))
        with blamed_on_user():
            run_trial(*shared, silos)
        return silos.bytes_by_step


def _alike(one: np.ndarray, other: np.ndarray) -> bool:
    return np.allclose(one, other, 1e-6, 1e-6, equal_nan=True)
