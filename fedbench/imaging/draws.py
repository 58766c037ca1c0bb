"""An imaging benchmark's repeats: the test set as it is under each training seed, and then bootstrap draws."""

from collections.abc import Sequence

import numpy as np

from fedbench.datasets.picai import Study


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
