"""How well a model predicts one site's patients, in figures that may leave the site.

Classes and labels are judged one at a time, each as a binary outcome.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit, logsumexp
from torch import Tensor

from fedbench.learners.objective import Objective
from fedbench.metrics import calibration
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary
from fedbench.outcomes.survival import EVENT

GROUPS, LEAST_IN_GROUP = 10, 5
RESAMPLES = 200
DISCRIMINATION = {"binary": "auc", "number": "r2", "survival": "c_index"}


class Performance(NamedTuple):
    """Of one output. What is undefined is NaN."""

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
            rest = logsumexp(np.delete(outputs, position, 1), 1)
            yield outputs[:, position] - rest, (targets == position).astype(np.uint8)
        else:
            known = ~np.isnan(targets[:, position])
            yield outputs[known, position], targets[known, position].astype(np.uint8)


def evaluate(outcome: Outcome, outputs: np.ndarray, targets: np.ndarray, least: int = LEAST_IN_GROUP) -> Tensor:
    """A packed `Performance` for each output."""
    each = [_of_one(judged_as(outcome), *pair, least).packed() for pair in each_output(outcome, outputs, targets)]
    return torch.from_numpy(np.array(each))


@np.errstate(all="ignore")
def _of_one(outcome: Outcome, outputs: np.ndarray, targets: np.ndarray, least: int) -> Performance:
    if not len(targets):
        return Performance._make([0.0] * 4 + [np.nan] * 6 + [np.zeros((0, 4))])
    flat = np.full(len(targets), outcome.base_rate(targets[None])[0])
    losses = (float(outcome.loss(torch.tensor(one), torch.tensor(targets).double())) for one in (outputs, flat))
    lines = {"binary": _logistic_line, "number": _straight_line, "survival": _cox_line}
    return Performance._make(
        [
            len(targets),
            np.nan if outcome.name == "number" else _events(outcome, targets).sum(),
            *losses,
            *_discrimination(outcome, outputs, targets),
            *lines[outcome.name](outcome, outputs, targets),
            calibration_groups(outcome, outputs, targets, least),
        ]
    )


def _events(outcome: Outcome, targets: np.ndarray) -> np.ndarray:
    return (targets[:, EVENT] if outcome.name == "survival" else targets).astype(float)


def _discrimination(outcome: Outcome, outputs: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """With the standard error of a bootstrap over patients."""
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


def calibration_groups(outcome: Outcome, outputs: np.ndarray, targets: np.ndarray, least: int) -> np.ndarray:
    """Patients in the order of their predictions. Each group has `least` with the event, and `least` without.

    For survival, both values are a group's events over those that the site's overall hazard would give it.
    """
    order, events = np.argsort(outputs, kind="stable"), _events(outcome, targets)
    exposure, predicted = np.ones(len(order)), expit(outputs) if outcome.name == "binary" else outputs
    if outcome.name == "survival":
        slopes = (outcome.slopes(torch.tensor(one), torch.tensor(targets))[0].numpy() for one in (0 * outputs, outputs))
        exposure, predicted = (gradient + events for gradient in slopes)
    sides = {"binary": [events, 1 - events], "survival": [events]}.get(outcome.name, [])
    counts = np.column_stack([*sides, np.ones(len(order))])[order]
    rows = []
    for run in merged(counts, [least] * len(sides) + [max(least, len(order) / GROUPS)]):
        own, total = events[order[run]], exposure[order[run]].sum()
        variance = own.sum() if outcome.name == "survival" else len(own) * own.var()
        rows.append((len(own), predicted[order[run]].sum() / total, own.sum() / total, np.sqrt(variance) / total))
    return np.array(rows)
