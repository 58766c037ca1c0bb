"""How often 95% intervals of the proper scores hold the true difference, under the published studies' protocol.

    python perf/coverage_proper.py [DATASETS [OUTCOME ...]]

Six synthetic sites keep their true models, and each dataset draws new patients. The truth is a difference's mean over
all datasets. Nothing is tuned.
"""

import sys

import numpy as np
from scipy.special import expit, softmax

from fedbench import benchmarks
from fedbench.data.base import RowIndex
from fedbench.data.tables import SiloTable
from fedbench.engine import arms
from fedbench.engine.experiment import Experiment
from fedbench.engine.local import LocalEngine
from fedbench.engine.tasks import Task
from fedbench.learners.standardized import linear_learner
from fedbench.metrics.averages import av_w
from fedbench.outcomes import Binary, Classes, Labels, Number, Survival
from fedbench.outcomes.base import Outcome
from fedbench.strategies.ridge import Mixed, Ridge

PROTOCOL = benchmarks.get("stroke")
SIZES = dict(zip("abcdef", (700, 400, 250, 150, 100, 60), strict=True))
COLUMNS = 6
OUTCOMES = (Binary(), Classes(("a", "b", "c")), Labels(("a", "b", "c")), Number(), Survival())
_TRUTH = np.random.default_rng(0)
_SHARED = _TRUTH.normal(0, 0.5, (COLUMNS, 3))
MODELS = {site: (_TRUTH.normal(-0.5, 0.5, 3), _SHARED + _TRUTH.normal(0, 0.15, _SHARED.shape)) for site in SIZES}


def targets_of(outcome: Outcome, signal: np.ndarray, random: np.random.Generator) -> np.ndarray:
    size, first = len(signal), signal[:, 0]
    if outcome.name == "binary":
        return (random.random(size) < expit(first)).astype(np.uint8)
    if outcome.name == "classes":
        return (softmax(signal, 1).cumsum(1) < random.random((size, 1))).sum(1).astype(float)
    if outcome.name == "labels":
        return np.where(random.random((size, 3)) < 0.1, np.nan, random.random((size, 3)) < expit(signal))
    if outcome.name == "number":
        return first + random.standard_t(5, size)
    event, censoring = random.exponential(np.exp(-first)), random.exponential(2, size)
    return np.column_stack([np.minimum(event, censoring), event <= censoring, np.zeros(size)])


def scores(outcome: Outcome, seed: int) -> dict[str, np.ndarray]:
    """Each arm's mean over patients, in each repeat."""
    random, sites, repeats = np.random.default_rng(seed), list(SIZES), np.arange(PROTOCOL.repeats)
    tables = {site: random.normal(size=(size, COLUMNS)) for site, size in SIZES.items()}
    targets = {
        site: targets_of(outcome, level + tables[site] @ slopes, random) for site, (level, slopes) in MODELS.items()
    }
    learner = linear_learner(COLUMNS, outcome)
    silos = {site: SiloTable(tables[site], own, RowIndex(outcome.strata(own))) for site, own in targets.items()}
    experiment = Experiment(silos, learner, PROTOCOL.design, PROTOCOL.budget, seed, outcome)
    tasks = {
        "local": Task((Ridge(),), tuple(map(arms.local, sites))),
        "centralized": Task((Ridge(),), (arms.centralized(sites),)),
        "mixed": Task((Mixed(),), (arms.federated(sites),)),
    }
    engine, patients = LocalEngine(experiment, [outcome.criterion]), np.array(list(SIZES.values()))
    return {name: av_w(task.evaluate(engine, repeats).values[..., 0], patients) for name, task in tasks.items()}


if __name__ == "__main__":
    datasets = int(sys.argv[1]) if sys.argv[1:] else 300
    print(f"{datasets} synthetic datasets of {PROTOCOL.repeats} repeats")
    for outcome in (one for one in OUTCOMES if one.name in sys.argv[2:] or not sys.argv[2:]):
        results, shares = [scores(outcome, seed) for seed in range(1, datasets + 1)], []
        for one, other in (("centralized", "local"), ("mixed", "local"), ("mixed", "centralized")):
            differences = np.array([result[one] - result[other] for result in results])
            intervals = map(PROTOCOL.uncertainty.interval, differences)
            covered = np.mean([found.low <= differences.mean() <= found.high for found in intervals])
            shares.append(f"{one} − {other} {covered:.1%}")
        print(f"{outcome.name}, {outcome.criterion}: {', '.join(shares)}", flush=True)
