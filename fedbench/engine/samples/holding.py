"""Datasets as a `Holding`, for one training seed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedbench import keys
from fedbench.core import Predictor
from fedbench.engine.arms import Member, Target
from fedbench.engine.samples.data import TEST, TRAIN, SampleData
from fedbench.engine.samples.outcome import DatasetOutcome
from fedbench.engine.tables.experiment import VALIDATION_SHARE
from fedbench.errors import FedbenchError
from fedbench.learners.networks.samples import Samples
from fedbench.learners.seeding import seeded
from fedbench.metrics.overlap import mean_over_labels
from fedbench.outcomes.masks import Masks

_MASKS_AT_ONCE, _READ_AT_ONCE = 64, 8


def held_out(training_size: int) -> int:
    return max(round(VALIDATION_SHARE * training_size), 1)


@dataclass(frozen=True)
class SampleHolding:
    """Its scores are (1, draws, metrics). In tuning and on the way, the one draw is all patients."""

    data: SampleData
    outcome: DatasetOutcome
    metrics: Sequence[str]
    seed: int
    draws: Sequence[int | None]
    """The number of each bootstrap draw of the test patients. None takes them as they are."""
    tuning: bool = False

    def training(self, member: Member) -> Samples:
        rows = self.data.samples(member.hospitals, TRAIN)
        if not self.tuning:
            return rows
        kept = [~self._is_held_out(hospital) for hospital in member.hospitals]
        return rows.take(torch.from_numpy(np.concatenate(kept)))

    def score(self, target: Target, predict: Predictor, final: bool) -> np.ndarray:
        silo, final = target.hospital, final and not self.tuning
        rows = self.data.samples([silo], TRAIN if self.tuning else TEST)
        rows = rows.take(torch.from_numpy(self._is_held_out(silo))) if self.tuning else rows
        draws = self.draws if final else [None]
        if (kept := self._kept(rows, predict)) is None:
            if final:
                raise FedbenchError(
                    f"The network predicted NaN or infinity for silo {silo!r}. Look at its test inputs."
                )
            return np.full((1, 1, len(self.metrics)), np.nan)
        values = []
        for draw in draws:
            drawn = None if draw is None else self._random("bootstrap", silo, draw).integers(len(rows), size=len(rows))
            values.append([self._value(name, kept, drawn) for name in self.metrics])
        return np.array([values])

    def _kept(self, rows: Samples, predict: Predictor) -> dict[str, np.ndarray] | None:
        """What the metrics need of each patient. Masks are reduced to their scores as they come, to spare memory."""
        outcome, base, pieces = self.outcome, self.outcome.base, []
        for positions in torch.arange(len(rows)).tensor_split(
            math.ceil(len(rows) / _MASKS_AT_ONCE) if isinstance(base, Masks) else 1
        ):
            own = rows.take(positions)
            outputs, targets = predict(replace(own, labelled=False)), _targets_of(own)
            if not isinstance(outputs, Tensor) or len(outputs) != len(targets):
                raise FedbenchError(f"Predictions must be a tensor with a row for each of the {len(targets)} patients.")
            if not (outputs := outputs.detach()).isfinite().all():
                return None
            piece: dict[str, np.ndarray] = {}
            if any(map(outcome.takes_raw, self.metrics)):
                piece |= {"<outputs>": outputs.numpy(), "<targets>": targets.numpy()}
            if isinstance(base, Masks):
                piece |= base.by_image(*outcome.for_base(outputs, targets))
            elif base is not None:
                logits, truth = outcome.for_base(outputs.double(), targets)
                piece |= {
                    "<logits>": logits.numpy(),
                    "<truth>": truth.numpy().astype("u1" if base.name == "binary" else float),
                }
            pieces.append(piece)
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    def _value(self, metric: str, kept: dict[str, np.ndarray], drawn: np.ndarray | None) -> float:
        def of(name: str) -> np.ndarray:
            return (kept[name].copy() if drawn is None else kept[name][drawn])[None]

        compute = self.outcome.metric(metric).compute
        if not self.outcome.takes_raw(metric):
            return (
                float(mean_over_labels(of(metric)[0])) if metric in kept else compute(of("<logits>"), of("<truth>"))[0]
            )
        try:
            return compute(of("<outputs>"), of("<targets>"))[0]
        except (ValueError, ZeroDivisionError):
            # A draw may hold one class, or no comparable pair.
            if drawn is None:
                raise
            return math.nan

    def _is_held_out(self, hospital: str) -> np.ndarray:
        size = self.data.size(hospital, TRAIN)
        return self._random("validation", hospital).permutation(size) < held_out(size)

    def _random(self, *purpose: str | int) -> np.random.Generator:
        return np.random.default_rng(int(keys.digest(self.seed, *purpose), 16))


def _targets_of(rows: Samples) -> Tensor:
    with seeded(0):
        batches = (rows.read(positions)[1] for positions in torch.arange(len(rows)).split(_READ_AT_ONCE))
        targets = torch.cat([batch for batch in batches if batch is not None])
    return targets.float() if targets.is_floating_point() else targets
