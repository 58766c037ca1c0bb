"""A silo's own model that is more than one vector of the federation's weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fedbench.core.models import Model, Predictor, Rows

ALONE_PATIENTS, ALONE_SURVEY = "alone patients", "alone survey"


class PredictsOwn(Protocol):
    def predict_own(self, own: "OwnModel", rows: Rows) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class OwnModel:
    """A `Predictor` that can be saved, since its strategy's `predict_own` reads nothing but these fields."""

    strategy: PredictsOwn
    model: Model
    """The federation's model."""
    tensors: Mapping[str, Tensor]
    alone: Model | None = None
    """The model of `silo.alone()`. To build it again, `tensors` must hold what `alone_tensors` gives."""

    def __call__(self, rows: Rows) -> Tensor:
        return self.strategy.predict_own(self, rows)


def alone_tensors(patients: int, survey: Tensor | None) -> dict[str, Tensor]:
    """The tensors from which a learner builds the model of a silo alone."""
    return {ALONE_PATIENTS: torch.tensor(patients)} | ({} if survey is None else {ALONE_SURVEY: survey})


def tensors_of(own: Tensor | Predictor) -> Tensor | Mapping[str, Tensor] | None:
    """Return what can be saved of a silo's own model. Of any other function, nothing can."""
    return own if isinstance(own, Tensor) else own.tensors if isinstance(own, OwnModel) else None
