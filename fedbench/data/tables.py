"""Tables as a benchmark's data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.columns import Column, as_numbers
from fedbench.core import Predictor
from fedbench.data import differences
from fedbench.data.base import DataSource, Resamples, RowIndex
from fedbench.data.features import Encoder, Features, apply_features, model_columns
from fedbench.data.indicators import Indicators, unknown_anywhere
from fedbench.datasets.tabular import TabularDataset
from fedbench.learners.rows import TableRows
from fedbench.outcomes.base import Outcome, score
from fedbench.utils import limits
from fedbench.utils.batching import as_batch, of_all_repeats
from fedbench.utils.errors import FedbenchError


@dataclass(frozen=True)
class TableSchema:
    """A table's columns, and how they become a model's."""

    raw: tuple[Column, ...]
    features: Features | None
    """None gives the learner the columns as they are."""

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return model_columns(self.features, self.raw)

    @property
    def flags(self) -> tuple[tuple[int, int], ...]:
        return self.features.flags if isinstance(self.features, Indicators) else ()

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        """Return any patients' (patients, columns) values."""
        if self.features is None:
            return as_numbers(frame, self.raw)
        return apply_features(self.features, frame, self.raw).to_numpy()


@dataclass(frozen=True, eq=False)
class SiloTable:
    """Implements `SiloData`."""

    values: np.ndarray
    """(patients, columns) in float64, with NaN for unknown. All silos have the same columns."""
    targets: np.ndarray
    index: RowIndex

    def pooled_with(self, others: Sequence[Self], outcome: Outcome) -> Self:
        values = np.concatenate([one.values for one in (self, *others)])
        targets = outcome.pooled([one.targets[None] for one in (self, *others)])[0]
        return replace(self, values=values, targets=targets, index=self.index._replace(patients=None))

    def training_rows(self, positions: np.ndarray, repeat: Tensor) -> TableRows:
        table, targets = torch.from_numpy(self.values), as_batch(self.targets.take(positions, axis=0), repeat)
        ids = self.index.patients
        patients = None if ids is None else as_batch(pd.factorize(np.asarray(ids))[0][positions], repeat)
        return TableRows(table, as_batch(positions, repeat), targets, patients=patients)

    def test_rows(self, positions: np.ndarray, repeat: Tensor, outcome: Outcome) -> "_TestTable":
        rows = TableRows(torch.from_numpy(self.values), as_batch(positions, repeat))
        return _TestTable(rows, self.targets.take(positions, axis=0), outcome)


@dataclass(frozen=True)
class _TestTable:
    rows: TableRows
    truth: np.ndarray
    outcome: Outcome

    def outputs(self, predict: Predictor) -> np.ndarray:
        outputs = of_all_repeats(checked(predict, self.rows, self.outcome).to("cpu", torch.float64))
        return outputs.repeat(len(self.truth), 0) if len(outputs) < len(self.truth) else outputs

    def scores(self, predict: Predictor, metrics: Sequence[str], resamples: Resamples) -> tuple[np.ndarray, np.ndarray]:
        outputs = self.outputs(predict)
        truth = self.truth.repeat(len(outputs), 0) if len(self.truth) < len(outputs) else self.truth
        finite = np.isfinite(outputs).reshape(len(outputs), -1).all(1)
        if finite.all():
            return score(outputs, truth, self.outcome, metrics, resamples), finite
        values = np.full((len(outputs) * len(resamples), len(metrics)), np.nan)
        if finite.any():
            values[finite] = score(outputs[finite], truth[finite], self.outcome, metrics)
        return values, finite


def checked(predict: Predictor, rows: TableRows, outcome: Outcome) -> Tensor:
    outputs, shape = predict(rows), (len(rows), *outcome.shape)
    if not isinstance(outputs, Tensor) or outputs.shape != shape:
        found = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs).__name__
        each = "one logit" if outcome.name == "binary" else f"the {outcome.name} outcome's outputs"
        raise FedbenchError(f"Predictions must be {each} per patient, of shape {shape}, not {found}.")
    return outputs


@dataclass(frozen=True)
class Tables(DataSource):
    """A table for each silo."""

    kind = "tables"
    batched = True

    load: Callable[[], TabularDataset]
    features: Features | None = None
    """The benchmark's own model columns. `Indicators` apply only to a model that needs numbers."""
    rescale: Callable[[Mapping[str, SiloTable]], Mapping[str, SiloTable]] | None = None
    """A published protocol's own scaling of the model's columns."""
    declared: tuple[Column, ...] | None = None
    """The columns of all silos, on a machine that does not hold all their tables."""

    @cached_property
    def dataset(self) -> TabularDataset:
        dataset = self.load()
        limits.check_sites(len(dataset))
        return dataset

    @property
    def silos(self) -> tuple[str, ...]:
        return tuple(self.dataset)

    @property
    def columns(self) -> tuple[Column, ...]:
        """The columns that some silo has."""
        return self.dataset.all_columns if self.declared is None else self.declared

    @property
    def synthetic(self) -> bool:
        return self.dataset.card.synthetic

    def sizes(self) -> Mapping[str, int]:
        return {silo: len(frame) for silo, frame in self.dataset.items()}

    def digest(self) -> str:
        return self.dataset.digest()

    def schema(self, encoder: Encoder | None, features: Features | None) -> TableSchema:
        own = features or self.features
        if own is not None and not isinstance(own, Indicators):
            return TableSchema(self.columns, own)
        if encoder is None:
            # Only a benchmark's own indicators say which columns every silo has.
            return TableSchema(self.columns if own else unknown_anywhere(self.columns), None)
        if own is None:
            return TableSchema(self.columns, encoder(self.columns))
        # A study of some of the silos may lack some of the columns.
        present = {column.name for column in self.columns}
        return TableSchema(self.columns, Indicators(tuple(one for one in own.columns if one.name in present)))

    def index(self, silo: str, outcome: Outcome) -> RowIndex:
        dataset = self.dataset
        patients, times = (given[silo] if given else None for given in (dataset.patient_ids, dataset.times))
        return RowIndex(outcome.strata(self._targets(silo, outcome)), patients, times)

    def open(self, schema: TableSchema, outcome: Outcome) -> Mapping[str, SiloTable]:
        tables = {
            silo: SiloTable(
                np.array(schema.encode(frame), order="C"), self._targets(silo, outcome), self.index(silo, outcome)
            )
            for silo, frame in self.dataset.items()
        }
        return self.rescale(tables) if self.rescale else tables

    def differences(self, outcome: Outcome) -> dict[str, float]:
        return differences.between_sites(self.dataset, outcome)

    def reopened(self) -> Self:
        return replace(self)

    def _targets(self, silo: str, outcome: Outcome) -> np.ndarray:
        known = vars(self).setdefault("_known_targets", {})
        if known.get(silo, (None,))[0] is not outcome:
            if fault := outcome.fault_in(frame := self.dataset[silo]):
                raise FedbenchError(f"Every patient's outcome must be {fault}. At silo {silo!r}, some is not.")
            known[silo] = outcome, outcome.targets(frame)
        return known[silo][1]
