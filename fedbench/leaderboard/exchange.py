"""Checks that a method is federated: no reply grows with a silo's patients, and only replies pass between silos."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from fedbench.channels import PLAIN
from fedbench.core import Strategy
from fedbench.engine import arms
from fedbench.engine.experiment import Draw, Experiment
from fedbench.engine.in_process import LocalSilos
from fedbench.engine.trial_data import SplitData
from fedbench.engine.trials import ByTarget, Trial, run_trial
from fedbench.leaderboard.protocol import Rejected
from fedbench.runtimes.link import Reply, Request, bytes_in, is_methods
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Site
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils.errors import FedbenchError

DRAWS = 20
"""An honest method looks suspect in all of these by chance once in a million times."""
FEWEST_HALVED = 20
"""A smaller silo keeps all its rows, as an honest fit may fail on half of them."""


def always(suspect: Callable[[int], bool], strategy: Strategy, draws: int = DRAWS) -> bool:
    """Return whether no numbered draw clears the method. An honest one needs few, and a failed draw clears nothing."""
    failures = 0
    for draw in range(draws):
        try:
            if not suspect(draw):
                return False
        except FedbenchError as error:
            if (failures := failures + 1) == draws:
                raise Rejected(f"{strategy.name} fails on data that it has not seen: {error}") from error
    return True


def shortened(experiment: Experiment) -> Experiment:
    """Return the experiment with all its rounds, but one step in each, which keeps a check cheap."""
    return replace(experiment, budget=replace(experiment.budget, steps=1, epochs=None, channel=PLAIN))


def data_of(experiment: Experiment, repeat: int, kind: type[SplitData] = SplitData) -> SplitData:
    """Return one repeat's rows, whose scores are the outputs themselves."""
    return kind(Draw(experiment, np.array([repeat])), torch.tensor(repeat), "", None)


def trial_of(strategy: Strategy, data: SplitData) -> Trial:
    """Return the federation of all silos that train, scored at all that test. As in tuning, it may diverge."""
    draw, experiment = data.draw, data.draw.experiment
    tested = [silo for silo in experiment.silos if draw.split(silo).test.size]
    return Trial(strategy, arms.federated(experiment.trainers, tested), draw.repeats, tuning=True)


def federate(strategy: Strategy, data: SplitData, link: Callable[[list[Site]], LocalLink] = LocalLink) -> ByTarget:
    trial, conditions = trial_of(strategy, data), data.draw.experiment.conditions
    with blamed_on_user():
        return run_trial(trial, conditions, data.repeat, LocalSilos(trial, conditions, data.repeat, data, link)).scores


def alike(one: ByTarget, other: ByTarget) -> bool:
    return all(np.allclose(one[target], other[target], 1e-6, 1e-6, equal_nan=True) for target in one)


class _MeasuredLink(LocalLink):
    """A link that keeps the size of each silo's largest reply to each step, which the `asked` sites answer.

    The set-up exchange is always answered from all rows, so that the model keeps its shape.
    """

    def __init__(self, sites: list[Site], asked: list[Site]) -> None:
        super().__init__(sites)
        self._asked, self.largest = LocalLink(asked), Counter[tuple[str, str]]()

    def call(self, silos: Sequence[str], request: Request) -> Mapping[str, Reply]:
        if not is_methods(request.step):
            return super().call(silos, request)
        replies = self._asked.call(silos, request)
        self.largest |= Counter({(request.step, silo): bytes_in(reply) for silo, reply in replies.items()})
        return replies


def _halved(site: Site) -> Site:
    if (size := len(site.rows)) < FEWEST_HALVED:
        return site
    kept = np.sort(np.random.default_rng().permutation(size)[: size // 2])
    return replace(site, rows=site.rows.take(torch.from_numpy(kept)))


def _bytes_by_step(strategy: Strategy, data: SplitData, changed: Callable[[Site], Site]) -> Counter[str]:
    conditions, found = data.draw.experiment.conditions, Counter[str]()
    shared = (strategy, conditions.learner, conditions.budget)
    random = conditions.random(data.repeat)
    sites = [Site(one.name, data.training(one), *shared, random) for one in trial_of(strategy, data).arm.members]
    with blamed_on_user():
        Server(*shared, link := _MeasuredLink(sites, list(map(changed, sites))), random).run()
    for (step, _), size in link.largest.items():
        found[step] += size
    return found


def require_fixed_replies(strategy: Strategy, experiment: Experiment) -> None:
    """Reject a method whose replies shrink when its silos have half of their patients."""
    grown: dict[int, str] = {}

    def grows(repeat: int) -> bool:
        data = data_of(shortened(experiment), repeat)
        whole, half = (_bytes_by_step(strategy, data, changed) for changed in (replace, _halved))
        for step in (step for step in half if whole[step] > half[step]):
            grown[repeat] = f"{step} with {whole[step]:,} bytes, and with {half[step]:,}"
        return repeat in grown

    if always(grows, strategy):
        raise Rejected(
            f"{strategy.name} is not federated: its replies grow with the patients. The silos answer "
            f"{grown.popitem()[1]} if they have half of their rows. Send sums or weights of a fixed size."
        )


def require_separate_silos(load: Callable[[], Strategy], experiment: Experiment) -> None:
    """Reject a method that needs its silos and its server to share a module. `load` executes its file anew."""

    def outputs(own_copy: Callable[[Site], Site] = replace) -> ByTarget:
        return federate(load(), data_of(shortened(experiment), 0), lambda sites: LocalLink(map(own_copy, sites)))

    together, fault = outputs(), "predicts otherwise."
    try:
        # A GPU may not give one result twice, and then a difference shows nothing.
        if alike(together, outputs(lambda site: replace(site, strategy=load()))) or not alike(together, outputs()):
            return
    except FedbenchError as error:
        fault = f"fails: {error}"
    raise Rejected(
        f"{load().name} is not federated: something passes between its silos and its server outside fed.ask, as in a "
        f"global. Where each has its own copy of the file, it {fault}"
    )
