"""A number, predicted in its own unit by least squares."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from torch import Tensor

from fedbench.columns import LABEL
from fedbench.metrics.metric import Metric
from fedbench.outcomes.base import Kernel, Outcome, Profile
from fedbench.outcomes.kernels import zeros_for
from fedbench.utils.jit import kernel

_PERCENTILES = (50, 75, 90)


def _mse(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.square(outputs - targets).mean(1)


def _rmse(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.sqrt(_mse(outputs, targets))


def _mae(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.abs(outputs - targets).mean(1)


def _r2(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return 1 - _mse(outputs, targets) / np.where(np.ptp(targets, axis=1) > 0, targets.var(1), np.nan)


def _error_at(percentile: int, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.percentile(np.abs(outputs - targets), percentile, axis=1)


_METRICS = {
    "rmse": Metric(_rmse, "RMSE", "lower", "units"),
    "mae": Metric(_mae, "MAE", "lower", "units"),
    "r2": Metric(_r2, "R²", scale="plain", undefined_when="the scored patients all have one value"),
    "mse": Metric(_mse, "MSE", "lower", "units"),
} | {f"error_p{at}": Metric(partial(_error_at, at), f"error, p{at}", "lower", "units") for at in _PERCENTILES}


@dataclass(frozen=True)
class Number(Outcome):
    name = "number"
    criterion = "mse"
    in_units = True

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return _METRICS

    @property
    def profile(self) -> Profile:
        return Profile("Absolute error", "percentile of patients", {str(at): f"error_p{at}" for at in _PERCENTILES})

    def summary(self, frame: pd.DataFrame) -> dict[str, float]:
        return {"mean": float(frame[LABEL].mean()), "SD": float(frame[LABEL].std())}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().sum() / 2

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs - targets

    @property
    def kernel(self) -> Kernel:
        return _derivatives

    def base_rate(self, targets: np.ndarray) -> np.ndarray:
        return targets.mean(1)


@kernel
def _derivatives(
    design: np.ndarray, targets: np.ndarray, weights: np.ndarray, curved: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    loss, gradient, hessian = zeros_for(weights, curved)
    for r in range(len(weights)):
        x = design[r % len(design)]
        residuals = np.dot(weights[r], x) - targets[r % len(targets)]
        loss[r], gradient[r] = np.dot(residuals, residuals) / 2, np.dot(x, residuals)
        if curved:
            hessian[r] = np.dot(x, x.T)
    return loss, gradient, hessian
