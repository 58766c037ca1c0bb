"""The contracts of a benchmark's data, and of one silo's share of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from fedbench.core import Predictor, Rows
from fedbench.data.features import Encoder, Features
from fedbench.outcomes.base import Outcome


class RowIndex(NamedTuple):
    """All that a design may see of a silo's rows. Each array has a value for every row."""

    strata: np.ndarray
    patients: np.ndarray | None = None
    """Equal for one patient's rows. Without it, each row is a patient."""
    times: np.ndarray | None = None
    tested: np.ndarray | None = None
    """True for the rows that came as a test set."""

    @property
    def size(self) -> int:
        return len(self.strata)


Resamples = Sequence[np.ndarray | None]
"""Bootstrap draws of a test set, as positions in it. None is the set as it is."""


class TestRows(Protocol):
    """Rows whose labels a predictor never sees, in some repeats."""

    def outputs(self, predict: Predictor) -> np.ndarray:
        """Return the (repeats, rows, ...) outputs."""

    def scores(self, predict: Predictor, metrics: Sequence[str], resamples: Resamples) -> tuple[np.ndarray, np.ndarray]:
        """Return the (repeats × resamples, metrics) scores, and for each repeat whether its outputs were finite."""


class SiloData(Protocol):
    """One silo's rows as a learner gets them. `positions` are (repeats, rows), and `repeat` is batched alike."""

    @property
    def index(self) -> RowIndex: ...

    @property
    def targets(self) -> np.ndarray: ...

    def pooled_with(self, others: Sequence[Self], outcome: Outcome) -> Self:
        """Return these rows and then the others', as one silo."""

    def training_rows(self, positions: np.ndarray, repeat: Tensor) -> Rows: ...

    def test_rows(self, positions: np.ndarray, repeat: Tensor, outcome: Outcome) -> TestRows: ...


class DataSource(ABC):
    """The source of a benchmark's rows. Nothing is read until it is needed, so a server can hold one too."""

    kind: ClassVar[str]
    """What models may be given, as in "tables"."""
    batched: ClassVar[bool] = False
    """Whether several repeats can run at once, under vmap."""

    @property
    @abstractmethod
    def silos(self) -> tuple[str, ...]: ...

    @abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """Return each silo's number of rows."""

    @abstractmethod
    def digest(self) -> str:
        """Return a sha256 of all the data."""

    @abstractmethod
    def schema(self, encoder: Encoder | None, features: Features | None) -> Any:
        """Return what a learner must know of the inputs, under a model's `encoder` and a method's own `features`."""

    @abstractmethod
    def index(self, silo: str, outcome: Outcome) -> RowIndex: ...

    @abstractmethod
    def open(self, schema: Any, outcome: Outcome) -> Mapping[str, SiloData]:
        """Return each silo's rows, after checking that the outcome can have their targets."""

    @property
    def synthetic(self) -> bool:
        """Whether the data turns out to be generated. This may read it."""
        return False

    def differences(self, outcome: Outcome) -> dict[str, float] | None:
        """Return how far the silos' patients differ, where that can be said."""
        return None

    def reopened(self) -> Self:
        """Return a source that has read nothing yet, since its files may have changed."""
        return self
