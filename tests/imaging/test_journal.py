import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedbench import strategies
from fedbench.core import Budget, Learner
from fedbench.runtimes import journal
from fedbench.runtimes.journal import JournalLink
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Site
from fedbench.runtimes.store import Store
from fedbench.utils.errors import FedbenchError
from fedbench.utils.randomness import Random

RANDOM, BUDGET = Random(torch.tensor(0), (1,)), Budget(rounds=3, steps=1, rate=0.1)


@dataclass
class Toy(Learner):
    """A learner and its model in one: noisy descent with momentum, which can be made to die in its nth training."""

    dies_at: int | None = None
    trainings: list = field(default_factory=list)
    head = torch.zeros(4, dtype=torch.bool)

    def model(self, strategy, survey, patients):
        return self

    def initial_weights(self, random):
        return random.normal(4)

    def train(self, weights, rows, training):
        if len(self.trainings) == self.dies_at:
            raise KeyboardInterrupt
        self.trainings.append(training.round)
        gradient = weights - len(rows) + training.random.normal(4)
        gradient = training.adjust(weights, gradient) if training.adjust else gradient
        training.memory["momentum"] = 0.9 * training.memory.get("momentum", 0) + gradient
        return weights - training.rate * training.memory["momentum"]


def run(strategy, learner, folder=None, names=("a", "../b"), random=RANDOM):
    sites = [Site(name, range(size), strategy, learner, BUDGET, RANDOM) for size, name in enumerate(names, 1)]
    link = JournalLink(sites, Store(folder)) if folder else LocalLink(sites)
    return Server(strategy, learner, BUDGET, link, random).run()


@given(st.sampled_from(["fedavg", "scaffold", "fedadam", "cyclic"]), st.integers(0, 5))
def test_a_run_killed_anywhere_ends_the_same_and_repeats_no_work(name, dies_at):
    strategy, resumed = strategies.built_in(name)(), Toy()
    with tempfile.TemporaryDirectory() as folder:
        with pytest.raises(KeyboardInterrupt):
            run(strategy, Toy(dies_at), Path(folder))
        assert torch.equal(run(strategy, resumed, Path(folder)), run(strategy, Toy()))
    assert len(resumed.trainings) == 6 - dies_at


def test_replies_to_other_requests_are_never_served(tmp_path):
    run(strategies.FedAvg(), Toy(), tmp_path)
    with pytest.raises(FedbenchError, match="cannot resume"):
        run(strategies.FedAvg(), Toy(), tmp_path, random=RANDOM.about("other weights"))


def test_the_server_holds_no_more_replies_for_more_silos(tmp_path, monkeypatch):
    alive, load = weakref.WeakSet(), journal.as_reply

    def most_at_once(silos):
        counts = []

        def counted(stored):
            alive.add(reply := load(stored))
            counts.append(len(alive))
            return reply

        monkeypatch.setattr(journal, "as_reply", counted)
        run(strategies.FedAvg(), Toy(), tmp_path / str(silos), names=list(map(str, range(silos))))
        return max(counts)

    assert most_at_once(12) == most_at_once(2) <= 2
