"""Small synthetic benchmarks that several test folders use."""

import numpy as np
import torch

from fedbench import benchmarks
from fedbench.engine.arms import Member
from fedbench.engine.experiment import Draw
from fedbench.engine.local import LocalEngine
from fedbench.engine.tasks import Task
from fedbench.engine.trial_data import SplitData
from fedbench.engine.trials import Trial
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Site
from fedbench.utils.randomness import Random

SILOS = ("us2", "nl", "gb")


def small_benchmark(dataset=None, **budget):
    full = benchmarks.get("prostate-synthetic")
    dataset = full.dataset.select(*SILOS) if dataset is None else dataset
    return full.with_dataset(dataset).with_budget(**budget)


def finished(strategy, arm, experiment, repeats):
    """The trial in its first repeat, or in all if they could be batched."""
    return next(LocalEngine(experiment, None).run([Trial(strategy, arm, np.asarray(repeats))]))


def scores_of(strategy, arm, experiment, repeats, metrics):
    return Task((strategy,), (arm,)).evaluate(LocalEngine(experiment, metrics), np.asarray(repeats)).values


class OneRepeat:
    """A federation in repeat 0, with its parts laid open."""

    def __init__(self, strategy, silos=SILOS, benchmark=None, **budget):
        experiment = (benchmark or small_benchmark(**budget)).experiment(1234)
        draw, random = Draw(experiment, np.arange(1)), Random(torch.tensor(0), (1234,))
        data = SplitData(draw, random.repeat, strategy.name, None)
        self.rows = {silo: data.training(Member((silo,))) for silo in silos}
        shared = (strategy, experiment.learner, experiment.budget)
        self.sites = {silo: Site(silo, rows, *shared, random) for silo, rows in self.rows.items()}
        self.server = Server(*shared, LocalLink(self.sites.values()), random)
        self.checkpoints = list(self.server.checkpoints())
        self.weights = self.checkpoints[-1]
        self.model = self.server.setup.model(experiment.learner, strategy)

    def xy(self, *silos):
        rows = [self.rows[silo] for silo in silos or self.rows]
        return np.concatenate([part.x for part in rows]), np.concatenate([part.y for part in rows])

    def personal_logits(self, silo):
        return self.sites[silo].predictor(self.server.setup, self.weights)(self.rows[silo]).numpy()
