"""Splits of a table in which a patient has several rows. All of them stay on one side.

Repeats are batched, so each side has the same number of rows in every repeat.
"""

import numpy as np

from fedbench.utils.errors import FedbenchError

_MOST_SHUFFLES = 100_000


def has_repeats(patients: np.ndarray) -> bool:
    return len(np.unique(patients)) < len(patients)


def in_test(silo: str, patients: np.ndarray, labels: np.ndarray, share: float, numbers: np.ndarray) -> np.ndarray:
    """A (numbers, rows) mask. A patient's stratum is the highest among their rows, and each is shared out apart."""
    _, owner, rows = np.unique(patients, return_inverse=True, return_counts=True)
    strata = np.zeros(len(rows), labels.dtype)
    np.maximum.at(strata, owner, labels)
    tested = np.zeros((len(numbers), len(rows)), bool)
    for stratum in (np.flatnonzero(strata == value) for value in np.unique(strata)):
        if len(stratum) < 2:
            continue
        wanted = _commonest_total(rows[stratum], share)
        for chosen, number in zip(tested, numbers, strict=True):
            chosen[stratum[_with_total(silo, rows[stratum], wanted, np.random.RandomState(number))]] = True
    if not tested.any():
        raise FedbenchError(f"Silo {silo!r} has {len(rows)} patients, which is too few to split.")
    return tested[:, owner]


def _commonest_total(rows: np.ndarray, share: float) -> int:
    """A number of rows near the share, which many sets of whole patients add up to."""
    random, ideal = np.random.RandomState(0), share * rows.sum()
    totals = (rows[random.permutation(len(rows))].cumsum()[:-1] for _ in range(50))
    values, counts = np.unique([total[np.abs(total - ideal).argmin()] for total in totals], return_counts=True)
    return int(values[counts.argmax()])


def _with_total(silo: str, rows: np.ndarray, wanted: int, random: np.random.RandomState) -> np.ndarray:
    for _ in range(_MOST_SHUFFLES):
        order = random.permutation(len(rows))
        totals = rows[order].cumsum()
        last = totals.searchsorted(wanted)
        if totals[last] == wanted:
            return order[: last + 1]
    raise FedbenchError(f"The patients of silo {silo!r} have too many rows each to split. Summarize each one's rows.")


def hold_out(rows: np.ndarray, patients: np.ndarray, size: int, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each repeat's `rows` split into a part to train on, and up to `size` to tune on.

    Patients are laid out in a random order. Between the sides lies a gap that no patient's rows can span.
    """
    gap = min(int(np.unique(patients, return_counts=True)[1].max()) - 1, rows.shape[1] - 2)
    spare = rows.shape[1] - gap
    size = max(size * spare // rows.shape[1], 1)
    ordered = np.empty_like(rows)
    for position, number in enumerate(numbers):
        _, owner = np.unique(patients[rows[position]], return_inverse=True)
        turn = np.random.RandomState(number).permutation(owner.max() + 1)
        ordered[position] = rows[position, np.argsort(turn[owner], kind="stable")]
    return ordered[:, : spare - size], ordered[:, -size:]
