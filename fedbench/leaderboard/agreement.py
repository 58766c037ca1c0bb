"""Whether claimed scores agree with those of a rerun, which may be on a processor that rounds otherwise."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from fedbench.engine.benchmark import Benchmark
from fedbench.engine.scores import OPTIONAL_SERIES, Scores, Series
from fedbench.leaderboard.protocol import Rejected
from fedbench.metrics.averages import mean_of_defined
from fedbench.metrics.metric import Metric
from fedbench.progress import log

# Entries are stored in single precision.
TOLERANCE = 1e-6
LOOSE = 0.05
"""The slack of a network in float32, whose training magnifies the rounding."""
UNSTABLE = 0.03
"""How far unstable training may raise an entry's mean. On tables, it is divided by the root of the repeats compared."""


def require_agreement(
    claimed: Scores,
    found: Scores,
    repeats: Sequence[int],
    benchmark: Benchmark,
    nudges: Iterable[Callable[[Sequence[int]], Scores]] = (),
    *,
    loose: bool = False,
) -> bool:
    """Reject scores that differ, and return whether they agree exactly. `found` has these `repeats`.

    Approximate agreement passes if the scores are `loose`, as a network's are. It also passes in repeats that one of
    `nudges` moves. Each runs some repeats with other last digits in the learning rate, as another processor might.
    """
    found = found.only([series for series in found.values if series in claimed.values or series not in OPTIONAL_SERIES])
    if odd := set(claimed.values) ^ set(found.values):
        raise Rejected(f"These scores are missing, or should not be there: {', '.join(map(' '.join, sorted(odd)))}.")
    if sorted(claimed.silos) != sorted(found.silos) or not set(claimed.metrics) <= set(found.metrics):
        raise Rejected("The rerun scored other silos or metrics than the run did.")
    claimed = _rows(claimed.arranged(found.silos, claimed.metrics), list(repeats))
    if not (faults := _differences(claimed, found, benchmark, {})):
        return True
    # A metric of one class, at one silo, rests on few pixels or patients.
    slack = dict.fromkeys(benchmark.metrics, 3 * LOOSE) | {benchmark.metrics[0]: LOOSE}
    unexplained = _differences(claimed, found, benchmark, slack) if loose else dict(faults)
    finest = dict.fromkeys(found.metrics, TOLERANCE / 100)
    for attempt, nudged in enumerate(nudges):
        rows = sorted({row for _, row in unexplained})
        if not rows or (attempt and len(rows) > max(len(repeats) // 4, 3)):
            break
        moved = _differences(_rows(found, rows), nudged([repeats[row] for row in rows]), benchmark, finest, exact=True)
        for series, position in moved:
            unexplained.pop((series, rows[position]), None)
    # A network's repeats are draws of one training's test patients, so their errors do not average out.
    allowed = UNSTABLE if loose else UNSTABLE / math.sqrt(len(repeats))
    flattered = {series for series, _ in faults if _is_flattered(claimed, found, series, benchmark, allowed)}
    for (series, row), fault in (unexplained or faults).items():
        if unexplained or series in flattered:
            raise Rejected(f"A score differs when computed again: {fault.replace('<repeat>', str(repeats[row]))}.")
    log.warning("In %d repeats, scores agree only as far as unstable training allows.", len({row for _, row in faults}))
    return False


def _rows(scores: Scores, rows: list[int]) -> Scores:
    return Scores(scores.silos, scores.metrics, {key: own[rows] for key, own in scores.values.items()}, scores.reasons)


def _differences(
    claimed: Scores, found: Scores, benchmark: Benchmark, slack: Mapping[str, float], exact: bool = False
) -> dict[tuple[Series, int], str]:
    """The first in each series and row that has any."""
    faults: dict[tuple[Series, int], str] = {}
    for series in claimed.values:
        for name in claimed.metrics:
            stated, true = claimed.of(series, name), found.of(series, name)
            for row, silo in np.argwhere(_apart(stated, true, benchmark.outcome.metric(name), slack.get(name), exact)):
                where = f"{name} of {' '.join(series)} at {found.silos[silo]} in repeat <repeat>"
                faults.setdefault(
                    (series, row), f"{where} is given as {stated[row, silo]:.7g}, and is {true[row, silo]:.7g}"
                )
    return faults


def _apart(stated: np.ndarray, true: np.ndarray, metric: Metric, slack: float | None, exact: bool) -> np.ndarray:
    # Absolute up to 1, and relative beyond. A score in the outcome's units has no natural size.
    unit = np.abs(true) if metric.scale == "units" else np.maximum(np.abs(true), 1)
    with np.errstate(invalid="ignore"):
        close = (np.abs(stated - true) <= (slack or TOLERANCE) * unit) & np.isfinite(true)
    apart = ~(close | (stated == true) | (np.isnan(stated) & np.isnan(true)))
    if metric.by_median and not exact:
        # A calibration figure far from any sensible value is one tiny number over another.
        apart &= ~(np.minimum(np.abs(stated), np.abs(true)) > 20)
    return apart


def _is_flattered(claimed: Scores, found: Scores, series: Series, benchmark: Benchmark, allowed: float) -> bool:
    metric = benchmark.outcome.metric(name := benchmark.metrics[0])
    stated, true = (float(mean_of_defined(scores.of(series, name).ravel())) for scores in (claimed, found))
    unit = abs(true) if metric.scale == "units" else 1.0
    return not metric.sign * (stated - true) <= unit * allowed
