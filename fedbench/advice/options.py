"""The options' models. All that they take from the other hospitals is one fit and its Hessian."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from fedbench.advice.rule import ALONE, BORROW, FREE_RIDE, JOIN
from fedbench.core import Federation, Rows, Silo, Strategy
from fedbench.learners.linear import Linear, LinearModel
from fedbench.learners.rows import TableRows
from fedbench.strategies.shrinkage import Shrinkage


class Published(NamedTuple):
    weights: Tensor
    hessian: Tensor
    """Per patient."""
    patients: int


def pooled_fit(
    learner: Linear, tables: Mapping[str, np.ndarray], targets: Mapping[str, np.ndarray], silos: Sequence[str]
) -> Published:
    """What GLORE gives these silos."""
    table = torch.from_numpy(np.concatenate([tables[silo] for silo in silos]))
    labels = torch.from_numpy(learner.outcome.pooled([targets[silo][None] for silo in silos])[0])
    rows, model = TableRows(table, torch.arange(len(table), dtype=torch.int32), labels), plain(learner, len(table))
    weights = model.solve(rows, None, None)
    return Published(weights, model.derivatives(weights, rows)[2], len(table))


def plain(learner: Linear, patients: int) -> LinearModel:
    """Return a linear model whose weights are the coefficients."""
    return LinearModel(learner, patients, None)


@dataclass(frozen=True, eq=False)
class Option(Strategy):
    """A federation of the hospital alone. To join, it puts the others' quadratic in the place of their loss."""

    preconditioned = False

    option: str = ALONE
    others: Published | None = field(default=None, repr=False)
    penalty: float = 0.0

    def fitted(self, model: LinearModel, rows: Rows) -> Tensor:
        assert self.others
        (weights, hessian, patients), rows = self.others, cast(TableRows, rows)
        if self.option == FREE_RIDE:
            return weights
        if self.option == ALONE:
            return model.solve(rows, None, None)
        if self.option != BORROW:
            weights = model.solve(rows, weights, patients * hessian)
            if self.option == JOIN:
                return weights
            own = len(rows) * model.derivatives(weights, rows)[2]
            hessian = (patients * hessian + own) / (patients + len(rows))
        # The ridge holds a term about which the others know nothing.
        ridge = torch.diag(self.penalty * (~model.head).double())
        return model.solve(rows, weights, Shrinkage().precision(hessian, model.head) + ridge)

    def local(self, silo: Silo) -> Tensor:
        return self.fitted(cast(LinearModel, silo.model), silo.rows)

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        yield fed.mean(fed.ask(self.local))
