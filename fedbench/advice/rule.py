"""The options, and the rule that chooses among them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedbench.metrics.intervals import Uncertainty

FREE_RIDE, ETTALA, NOH, ALONE, JOIN, PERSONALIZE = "free-ride", "ettala", "noh", "alone", "join", "personalize"

TITLES = {
    FREE_RIDE: "free-riding",
    ETTALA: "the Ettala calculator",
    NOH: "the Noh calculator",
    ALONE: "training alone",
    JOIN: "joining",
    PERSONALIZE: "joining with personalization",
}
"""In order of effort: the first three need none of the hospital's data, and the last two need agreements."""

MARGIN = 0.005
"""A loss in Brier score that is not worth more effort. It is about 3% of a typical score on these cohorts."""


@dataclass(frozen=True)
class Verdict:
    best: str
    """The option with the lowest mean score, which is never ruled out."""
    good_enough: tuple[str, ...]
    beaten_by: Mapping[str, str]
    """Each option that is ruled out, with the one that is most clearly better."""

    @property
    def remaining(self) -> tuple[str, ...]:
        """In order of effort."""
        return tuple(option for option in TITLES if option not in self.beaten_by)

    @property
    def decided(self) -> bool:
        return self.remaining[0] in self.good_enough or len(self.remaining) == 1

    @property
    def choice(self) -> str:
        """The recommended option or, if the data cannot tell, the best guess."""
        return self.remaining[0] if self.decided else self.best

    def standing(self, option: str) -> str:
        if option in self.beaten_by:
            return "ruled out"
        return "good enough" if option in self.good_enough else "not ruled out"


def decide(brier: Mapping[str, np.ndarray], uncertainty: Uncertainty) -> Verdict:
    """`brier` holds each option's score in each repeat, on the same test patients."""
    good_enough, beaten_by = [], {}
    for option in TITLES:
        losses = {other: uncertainty.interval(brier[option] - brier[other]) for other in TITLES if other != option}
        rival = max(losses, key=lambda other: losses[other].low)
        if all(loss.high < MARGIN for loss in losses.values()):
            good_enough.append(option)
        elif losses[rival].sign > 0:
            beaten_by[option] = rival
    return Verdict(min(TITLES, key=lambda option: brier[option].mean()), tuple(good_enough), beaten_by)
