"""One silo's torch datasets as `SiloData`. They run one repeat at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from fedbench.core import Predictor
from fedbench.data.base import Resamples, RowIndex
from fedbench.learners.networks.samples import Samples
from fedbench.learners.seeding import seeded
from fedbench.metrics.overlap import mean_over_labels
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.of_datasets import DatasetOutcome
from fedbench.outcomes.segmentation import Segmentation
from fedbench.utils.errors import FedbenchError

_MASKS_AT_ONCE, READ_AT_ONCE = 64, 8


@dataclass(frozen=True, eq=False)
class SiloSamples:
    """Implements `SiloData`."""

    samples: Samples
    index: RowIndex

    @cached_property
    def targets(self) -> np.ndarray:
        return _targets_of(self.samples).numpy()

    def pooled_with(self, others: Sequence[Self], outcome: Outcome) -> Self:
        return replace(self, samples=Samples.of([part for one in (self, *others) for part in one.samples.parts]))

    def training_rows(self, positions: np.ndarray, repeat: Tensor) -> Samples:
        return replace(self.samples, owners=self._owners).take(torch.from_numpy(positions[0]).long())

    @cached_property
    def _owners(self) -> Tensor | None:
        # Pooled silos have only the first one's index.
        if self.index.patients is None or self.index.size != len(self.samples):
            return None
        return torch.from_numpy(np.unique(self.index.patients, return_inverse=True)[1])

    def test_rows(self, positions: np.ndarray, repeat: Tensor, outcome: Outcome) -> "_TestSamples":
        return _TestSamples(self.training_rows(positions, repeat), cast(DatasetOutcome, outcome))


@dataclass(frozen=True)
class _TestSamples:
    rows: Samples
    outcome: DatasetOutcome

    def outputs(self, predict: Predictor) -> np.ndarray:
        return torch.cat([outputs for outputs, _ in self._pieces(predict)]).numpy()[None]

    def scores(self, predict: Predictor, metrics: Sequence[str], resamples: Resamples) -> tuple[np.ndarray, np.ndarray]:
        pieces = []
        for outputs, targets in self._pieces(predict):
            if not outputs.isfinite().all():
                return np.full((len(resamples), len(metrics)), np.nan), np.array([False])
            pieces.append(self._needed(outputs, targets, metrics))
        kept = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        return np.array([[self._value(name, kept, drawn) for name in metrics] for drawn in resamples]), np.array([True])

    def _pieces(self, predict: Predictor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield outputs with their targets. Masks come a few at a time, to spare memory."""
        count = math.ceil(len(self.rows) / _MASKS_AT_ONCE) if isinstance(self.outcome.base, Segmentation) else 1
        for positions in torch.arange(len(self.rows)).tensor_split(count):
            own = self.rows.take(positions)
            outputs, targets = predict(replace(own, labelled=False)), _targets_of(own)
            if not isinstance(outputs, Tensor) or len(outputs) != len(targets):
                raise FedbenchError(f"Predictions must be a tensor with a row for each of the {len(targets)} patients.")
            yield outputs.detach(), targets

    def _needed(self, outputs: Tensor, targets: Tensor, metrics: Sequence[str]) -> dict[str, np.ndarray]:
        """Return what the metrics need of each patient. Of masks, that is their scores."""
        outcome, base = self.outcome, self.outcome.base
        raw = (
            {"<outputs>": outputs.numpy(), "<targets>": targets.numpy()} if any(map(outcome.takes_raw, metrics)) else {}
        )
        if base is None:
            return raw
        if isinstance(base, Segmentation):
            return raw | base.by_image(*outcome.for_base(outputs, targets))
        logits, truth = outcome.as_arrays(outputs, targets)
        return raw | {"<logits>": logits, "<truth>": truth}

    def _value(self, metric: str, kept: dict[str, np.ndarray], drawn: np.ndarray | None) -> float:
        def of(name: str) -> np.ndarray:
            return (kept[name].copy() if drawn is None else kept[name][drawn])[None]

        compute = self.outcome.metric(metric).compute
        if not self.outcome.takes_raw(metric):
            return float(
                mean_over_labels(of(metric)[0]) if metric in kept else compute(of("<logits>"), of("<truth>"))[0]
            )
        try:
            return compute(of("<outputs>"), of("<targets>"))[0]
        except (ValueError, ZeroDivisionError):
            # A draw may hold one class, or no comparable pair.
            if drawn is None:
                raise
            return math.nan


def _targets_of(rows: Samples) -> Tensor:
    with seeded(0):
        batches = (rows.read(positions)[1] for positions in torch.arange(len(rows)).split(READ_AT_ONCE))
        targets = torch.cat([batch for batch in batches if batch is not None])
    return targets.float() if targets.is_floating_point() else targets
