"""The base of the learners that encode a table's columns for themselves: the MLP and users' networks."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

import torch
from torch import Tensor

from fedbench.columns import Column
from fedbench.core import Learner, Strategy
from fedbench.learners import encoding
from fedbench.learners.rows import TableRows
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary


@dataclass(frozen=True, eq=False)
class EncodingLearner(Learner):
    columns: Sequence[Column]
    _: KW_ONLY
    outcome: Outcome = field(default_factory=Binary)
    device: str | None = None
    any_offset: bool = False
    """Whether a second exchange finds the spreads. Without it, a column far from 0, such as a date, can be lost."""
    common_columns: bool = False
    """Whether a federation sees only the columns that all its members have. Otherwise it sees those that any has."""

    @property
    def weights_classes(self) -> bool:
        """Whether the loss is class-balanced. Only then does a silo send its number of positives."""
        return False

    def needs_survey(self, strategy: Strategy) -> int:
        return 1 + self.any_offset

    def survey(self, rows: TableRows, *earlier: Tensor) -> Tensor:
        """Return whether it insists on common columns, its positives and its columns' sums. Then their scatter."""
        if earlier:
            return encoding.scatter(rows, earlier[0][2:].reshape(len(self.columns), -1))

        def describe() -> Tensor:
            positives = rows.y.sum(0, keepdim=True) if self.weights_classes else torch.zeros(1, dtype=torch.float64)
            sums = encoding.survey(self.columns, rows)
            if self.any_offset:
                # Plain squares go unused, and that of a huge value would be infinite.
                sums = sums.index_fill(1, torch.tensor(3), 0.0)
            return torch.cat([torch.full_like(positives, self.common_columns), positives, sums.flatten()])

        return rows.keep("survey", describe)

    def needed_of(self, survey: Tensor, strategy: Strategy) -> Tensor:
        kept = encoding.without_few_values(*self._sums_and_scatter(survey)).flatten()
        return torch.cat([survey[:2], kept, survey[2 + len(kept) :]])

    def coarsened(self, survey: Tensor, patients: int, least: int, alone: bool) -> Tensor:
        if least == 1:
            return survey
        sums, scatter = encoding.coarsened(*self._sums_and_scatter(survey), patients, least, alone)
        classes = encoding.rough_shares(torch.stack([survey[1], patients - survey[1]]), least)
        positives = patients * classes[:1] if alone else survey[1:2]
        return torch.cat([survey[:1], positives, sums.flatten(), *[scatter] * self.any_offset])

    def encoding_from(self, strategy: Strategy, survey: Tensor, patients: int) -> encoding.Encoding:
        sums, scatter = self._sums_and_scatter(survey)
        # The survey decides, and not this learner, so that a saved model keeps the columns that it was trained on.
        fewest = survey[0].maximum(sums[:, 0].max()) if strategy.common_columns else survey[0]
        return encoding.encoding_of(self.columns, sums, fewest.clamp(min=1), patients, scatter)

    def _sums_and_scatter(self, survey: Tensor) -> tuple[Tensor, Tensor | None]:
        columns = len(self.columns)
        sums, scatter = (survey[2:-columns], survey[-columns:]) if self.any_offset else (survey[2:], None)
        return sums.reshape(columns, -1), scatter
