"""The time to an event, which may be censored. The output is a log hazard ratio, under Cox's partial likelihood.

Tied times are handled as by Efron (1977). Patients are at risk together only within their silo, also when silos are
pooled. So every arm fits the model that is stratified by site.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.columns import Column
from fedbench.metrics.concordance import c_index
from fedbench.metrics.metric import Metric
from fedbench.outcomes.base import Kernel, Outcome, Profile
from fedbench.outcomes.kernels import gram, zeros_for
from fedbench.utils.batching import batched
from fedbench.utils.jit import kernel

TIME, EVENT, SITE = range(3)
_THIRDS = ("early", "middle", "late")
_NO_PAIRS = "no scored patient is known to have outlived another"


def _c_index(third: int | None, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    share = (0.0, 1.0) if third is None else (third / 3, (third + 1) / 3)
    return c_index(outputs, np.ascontiguousarray(targets[..., TIME]), targets[..., EVENT] > 0, *share)


def _partial_loss(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    design = np.ascontiguousarray(outputs[:, None, :])
    return _derivatives(design, np.ascontiguousarray(targets), np.ones((len(outputs), 1)), False)[0] / outputs.shape[1]


_METRICS = {
    "c_index": Metric(partial(_c_index, None), "C-index", undefined_when=_NO_PAIRS),
    "partial_loss": Metric(_partial_loss, "partial loss", "lower", "plain"),
} | {
    f"c_index_{name}": Metric(partial(_c_index, third), f"C-index, {name}", undefined_when=_NO_PAIRS)
    for third, name in enumerate(_THIRDS)
}


@dataclass(frozen=True)
class Survival(Outcome):
    """`time` and `event` name the columns. The event is 1, or 0 if the patient was censored."""

    name = "survival"
    criterion = "partial_loss"
    shift_free = True

    time: str = "time"
    event: str = "event"

    @property
    def columns(self) -> tuple[Column, ...]:
        return Column(self.time), Column(self.event)

    @property
    def flags(self) -> tuple[Column, ...]:
        return (Column(self.event),)

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return _METRICS

    @property
    def profile(self) -> Profile:
        return Profile("C-index over follow-up", "third of the events", {name: f"c_index_{name}" for name in _THIRDS})

    def targets(self, frame: pd.DataFrame) -> np.ndarray:
        """(patients, 3): the time, the event, and the number of the patient's silo among those that are pooled."""
        return np.column_stack([super().targets(frame), np.zeros(len(frame))])

    def fault_in(self, frame: pd.DataFrame) -> str | None:
        time, event, _ = self.targets(frame).T
        sound = np.isfinite(time) & (time >= 0) & np.isin(event, [0, 1])
        return None if sound.all() else "a time of 0 or more, and an event of 0 or 1"

    def pooled(self, silos: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([own + np.eye(3)[SITE] * number for number, own in enumerate(silos)], 1)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, EVENT].astype(np.uint8)

    def summary(self, frame: pd.DataFrame) -> dict[str, float]:
        return {"events": int(frame[self.event].sum()), "median time": float(frame[self.time].median())}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # By site, and from the last time to the first, so that a risk set is all of its site's patients so far.
        order = (-targets[:, TIME]).argsort(stable=True)
        order = order[targets[:, SITE][order].argsort(stable=True)]
        (time, event, site), centred = targets[order].T, outputs[order] - outputs.detach().max()
        sites = site.diff(prepend=site[:1]).ne(0).cumsum(0)
        ties = (time.diff(prepend=time[:1]).ne(0) | site.diff(prepend=site[:1]).ne(0)).cumsum(0)

        def totals(values: Tensor, groups: Tensor) -> Tensor:
            return torch.zeros_like(values).scatter_add(0, groups, values)

        def before(values: Tensor, groups: Tensor) -> Tensor:
            return torch.nn.functional.pad(totals(values, groups).cumsum(0), (1, 0))[groups]

        hazards = centred.exp()
        at_risk = totals(hazards, ties).cumsum(0)[ties] - before(hazards, sites)
        gone = (event.cumsum(0) - event - before(event, ties)) / totals(event, ties)[ties].clamp(min=1)
        left = torch.where(event > 0, at_risk - gone * totals(hazards * event, ties)[ties], 1.0)
        return (event * (left.log() - centred)).sum()

    @property
    def kernel(self) -> Kernel:
        return _derivatives

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _residuals(outputs.double(), targets.double())

    def slopes(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A patient's expected events bound their second derivative."""
        gradient = self.gradient(outputs, targets)
        return gradient, gradient + targets[:, EVENT]

    def base_rate(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros(len(targets))


@kernel
def _derivatives(
    design: np.ndarray, targets: np.ndarray, weights: np.ndarray, curved: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    loss, gradient, hessian = zeros_for(weights, curved)
    for r in range(len(weights)):
        x, y = design[r % len(design)], targets[r % len(targets)]
        outputs, expected = np.dot(weights[r], x), np.zeros(len(y))
        means = np.zeros((len(y) if curved else 0, len(x)))
        loss[r] = _all_sites(x, y, outputs, expected, means)
        gradient[r] = np.dot(x, expected - y[:, EVENT])
        if curved:
            hessian[r] = gram(x, expected) - np.dot(means.T, means)
    return loss, gradient, hessian


@batched
@kernel
def _residuals(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each patient's expected events, less their observed one."""
    residuals, nothing = np.zeros((max(len(outputs), len(targets)), outputs.shape[1])), np.zeros((0, 0))
    for r in range(len(residuals)):
        y = targets[r % len(targets)]
        _all_sites(nothing, y, outputs[r % len(outputs)], residuals[r], nothing)
        residuals[r] -= y[:, EVENT]
    return residuals


@kernel
def _all_sites(x: np.ndarray, y: np.ndarray, outputs: np.ndarray, expected: np.ndarray, means: np.ndarray) -> float:
    order = np.argsort(-y[:, TIME], kind="mergesort")
    order = order[np.argsort(y[order, SITE], kind="mergesort")]
    loss, first = 0.0, 0
    for end in range(1, len(y) + 1):
        if end == len(y) or y[order[end], SITE] != y[order[first], SITE]:
            loss += _one_site(x, y, outputs, order[first:end], expected, means)
            first = end
    return loss


@kernel
def _one_site(
    x: np.ndarray, y: np.ndarray, outputs: np.ndarray, rows: np.ndarray, expected: np.ndarray, means: np.ndarray
) -> float:
    """The loss of `rows`, which run from the last time to the first.

    Fills in each patient's `expected` events and, unless `means` is empty, each event's mean row of its risk set.
    """
    # Hazards are relative to the largest in their risk set, so that an outlier cannot round all others to 0.
    width, top, tops = len(x) if len(means) else 0, outputs[rows[0]], np.empty(len(rows))
    hazards, increments = np.empty(len(rows)), np.zeros(len(rows))
    loss, at_risk, first, summed, summed_tied = 0.0, 0.0, 0, np.zeros(width), np.zeros(width)
    for end in range(1, len(rows) + 1):
        if end < len(rows) and y[rows[end], TIME] == y[rows[first], TIME]:
            continue
        for at in range(first, end):
            if outputs[rows[at]] > top:
                shrink, top = np.exp(top - outputs[rows[at]]), outputs[rows[at]]
                at_risk *= shrink
                summed *= shrink
        events, tied, seen, spared = 0.0, 0.0, 0, 0.0
        summed_tied[:] = 0.0
        for at in range(first, end):
            event, tops[at], hazards[at] = y[rows[at], EVENT], top, np.exp(outputs[rows[at]] - top)
            at_risk, events, tied = at_risk + hazards[at], events + event, tied + event * hazards[at]
            for j in range(width):
                summed[j] += hazards[at] * x[j, rows[at]]
                summed_tied[j] += event * hazards[at] * x[j, rows[at]]
        for at in range(first, end):
            if y[rows[at], EVENT]:
                gone = seen / events
                left = at_risk - gone * tied
                loss += np.log(left) - (outputs[rows[at]] - top)
                increments[end - 1] += 1 / left
                seen, spared = seen + 1, spared + gone / left
                for j in range(width):
                    means[rows[at], j] = (summed[j] - gone * summed_tied[j]) / left
        for at in range(first, end):
            expected[rows[at]] = -y[rows[at], EVENT] * hazards[at] * spared
        first = end
    cumulative = 0.0
    for at in range(len(rows) - 1, -1, -1):
        if tops[at] < top:
            cumulative, top = cumulative * np.exp(tops[at] - top), tops[at]
        cumulative += increments[at]
        expected[rows[at]] += hazards[at] * cumulative
    return loss
