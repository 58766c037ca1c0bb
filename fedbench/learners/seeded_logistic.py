"""Logistic regression as a torch `Linear` layer trains it: from random weights, on the columns as they are."""

from dataclasses import dataclass

from torch import Tensor

from fedbench.core import Strategy
from fedbench.learners.linear import Linear, LinearModel
from fedbench.utils.randomness import Random


@dataclass(frozen=True, eq=False)
class SeededLogistic(Linear):
    """Logistic regression for columns that are already standardized, with no whitening and no set-up exchange."""

    def needs_survey(self, strategy: Strategy) -> int:
        return 0

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> LinearModel:
        return _SeededModel(self, patients, None)


class _SeededModel(LinearModel):
    def initial_weights(self, random: Random) -> Tensor:
        columns = self._learner.columns
        return (2 * random.uniform(columns + 1) - 1) * columns**-0.5
