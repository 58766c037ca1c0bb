"""An imaging benchmark's repeats: the test set as it is under each training seed, and then bootstrap draws."""

from collections.abc import Sequence

import numpy as np

from fedbench.datasets.picai import Study
from fedbench.engine.options import Options
from fedbench.metrics.intervals import Bootstrap


def over_seeds(seeds: int) -> Bootstrap:
    if seeds == 1:
        return Bootstrap(whole=1)
    return Bootstrap(seeds, f"intervals over {seeds} training seeds, by Student's t, and a bootstrap of the patients")


def draw_patients(
    studies: Sequence[Study], repeats: Sequence[int], seed: int, seeds: int
) -> tuple[np.ndarray, np.ndarray]:
    """How often each repeat draws each patient, and each study's patient. The first `seeds` take everyone once."""
    patients, patient_of = np.unique([study.patient for study in studies], return_inverse=True)
    copies = np.ones((len(repeats), len(patients)), np.int64)
    for row, repeat in enumerate(repeats):
        if repeat >= seeds:
            drawn = np.random.default_rng([seed, repeat]).integers(len(patients), size=len(patients))
            copies[row] = np.bincount(drawn, minlength=len(patients))
    return copies, patient_of


def across_seeds(values: np.ndarray, whole: np.ndarray, options: Options) -> np.ndarray:
    """(repeats, metrics), from each seed's (seeds, repeats, metrics) and its (seeds, metrics) on the whole test set.

    Resampling a few seeds would understate their spread. So a draw is their mean, plus a sum of their deviations whose
    weights make it Student's t. All rows get the same weights, so a difference has the paired t distribution.
    """
    seeds, found = len(values), values.mean(0)
    for row, repeat in enumerate(options.repeats if seeds > 1 else ()):
        if repeat < seeds:
            found[row] = whole[repeat]
        else:
            random = np.random.default_rng([options.seed, repeat, seeds])
            weights = random.standard_normal(seeds) / np.sqrt(seeds * random.chisquare(seeds - 1))
            found[row] += weights @ (whole - whole.mean(0))
    return found
