"""How much noise DP-SGD needs, by Opacus's Rényi accountant."""

import functools
import warnings

from fedbench.core import GradientStrategy, Noise
from fedbench.errors import FedbenchError, require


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
    """The least noise for which `steps` steps stay within the strategy's epsilon and delta."""
    return Noise(sample_rate, strategy.clip, _multiplier(strategy.epsilon, strategy.delta, sample_rate, steps))
