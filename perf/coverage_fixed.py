"""How often 95% intervals on a fixed test set hold the true difference between two methods.

    python perf/coverage_fixed.py [DATASETS]

Each dataset draws new test patients, and new training seeds. No model is trained: a method is a rule that gives each
patient a noisy score, and a seed shifts how good that is. The test sets have the sizes of the boards' own.
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import expit

from fedbench.metrics.intervals import Bootstrap, over_seeds
from fedbench.metrics.lesion import Cohort
from fedbench.metrics.lesion.matching import CaseResult, Record
from fedbench.metrics.ranking import auc

REPEATS = 300


def copies(random: np.random.Generator, patients: int, seeds: int) -> np.ndarray:
    drawn = random.multinomial(patients, np.full(patients, 1 / patients), REPEATS)
    drawn[:seeds] = 1
    return drawn


def in_turn(by_seed: list[np.ndarray]) -> np.ndarray:
    return np.array(by_seed)[np.arange(REPEATS) % len(by_seed), np.arange(REPEATS)]


def mean_auc(random: np.random.Generator) -> np.ndarray:
    """Over three hospitals, each resampled within its classes, as on `heart`."""
    differences = []
    for negatives, positives in ((56, 48), (56, 33), (10, 35)):
        labels = np.repeat(np.uint8([0, 1]), (negatives, positives))
        case = random.normal(size=len(labels))
        rows = np.hstack(
            [
                random.integers(0, negatives, (REPEATS, negatives)),
                random.integers(negatives, len(labels), (REPEATS, positives)),
            ]
        )
        one, other = (gap * labels + case + random.normal(0, 0.5, len(labels)) for gap in (1.5, 1.3))
        differences.append(auc(one[rows], labels[rows]) - auc(other[rows], labels[rows]))
    return np.mean(differences, 0)


def dice(random: np.random.Generator, seeds: int, spread: float) -> np.ndarray:
    image, drawn = random.normal(size=120), copies(random, 120, seeds)

    def method(level: float) -> np.ndarray:
        shifts = random.normal(level, spread, seeds)
        return in_turn([drawn @ expit(shift + 0.6 * image + random.normal(0, 0.3, 120)) / 120 for shift in shifts])

    return method(2.0) - method(1.7)


def lesion_score(random: np.random.Generator, patients: int, seeds: int, spread: float) -> np.ndarray:
    positive, (lesion, mimic) = random.random(patients) < 0.3, random.normal(size=(2, patients))
    drawn = copies(random, patients, seeds)

    def network(level: float) -> np.ndarray:
        hit, false = expit(np.array([level + lesion, mimic - 1]) + random.normal(0, 0.7, (2, patients)))
        hit, cases = np.where(positive & (hit > 0.2), hit, 0), {}
        for index in range(patients):
            records = (Record(0, false[index], 0), Record(1, hit[index], 0.5))[: 1 + positive[index]]
            cases[f"{index:04}"] = CaseResult(records, max(hit[index], false[index]), bool(positive[index]))
        return Cohort(cases).resampled(drawn, np.arange(patients))[2]

    one, other = (in_turn([network(shift) for shift in random.normal(level, spread, seeds)]) for level in (1.2, 0.8))
    return one - other


CASES: dict[str, tuple[Bootstrap, Callable[[np.random.Generator], np.ndarray]]] = {
    "mean AUC, 238 patients at 3 hospitals": (Bootstrap(), mean_auc),
    "lesion score, 70 patients, one model": (over_seeds(1), partial(lesion_score, patients=70, seeds=1, spread=0)),
    "lesion score, 350 patients, one model": (over_seeds(1), partial(lesion_score, patients=350, seeds=1, spread=0)),
    "lesion score, 180 patients, 3 seeds": (over_seeds(3), partial(lesion_score, patients=180, seeds=3, spread=0.4)),
    "Dice, 120 images, 3 seeds that differ little": (over_seeds(3), partial(dice, seeds=3, spread=0.03)),
    "Dice, 120 images, 3 seeds that differ much": (over_seeds(3), partial(dice, seeds=3, spread=0.3)),
}

if __name__ == "__main__":
    datasets = int(sys.argv[1]) if sys.argv[1:] else 1000
    for name, (uncertainty, differences) in CASES.items():
        found = [uncertainty.interval(differences(np.random.default_rng(seed))) for seed in range(datasets)]
        truth = np.mean([one.estimate for one in found])
        print(f"{name}: {np.mean([one.low <= truth <= one.high for one in found]):.1%}", flush=True)
