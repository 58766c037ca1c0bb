"""A user's own metrics on any outcome."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from fedbench.metrics.metric import Metric
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.of_datasets import DatasetOutcome

OwnMetric = Callable[[np.ndarray, np.ndarray], Any]
"""A function of one silo's targets and then its outputs, as in scikit-learn."""


def with_own_metrics(
    outcome: Outcome, functions: Mapping[str, OwnMetric], better: Literal["higher", "lower"] = "higher"
) -> Outcome:
    """Return an outcome of the same class that also knows these metrics."""
    if isinstance(outcome, DatasetOutcome):
        return replace(outcome, own_metrics={**outcome.own_metrics, **functions})
    own = {
        name: Metric(partial(_in_each_repeat, function), name, better, "plain", "it is undefined for these patients")
        for name, function in functions.items()
    }
    extended = copy.copy(outcome)
    vars(extended)["metric"] = partial(_metric, own, outcome)
    return extended


def _metric(own: Mapping[str, Metric], outcome: Outcome, name: str) -> Metric:
    return own[name] if name in own else outcome.metric(name)


def _in_each_repeat(function: OwnMetric, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A small silo's test rows may have one class, for which many metrics raise. Copies keep the rows as they are."""
    values = np.full(len(outputs), np.nan)
    for repeat, (own, truth) in enumerate(zip(outputs, targets, strict=True)):
        try:
            values[repeat] = float(function(truth.copy(), own.copy()))
        except (ValueError, ZeroDivisionError):
            if len(np.unique(truth)) > 1:
                raise
    return values
