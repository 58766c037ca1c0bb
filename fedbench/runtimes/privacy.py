"""How much noise DP-SGD needs, by Opacus's Rényi accountant."""

import functools
import math
import warnings

from fedbench.core import GradientStrategy, Noise
from fedbench.utils.errors import FedbenchError, require

_CHANGED_ROW = 2
"""Opacus accounts for a row that is added or removed. A site's size is public, so what must be hidden is a row that is
changed, and that moves a sum of clipped gradients twice as far."""


@functools.cache
def _multiplier(epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    accounting = require("opacus.accountants.utils", "privacy")
    try:
        with warnings.catch_warnings():
            # The search passes through noise levels for which Opacus warns that its bound is loose.
            warnings.simplefilter("ignore", UserWarning)
            return accounting.get_noise_multiplier(
                target_epsilon=epsilon, target_delta=delta, sample_rate=sample_rate, steps=steps, accountant="rdp"
            )
    except ValueError as error:
        raise FedbenchError(f"No amount of noise gives epsilon {epsilon} at delta {delta}. Raise one.") from error


def noise_for(strategy: GradientStrategy, sample_rate: float, steps: int) -> Noise:
    """The least noise for which `steps` steps stay within the strategy's epsilon and delta, for a changed row."""
    multiplier = _CHANGED_ROW * _multiplier(strategy.epsilon, strategy.delta, sample_rate, steps)
    return Noise(sample_rate, strategy.clip, multiplier)


def count_deviation(noise: Noise, steps: int, delta: float, releases: int) -> float:
    """The Gaussian noise at which `releases` sets of counts cost a patient as much as `steps` steps of DP-SGD.

    The two are equal at the Rényi order that gives DP-SGD its epsilon. So a patient who is trained on in some repeats
    and counted in the others stays within that epsilon too.
    """
    analysis = require("opacus.accountants.analysis.rdp", "privacy")
    orders = require("opacus.accountants", "privacy").RDPAccountant.DEFAULT_ALPHAS
    multiplier = noise.multiplier / _CHANGED_ROW
    costs = analysis.compute_rdp(q=noise.sample_rate, noise_multiplier=multiplier, steps=steps, orders=orders)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        _, order = analysis.get_privacy_spent(orders=orders, rdp=costs, delta=delta)
    # A changed row lowers one count and raises another, so a set of counts costs order × 2 / (2 × variance).
    return math.sqrt(releases * order / costs[orders.index(order)])
