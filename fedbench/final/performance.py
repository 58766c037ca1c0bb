"""How well a model predicts one site's patients, in figures that may leave the site.

Classes and labels are judged one at a time, each as a binary outcome.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit, logsumexp

from fedbench.learners.objective import Objective
from fedbench.metrics import calibration
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary
from fedbench.outcomes.survival import EVENT
from fedbench.small_cells import Rules, patients_in

GROUPS, LEAST_IN_GROUP = 10, 5
RESAMPLES = 200
DISCRIMINATION = {"binary": "auc", "number": "r2", "survival": "c_index"}


class Performance(NamedTuple):
    """Of one output. What is undefined, or withheld for a small cell, is NaN."""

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
    """(groups, 4): the patients, the predicted and the observed value, and the latter's standard error."""

    def packed(self) -> np.ndarray:
        padded = np.pad(self.groups, ((0, GROUPS - len(self.groups)), (0, 0)))
        return np.concatenate([self[:-1], padded.ravel()])

    @staticmethod
    def unpacked(numbers: np.ndarray) -> "Performance":
        groups = numbers[-4 * GROUPS :].reshape(GROUPS, 4)
        return Performance._make([*numbers[: -4 * GROUPS].tolist(), groups[groups[:, 0] > 0]])


def labels(outcome: Outcome) -> list[str]:
    """Return the name of each number in a packed `Performance`."""
    figures = ["rows", "events", "loss", "loss without the model"]
    for name in (DISCRIMINATION[judged_as(outcome).name], "calibration slope", "calibration intercept"):
        figures += [name, f"{name}'s standard error"]
    parts = ("rows", "predicted", "observed", "standard error")
    return figures + [f"group {number}: {part}" for number in range(1, GROUPS + 1) for part in parts]


def output_names(outcome: Outcome) -> tuple[str, ...]:
    return getattr(outcome, "classes", None) or getattr(outcome, "labels", ("",))


def judged_as(outcome: Outcome) -> Outcome:
    return Binary() if outcome.shape else outcome


def each_output(outcome: Outcome, outputs: np.ndarray, targets: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Its outputs and targets under `judged_as`, for the patients whose target is known."""
    if not outcome.shape:
        yield outputs, targets
    for position in range(outcome.outputs if outcome.shape else 0):
        if outcome.name == "classes":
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
        if outcome.name == "survival":
            return len(at) * outcome.metric("partial_loss").compute(at[None], targets[None])[0]
        # A diverged model's loss must still be a number that can be sent.
        return min(1e30, float(outcome.loss(torch.tensor(at), torch.tensor(targets).double())))

    events = 0.0 if outcome.name == "number" else _events(outcome, targets).sum()
    return len(targets), events, loss(outputs), loss(np.full(len(targets), outcome.base_rate(targets[None])[0]))


def evaluate(
    outcome: Outcome, outputs: np.ndarray, targets: np.ndarray, rules: Rules, patients: np.ndarray | None = None
) -> np.ndarray:
    """Return a packed `Performance` for each output. `patients` has each row's, if some patient has several."""
    patients, kind = np.arange(len(targets)) if patients is None else patients, judged_as(outcome)
    known = ~np.isnan(targets.T) if outcome.name == "labels" else np.ones((outcome.outputs, len(targets)), bool)
    each = zip(each_output(outcome, outputs, targets), known, strict=True)
    return np.array([_of_one(kind, *pair, patients[rows], rules).packed() for pair, rows in each])


def without_level(packed: np.ndarray) -> np.ndarray:
    """Return packed performances without the figures from which the mean prediction follows."""
    hidden = dict.fromkeys(("loss", "discrimination", "discrimination_se", "intercept", "intercept_se"), np.nan)
    return np.array([Performance.unpacked(one)._replace(**hidden, groups=np.zeros((0, 4))).packed() for one in packed])


@np.errstate(all="ignore")
def _of_one(
    outcome: Outcome, outputs: np.ndarray, targets: np.ndarray, patients: np.ndarray, rules: Rules
) -> Performance:
    _, patients, sizes = np.unique(patients, return_inverse=True, return_counts=True)
    least, events = max(LEAST_IN_GROUP, rules.min_count), _events(outcome, targets)
    sides = np.column_stack([events > 0, events == 0])[:, : {"number": 0, "survival": 1}.get(outcome.name, 2)]
    if len(sizes) < (least if rules.min_count > 1 else 1) or rules.is_small(patients_in(sides, patients)).any():
        return Performance._make([len(targets), *[np.nan] * 9, np.zeros((0, 4))])
    line = {"binary": _logistic_line, "number": _straight_line, "survival": _cox_line}[outcome.name]
    rows, count, *losses = _totals(outcome, outputs, targets)
    figures = [*_discrimination(outcome, outputs, targets), *line(outcome, outputs, targets)]
    if len(sizes) < len(targets):
        figures[1::2] = _errors_by_patient(outcome, outputs, targets, patients, line)
    groups = calibration_groups(outcome, outputs, targets, least, 1 / sizes[patients])
    return Performance._make([rows, np.nan if outcome.name == "number" else count, *losses, *figures, groups])


def _errors_by_patient(
    outcome: Outcome, outputs: np.ndarray, targets: np.ndarray, patients: np.ndarray, line: Callable[..., Any]
) -> np.ndarray:
    """Return the standard errors of discrimination, slope and intercept, by a bootstrap that keeps patients whole."""
    compute, random = outcome.metric(DISCRIMINATION[outcome.name]).compute, np.random.RandomState(0)
    count, draws = patients.max() + 1, []
    for _ in range(RESAMPLES):
        rows = np.repeat(
            np.arange(len(patients)), np.bincount(random.randint(count, size=count), minlength=count)[patients]
        )
        own, truth = outputs[rows], targets[rows]
        draws.append([compute(own[None], truth[None])[0], *line(outcome, own, truth)[::2]])
    finite = (one[np.isfinite(one)] for one in np.transpose(draws))
    return np.array([one.std(ddof=1) if len(one) > RESAMPLES / 2 else np.nan for one in finite])


def _events(outcome: Outcome, targets: np.ndarray) -> np.ndarray:
    return (targets[:, EVENT] if outcome.name == "survival" else targets).astype(float)


def _discrimination(outcome: Outcome, outputs: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """With the standard error of a bootstrap over rows."""
    compute, random = outcome.metric(DISCRIMINATION[outcome.name]).compute, np.random.RandomState(0)
    resamples = (random.randint(len(targets), size=(10, len(targets))) for _ in range(RESAMPLES // 10))
    draws = np.concatenate([compute(outputs[rows], targets[rows]) for rows in resamples])
    draws = draws[np.isfinite(draws)]
    estimate = compute(np.ascontiguousarray(outputs[None]), np.ascontiguousarray(targets[None]))[0]
    return estimate, draws.std(ddof=1) if len(draws) > RESAMPLES / 2 else np.nan


def _slope_error(outputs: np.ndarray, weights: np.ndarray) -> float:
    return (weights @ (outputs - weights @ outputs / weights.sum()) ** 2) ** -0.5


def _logistic_line(outcome: Outcome, outputs: np.ndarray, targets: np.ndarray) -> tuple[float, ...]:
    """The intercept is fitted with the slope held at 1."""

    def intercept_of(logits: np.ndarray) -> tuple[float, np.ndarray]:
        intercept = calibration.calibration_intercept(logits[None].copy(), targets[None].copy())[0]
        return intercept, expit(intercept + logits) * expit(-intercept - logits)

    slope = calibration.calibration_slope(outputs[None].copy(), targets[None].copy())[0]
    intercept, weights = intercept_of(outputs)
    error = _slope_error(outputs, intercept_of(slope * outputs)[1]) if np.isfinite(slope) else np.nan
    return slope, error, intercept, weights.sum() ** -0.5


def _straight_line(outcome: Outcome, outputs: np.ndarray, targets: np.ndarray) -> tuple[float, ...]:
    centred, errors, count = outputs - outputs.mean(), targets - outputs, np.float64(len(targets))
    slope = centred @ targets / (centred @ centred) if np.ptp(outputs) else np.nan
    noise = np.square(targets - targets.mean() - slope * centred).sum() / (count - 2)
    return slope, np.sqrt(noise / (centred @ centred)), errors.mean(), np.sqrt(errors.var() / (count - 1))


def _cox_line(outcome: Outcome, outputs: np.ndarray, targets: np.ndarray) -> tuple[float, ...]:
    """Each site has its own baseline hazard, so there is no intercept to be wrong."""
    if not (np.ptp(outputs) and targets[:, EVENT].any()):
        return (np.nan,) * 4
    objective, design = Objective(outcome, 2), torch.tensor(np.stack([np.ones(len(outputs)), outputs - outputs.mean()]))
    fit = objective.fit(design, torch.tensor(targets), *(torch.zeros(shape).double() for shape in (2, (2, 2))))
    curvature = objective.derivatives(design, torch.tensor(targets), fit)[2][1, 1]
    return float(fit[1]), float(curvature**-0.5), np.nan, np.nan


def merged(counts: np.ndarray, least: Sequence[float]) -> list[slice]:
    """Joins neighbouring rows of `counts` until each run has `least` in every column. Leftovers join the last run.

    Hiding a small group would not do, because the total gives it away.
    """
    ends, total = [], np.zeros(counts.shape[1])
    for position, row in enumerate(counts, 1):
        total += row
        if (total >= least).all():
            ends.append(position)
            total[:] = 0
    ends[-1:] = [len(counts)]
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def calibration_groups(
    outcome: Outcome, outputs: np.ndarray, targets: np.ndarray, least: int, shares: np.ndarray | None = None
) -> np.ndarray:
    """Patients in the order of their predictions. Each group has `least` with the event, and `least` without.

    For survival, both values are a group's events over those that the site's overall hazard would give it. A row
    counts as its share of its patient's rows.
    """
    shares = np.ones(len(outputs)) if shares is None else shares
    order, events = np.argsort(outputs, kind="stable"), _events(outcome, targets)
    exposure, predicted = np.ones(len(order)), expit(outputs) if outcome.name == "binary" else outputs
    if outcome.name == "survival":
        slopes = (outcome.slopes(torch.tensor(one), torch.tensor(targets))[0].numpy() for one in (0 * outputs, outputs))
        exposure, predicted = (gradient + events for gradient in slopes)
    sides = {"binary": [events, 1 - events], "survival": [events]}.get(outcome.name, [])
    counts = (np.column_stack([*sides, np.ones(len(order))]) * shares[:, None])[order]
    rows = []
    for run in merged(counts, [least] * len(sides) + [max(least, shares.sum() / GROUPS)]):
        own, total = events[order[run]], exposure[order[run]].sum()
        variance = own.sum() if outcome.name == "survival" else len(own) * own.var()
        rows.append((len(own), predicted[order[run]].sum() / total, own.sum() / total, np.sqrt(variance) / total))
    return np.array(rows)
