"""Whether claimed scores agree with those of a rerun, which may be on a processor that rounds otherwise."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from fedbench.engine.benchmark import ARITHMETIC, Benchmark
from fedbench.engine.scores import OPTIONAL_SERIES, Scores, Series
from fedbench.leaderboard.protocol import Rejected
from fedbench.metrics.averages import mean_of_defined
from fedbench.metrics.metric import Metric
from fedbench.progress import log
from fedbench.running.manifest import Manifest

# Entries are stored in single precision.
TOLERANCE = 1e-6
LOOSE = 0.05
"""For a network in float32, whose training magnifies the rounding."""
UNSTABLE = 0.03
"""Over the root of the repeats compared: how far unstable repeats may raise an entry's mean."""


def slack_for(claimed: Manifest, found: Manifest, metrics: Sequence[str]) -> dict[str, float]:
    """By metric, where a score cannot be expected to agree to `TOLERANCE`."""
    if ARITHMETIC in found.details and claimed.details.get(ARITHMETIC) != found.details[ARITHMETIC]:
        log.warning("This machine rounds otherwise than the run's did, so scores need agree only to %g.", LOOSE)
        # A metric of one class, at one silo, rests on few pixels or patients.
        return dict.fromkeys(metrics, 3 * LOOSE) | {metrics[0]: LOOSE}
    return {}


def require_agreement(
    claimed: Scores,
    found: Scores,
    repeats: Sequence[int],
    benchmark: Benchmark,
    slack: Mapping[str, float],
    nudges: Iterable[Callable[[Sequence[int]], Scores]] = (),
) -> None:
    """`found` has these `repeats`. Each of `nudges` runs some again, with other last digits in the learning rate.

    Where that moves a score, training is so unstable that no two processors agree on it. Such repeats are compared only
    by their mean.
    """
    found = found.only([series for series in found.values if series in claimed.values or series not in OPTIONAL_SERIES])
    if odd := set(claimed.values) ^ set(found.values):
        raise Rejected(f"These scores are missing, or should not be there: {', '.join(map(' '.join, sorted(odd)))}.")
    claimed = _rows(claimed.arranged(found.silos, claimed.metrics), list(repeats))
    if not (faults := _differences(claimed, found, benchmark, slack)):
        return
    unexplained, finest = dict(faults), dict.fromkeys(found.metrics, TOLERANCE / 100)
    for attempt, nudged in enumerate(nudges):
        rows = sorted({row for _, row in unexplained})
        if not rows or (attempt and len(rows) > max(len(repeats) // 4, 3)):
            break
        moved = _differences(_rows(found, rows), nudged([repeats[row] for row in rows]), benchmark, finest, exact=True)
        for series, position in moved:
            unexplained.pop((series, rows[position]), None)
    flattered = {series for series, _ in faults if _is_flattered(claimed, found, series, benchmark)}
    for (series, row), fault in (unexplained or faults).items():
        if unexplained or series in flattered:
            raise Rejected(f"A score differs when computed again: {fault.replace('<repeat>', str(repeats[row]))}.")
    unstable = len({row for _, row in faults})
    log.warning("Training is unstable under rounding in %d repeats, so only their mean was compared.", unstable)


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
    room = slack or TOLERANCE
    apart = ~np.isclose(stated, true, rtol=room, atol=0 if metric.scale == "units" else room, equal_nan=True)
    if metric.by_median and not exact:
        # A calibration figure far from any sensible value is one tiny number over another.
        apart &= ~(np.minimum(np.abs(stated), np.abs(true)) > 20)
    return apart


def _is_flattered(claimed: Scores, found: Scores, series: Series, benchmark: Benchmark) -> bool:
    metric = benchmark.outcome.metric(name := benchmark.metrics[0])
    stated, true = (float(mean_of_defined(scores.of(series, name).ravel())) for scores in (claimed, found))
    unit = abs(true) if metric.scale == "units" else 1.0
    return not metric.sign * (stated - true) <= unit * UNSTABLE / math.sqrt(found.repeats)
