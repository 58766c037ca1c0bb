"""The options, and the rule that chooses among them: the least expected loss.

A few held-out patients say little about a difference between options, and the one that looks best on them is often a
poor one. So what they say is weighed against what holds at most hospitals, which is that personalizing does best.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedbench.metrics.intervals import ResampledT

FREE_RIDE, ETTALA, NOH, BORROW = "free-ride", "ettala", "noh", "borrow"
ALONE, JOIN, PERSONALIZE = "alone", "join", "personalize"

TITLES = {
    FREE_RIDE: "free-riding",
    ETTALA: "the Ettala calculator",
    NOH: "the Noh calculator",
    ALONE: "training alone",
    BORROW: "borrowing",
    JOIN: "joining",
    PERSONALIZE: "joining with personalization",
}
"""In order of effort: the first three need none of the hospital's data, and the last two need agreements."""

MARGIN = 0.03
"""The share of a loss that is not worth more effort. Of a typical Brier score on the prostate cohorts, it is 0.005."""
NEGLIGIBLE = 0.01
"""Options whose expected losses differ by less than this share are as good as equal."""
LIKELY, UNLIKELY = 0.9, 0.05
_DRAWS = 4000


@dataclass(frozen=True)
class Recommendation:
    """Each mapping has the options in order of effort."""

    expected: Mapping[str, float]
    """By how much each one's loss is expected to exceed that of the recommended one."""
    close: Mapping[str, float]
    """The chance that each is within the margin of the best."""
    margin: float
    regret: float
    """By how much the recommended one's loss is expected to exceed that of whichever is truly best."""

    @property
    def choice(self) -> str:
        return min(self.expected, key=self.expected.__getitem__)

    @property
    def remaining(self) -> tuple[str, ...]:
        return tuple(option for option in self.expected if self.standing(option) != "ruled out")

    @property
    def equals(self) -> tuple[str, ...]:
        """The options that are as good as the recommended one, itself included, least effort first."""
        return tuple(option for option, loss in self.expected.items() if loss <= self.margin * NEGLIGIBLE / MARGIN)

    def standing(self, option: str) -> str:
        if self.close[option] < UNLIKELY and option != self.choice:
            return "ruled out"
        return "good enough" if self.close[option] >= LIKELY else "not ruled out"


def decide(losses: Mapping[str, np.ndarray], uncertainty: ResampledT) -> Recommendation:
    """`losses` holds each option's in each repeat, on the same test patients.

    Before the data, an option's excess over personalizing is normal, with one margin as its mean and its standard
    deviation. Borrowing is nearly the same model, so it has a tenth of that. Some options are far worse than that
    allows, so one that is measured over two standard errors worse gets as wide a spread as it needs.
    """
    options, values = list(losses), np.array(list(losses.values()))
    values = values[:, np.isfinite(values).all(0)]
    excess, margin = values - values[options.index(PERSONALIZE)], MARGIN * float(values.mean(1).min())
    prior = margin * np.array([{PERSONALIZE: 0.0, BORROW: 0.1}.get(option, 1.0) for option in options])
    covariance = uncertainty.variance_factor(values.shape[1]) * np.cov(excess)
    noise = covariance.diagonal()
    variance = np.maximum(prior**2, np.maximum(excess.mean(1) - prior, 0) ** 2 - 4 * noise)
    trust = np.divide(variance, variance + noise, out=np.ones(len(options)), where=noise > 0)
    means = prior + trust * (excess.mean(1) - prior)
    spread = covariance * np.sqrt(np.outer(trust, trust))
    draws = np.random.default_rng(0).multivariate_normal(means, spread, _DRAWS, check_valid="ignore", method="eigh")
    behind = draws - draws.min(1, keepdims=True)
    return Recommendation(
        expected=dict(zip(options, (means - means.min()).tolist(), strict=True)),
        close=dict(zip(options, (behind <= margin).mean(0).tolist(), strict=True)),
        margin=margin,
        regret=float(behind[:, means.argmin()].mean()),
    )
