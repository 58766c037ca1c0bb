"""How well a model predicts one site's patients, in figures that may leave the site.

Classes and labels are judged one at a time, each as a binary outcome.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit, logsumexp

from fedbench.final import benefit
from fedbench.final.benefit import THRESHOLDS, TimedRisks
from fedbench.final.life_table import patient_shares
from fedbench.final.likelihood import WITH_EVENTS, Derivatives, Likelihood
from fedbench.final.plan import has_intercept
from fedbench.outcomes import Binary, Classes, Labels, Survival
from fedbench.outcomes.base import Outcome
from fedbench.small_cells import Rules, patients_in

GROUPS, LEAST_IN_GROUP = 10, 5
RESAMPLES = 200
# A bootstrap sample of a large site has about this many patients of the rarer outcome.
_RESAMPLED_EVENTS = 2000
_MOST_STEPS = 20
_NO_GROUPS, _NO_BENEFITS = np.zeros((0, 4)), np.full(len(THRESHOLDS), np.nan)
_DISCRIMINATION = {"binary": "auc", "number": "r2", "survival": "c_index"}


class Performance(NamedTuple):
    """The performance of one output. What is undefined, or withheld for a small cell, is NaN."""

    patients: float
    events: float
    loss: float
    null_loss: float
    """Summed, like `loss`: that of a model which gives all this site's patients the same output."""
    discrimination: float
    discrimination_se: float
    slope: float
    slope_se: float
    intercept: float
    intercept_se: float
    groups: np.ndarray
    """(groups, 4): the patients, the predicted and the observed value, and the latter's standard error.

    For survival, the values are risks by the study's horizon.
    """
    benefits: np.ndarray = _NO_BENEFITS
    """The net benefit at each of the `THRESHOLDS`, where the prediction is a risk."""

    def packed(self) -> np.ndarray:
        padded = np.pad(self.groups, ((0, GROUPS - len(self.groups)), (0, 0)))
        return np.concatenate([self[:-2], padded.ravel(), self.benefits])

    @staticmethod
    def unpacked(numbers: np.ndarray) -> "Performance":
        figures, padded, benefits = np.split(numbers, [-4 * GROUPS - len(THRESHOLDS), -len(THRESHOLDS)])
        groups = padded.reshape(GROUPS, 4)
        return Performance._make([*figures.tolist(), groups[groups[:, 0] > 0], benefits])


def labels(outcome: Outcome) -> list[str]:
    """Return the name of each number in a packed `Performance`."""
    figures = ["rows", "events", "loss", "loss without the model"]
    for name in (discrimination_of(outcome), "calibration slope", "calibration intercept"):
        figures += [name, f"{name}'s standard error"]
    parts = ("rows", "predicted", "observed", "standard error")
    figures += [f"group {number}: {part}" for number in range(1, GROUPS + 1) for part in parts]
    return figures + [f"net benefit at {100 * threshold:.3g}%" for threshold in THRESHOLDS]


def output_names(outcome: Outcome) -> tuple[str, ...]:
    numbered = tuple(map(str, range(outcome.outputs))) if outcome.shape else ("",)
    return getattr(outcome, "classes", None) or getattr(outcome, "labels", numbered)


def judged_as(outcome: Outcome) -> Outcome:
    return Binary() if isinstance(outcome, WITH_EVENTS) else outcome


def discrimination_of(outcome: Outcome) -> str:
    """Return the metric by which a report judges how well a model tells patients apart."""
    return _DISCRIMINATION.get(judged_as(outcome).name) or next(iter(outcome.metrics))


def each_output(outcome: Outcome, outputs: np.ndarray, targets: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each output and its targets under `judged_as`, for the patients whose target is known."""
    for position in range(outcome.outputs):
        if not isinstance(outcome, Classes | Labels):
            yield outputs, targets
        elif isinstance(outcome, Classes):
            rest = logsumexp(np.delete(outputs, position, 1), 1) if len(outputs) else 0.0
            yield outputs[:, position] - rest, (targets == position).astype(np.uint8)
        else:
            known = ~np.isnan(targets[:, position])
            yield outputs[known, position], targets[known, position].astype(np.uint8)


def totals(outcome: Outcome, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return (outputs, 4): the rows, the events, the loss and the null loss."""
    return np.array([_totals(judged_as(outcome), *one) for one in each_output(outcome, outputs, targets)])


@np.errstate(all="ignore")
def _totals(outcome: Outcome, outputs: np.ndarray, targets: np.ndarray) -> tuple[float, ...]:
    if not len(targets):
        return (0.0,) * 4

    def loss(at: np.ndarray) -> float:
        if isinstance(outcome, Survival):
            return len(at) * outcome.metric("partial_loss").compute(at[None], targets[None])[0]
        # A diverged model's loss must still be a number that can be sent.
        return min(1e30, float(outcome.loss(torch.tensor(at), torch.tensor(targets).double())))

    events, flat = Likelihood.of(outcome, targets).observed[:, 0].sum(), outcome.base_rate(targets[None])
    flat = np.repeat(np.nan_to_num(flat, neginf=-30.0, posinf=30.0), len(targets), 0)
    return len(targets), 0.0 if outcome.in_units else events, loss(outputs), loss(flat)


def evaluate(
    outcome: Outcome,
    outputs: np.ndarray,
    targets: np.ndarray,
    rules: Rules,
    patients: np.ndarray | None = None,
    timed: TimedRisks | None = None,
    exact: bool = False,
) -> np.ndarray:
    """Return a packed `Performance` for each output. `patients` has each row's, if some patient has several.

    Survival has calibration groups only with `timed`. Unless it is `exact`, net benefit is estimated from the groups.
    """
    patients, kind = np.arange(len(targets)) if patients is None else patients, judged_as(outcome)
    known = ~np.isnan(targets.T) if isinstance(outcome, Labels) else np.ones((outcome.outputs, len(targets)), bool)
    each = zip(each_output(outcome, outputs, targets), known, strict=True)
    return np.array([_of_one(kind, *pair, patients[rows], rules, timed, exact).packed() for pair, rows in each])


def without_level(packed: np.ndarray) -> np.ndarray:
    """Return packed performances without the figures from which the mean prediction follows."""
    names = ("loss", "discrimination", "discrimination_se", "intercept", "intercept_se")
    hidden: dict[str, Any] = dict.fromkeys(names, np.nan)
    return np.array([Performance.unpacked(one)._replace(**hidden, groups=_NO_GROUPS).packed() for one in packed])


def without_events(own: Performance) -> Performance:
    """Return it without all that gives the number of events. An exact AUC is a fraction of their pairs."""
    hidden = dict.fromkeys(("events", "loss", "null_loss"), np.nan) | {"discrimination": round(own.discrimination, 3)}
    return own._replace(**hidden, groups=_NO_GROUPS, benefits=_NO_BENEFITS)


def without_groups(packed: np.ndarray) -> np.ndarray:
    """Return packed performances without calibration groups, and without the net benefit that rests on those."""
    return np.array(
        [Performance.unpacked(one)._replace(groups=_NO_GROUPS, benefits=_NO_BENEFITS).packed() for one in packed]
    )


@np.errstate(all="ignore")
def _of_one(
    outcome: Outcome,
    outputs: np.ndarray,
    targets: np.ndarray,
    patients: np.ndarray,
    rules: Rules,
    timed: TimedRisks | None,
    exact: bool,
) -> Performance:
    _, patients, sizes = np.unique(patients, return_inverse=True, return_counts=True)
    least, likelihood = max(LEAST_IN_GROUP, rules.min_count), Likelihood.of(outcome, targets)
    events = (likelihood.observed[:, :1] != 0) & (not outcome.in_units)
    sides = np.column_stack([events, ~events & isinstance(outcome, Binary)])
    if len(sizes) < (least if rules.min_count > 1 else 1) or rules.is_small(patients_in(sides, patients)).any():
        return Performance._make([len(targets), *[np.nan] * 9, _NO_GROUPS, _NO_BENEFITS])
    clusters = patients if len(sizes) < len(targets) else None
    figures = [*_totals(outcome, outputs, targets), *discrimination(outcome, outputs, targets, clusters, RESAMPLES)]
    if outcome.shape:
        return Performance._make([*figures, *[np.nan] * 4, _NO_GROUPS, _NO_BENEFITS])
    if isinstance(outcome, Survival):
        groups = groups_by_a_time(timed, least) if timed else _NO_GROUPS
    else:
        groups = calibration_groups(outcome, outputs, targets, least, 1 / sizes[patients])
    if len(groups) < (1 if exact else benefit.FEWEST_GROUPS) or not isinstance(outcome, Binary | Survival):
        benefits = _NO_BENEFITS
    elif not exact:
        benefits = benefit.net_benefit_of_groups(groups)
    else:
        benefits = benefit.net_benefit_by_a_time(timed) if timed else benefit.net_benefit(expit(outputs), targets)
    return Performance._make([*figures, *_calibration_line(likelihood, outputs, clusters), groups, benefits])


def discrimination(
    outcome: Outcome,
    outputs: np.ndarray,
    targets: np.ndarray,
    patients: np.ndarray | None,
    resamples: int,
    most_events: int = _RESAMPLED_EVENTS,
) -> tuple[float, float]:
    """Return the estimate, with the standard error of a bootstrap over patients, who are numbered from 0.

    Where patients are many, a sample has m of the n, and its variance is scaled by m / n (Bickel et al. 1997).
    """
    compute, random = outcome.metric(discrimination_of(outcome)).compute, np.random.RandomState(0)
    count = len(targets) if patients is None else patients.max() + 1
    share = (Likelihood.of(outcome, targets).observed != 0).mean()
    rarer = min(share, 1 - share) if isinstance(outcome, Binary) else share
    size = count if rarer * count <= most_events else round(most_events / rarer)
    if patients is None:
        samples = (random.randint(count, size=(10, size)) for _ in range(resamples // 10))
    else:
        times = (np.bincount(random.randint(count, size=size), minlength=count) for _ in range(resamples))
        samples = (np.repeat(np.arange(len(targets)), each[patients])[None] for each in times)
    draws = np.concatenate([compute(outputs[at], targets[at]) for at in samples])
    draws = draws[np.isfinite(draws)]
    estimate = compute(np.ascontiguousarray(outputs[None]), np.ascontiguousarray(targets[None]))[0]
    return estimate, draws.std(ddof=1) * np.sqrt(size / count) if len(draws) > resamples / 2 else np.nan


def _calibration_line(likelihood: Likelihood, outputs: np.ndarray, patients: np.ndarray | None) -> list[float]:
    """Return the slope and its standard error, and then the intercept's, which is fitted with the slope held at 1."""
    outcome, x, slope = likelihood.outcome, (outputs - outputs.mean())[None, :, None], np.zeros((1, 1, 1))

    def error(found: Derivatives, variance: np.ndarray, fitted: int) -> float:
        noise = 2 * found.loss[0] / (len(outputs) - fitted) if outcome.in_units and patients is None else 1.0
        return np.sqrt(noise * variance.item())

    line = [np.nan] * 4
    # The slope of predictions that separate the outcomes never settles.
    for _ in range(_MOST_STEPS * bool(np.ptp(outputs) and likelihood.used.any())):
        found = likelihood.derivatives(x, slope, patients)
        slope = slope - (step := found.gradient / found.hessian)
        if not abs(step) > 1e-8 * (1 + abs(slope)):
            variance = 1 / found.hessian if patients is None else found.meat / found.hessian**2
            line[:2] = slope.item(), error(found, variance, 2)
            break
    if has_intercept(outcome) and likelihood.used.any():
        found = likelihood.derivatives(x, np.ones((1, 1, 1)), patients)
        line[2:] = found.intercepts.item() - outputs.mean(), error(found, found.variance, 1)
    return line


def expected_targets(outcome: Outcome, outputs: np.ndarray) -> np.ndarray | None:
    """Return the mean target for each output, such as a risk or a count, if the loss has the canonical link.

    The loss's gradient is then the mean less the target, whatever the target.
    """
    if isinstance(outcome, Binary):
        return expit(outputs)
    if outcome.shift_free or len(outcome.columns) != outcome.outputs:
        return None
    at = torch.tensor(outputs).double()
    means = [outcome.gradient(at, torch.full_like(at, target)).numpy() + target for target in (0, 1)]
    return means[0] if np.allclose(*means) else None


def merged(counts: np.ndarray, least: Sequence[float]) -> list[slice]:
    """Joins neighbouring rows of `counts` until each run has `least` in every column. Leftovers join the last run.

    Hiding a small group would not do, because the total gives it away.
    """
    ends, totals = [0], np.concatenate([np.zeros((1, counts.shape[1])), counts.cumsum(0)]).T
    while ends[-1] <= len(counts):
        reached = (np.searchsorted(own, own[ends[-1]] + one - 1e-9) for own, one in zip(totals, least, strict=True))
        ends.append(int(max(*reached, ends[-1] + 1)))
    ends = ends[1:-1]
    ends[-1:] = [len(counts)]
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def calibration_groups(
    outcome: Outcome, outputs: np.ndarray, targets: np.ndarray, least: int, shares: np.ndarray | None = None
) -> np.ndarray:
    """Patients in the order of their predictions. Each group has `least` with the event, and `least` without.

    For survival, both values are a group's events over those that the site's overall hazard would give it. A row
    counts as its share of its patient's rows.
    """
    shares, is_survival = np.ones(len(outputs)) if shares is None else shares, isinstance(outcome, Survival)
    order, events = np.argsort(outputs, kind="stable"), Likelihood.of(outcome, targets).observed[:, 0]
    exposure, predicted = np.ones(len(order)), expected_targets(outcome, outputs)
    if is_survival:
        exposure, predicted = (
            outcome.slopes(torch.tensor(one), torch.tensor(targets))[1].numpy() for one in (0 * outputs, outputs)
        )
    if predicted is None:
        return np.zeros((0, 4))
    sides = [] if outcome.in_units else [events != 0, events == 0][: 1 + isinstance(outcome, Binary)]
    counts = (np.column_stack([*sides, np.ones(len(order))]) * shares[:, None])[order]
    rows = []
    for run in merged(counts, [least] * len(sides) + [max(least, shares.sum() / GROUPS)]):
        own, total = events[order[run]], exposure[order[run]].sum()
        variance = own.sum() if is_survival else len(own) * own.var()
        rows.append((len(own), predicted[order[run]].sum() / total, own.sum() / total, np.sqrt(variance) / total))
    return np.array(rows)


def groups_by_a_time(timed: TimedRisks, least: int) -> np.ndarray:
    """Return calibration groups with Kaplan-Meier risks. Each has `least` events by the horizon, and `least` without.

    A deployed site rounds those risks, whose further digits would tell how many were censored before the horizon.
    """
    times, position = timed.times, timed.times.grid.position
    early, rows = times.events & (times.places <= position), np.flatnonzero(times.places >= 0)
    free, shares = ~early & (times.places >= position), patient_shares(times.patients, len(early))
    order = rows[np.argsort(timed.risks[rows], kind="stable")]
    counts = (np.column_stack([early, free, np.ones(len(early))]) * shares[:, None])[order]
    if not counts[:, 1].any():
        return _NO_GROUPS
    groups = []
    for run in merged(counts, [least, least, max(least, counts[:, 2].sum() / GROUPS)]):
        observed = times.table(own := order[run]).risk
        rounded = observed if times.least == 1 else [float(f"{one:.2g}") for one in observed]
        groups.append((len(own), timed.risks[own].mean(), *rounded))
    return np.array(groups)
