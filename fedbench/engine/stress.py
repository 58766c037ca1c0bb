"""Spoiled training rows and faulty sites. Test rows are untouched, so a stressed run pairs with a clean one.

Each repeat draws anew which silos and rows are hit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedbench.core import Predictor, Rows
from fedbench.core.stress import DIRICHLET, FAULT, FAULTY, LABEL_NOISE, Stress, amount_of
from fedbench.data.base import SiloData, TestRows
from fedbench.engine.arms import Member, Target
from fedbench.engine.experiment import Draw
from fedbench.engine.trial_data import SplitData
from fedbench.learners.networks.inputs import Inputs
from fedbench.learners.networks.samples import Samples
from fedbench.learners.rows import TableRows
from fedbench.runtimes.link import Reply, Request, is_methods
from fedbench.runtimes.site import Site
from fedbench.utils.batching import as_batch
from fedbench.utils.errors import FedbenchError
from fedbench.utils.randomness import Random


def split_data(draw: Draw, *given: Any) -> SplitData:
    """Return a trial's rows, spoiled as the budget's stress says."""
    stress, kinds = draw.experiment.budget.stress, {LABEL_NOISE: _Mislabelled, DIRICHLET: _Dealt, FAULTY: _MayBreak}
    return (kinds.get(Stress.of(stress).kind, SplitData) if stress else SplitData)(draw, *given)


def _generator(draw: Draw, repeat: int, *purpose: str) -> np.random.Generator:
    return np.random.default_rng([repeat, Random(torch.tensor(0), (draw.experiment.seed, "stress", *purpose)).stream])


@dataclass(frozen=True, eq=False, kw_only=True)
class _Relabelled(Samples):
    targets: Tensor
    """The targets of all the parts' items."""

    def read(self, positions: Tensor | None = None) -> tuple[Inputs, Tensor | None]:
        (x, y), index = super().read(positions), self.index if positions is None else self.index[positions]
        return x, None if y is None else self.targets[index].to(y.dtype)


class _Mislabelled(SplitData):
    """Data in which a share of half the silos' training rows has another class, or else another row's target."""

    def training(self, member: Member) -> Rows:
        if member not in self._training:
            (silo,), rows = member.hospitals, super().training(member)
            positions = self.draw.training(member)
            if isinstance(rows, TableRows):
                self._training[member] = replace(rows, labels=as_batch(self._noisy(silo, positions), self.repeat))
            else:
                self._training[member] = self._relabelled(silo, cast(Samples, rows), positions)
        return self._training[member]

    def test_rows(self, target: Target) -> TestRows:
        """The rows that tuning holds out are training rows, so their labels are as wrong."""
        if self.draw.tuning and target not in self._tested:
            rows, silo, positions = cast(Any, super().test_rows(target)), target.hospital, self.draw.scored(target)
            if isinstance(rows.rows, TableRows):
                self._tested[target] = replace(rows, truth=self._noisy(silo, positions))
            else:
                self._tested[target] = replace(rows, rows=self._relabelled(silo, rows.rows, positions))
        return super().test_rows(target)

    def _relabelled(self, silo: str, rows: Samples, positions: np.ndarray) -> Samples:
        targets = self.draw.experiment.silos[silo].targets.copy()
        if len(targets) != self.draw.experiment.silos[silo].index.size:
            raise FedbenchError("Label noise needs one target for each item. Take another --stress.")
        targets[positions[0]] = self._noisy(silo, positions)[0]
        return _Relabelled(rows.parts, rows.index, rows.labelled, targets=torch.from_numpy(targets))

    def _noisy(self, silo: str, positions: np.ndarray) -> np.ndarray:
        """Return the (repeats, rows, ...) targets of these positions."""
        draw, experiment = self.draw, self.draw.experiment
        data, trainers, outcome = experiment.silos[silo], sorted(experiment.trainers), experiment.outcome
        share, classes = amount_of(LABEL_NOISE, experiment.budget.stress), max(outcome.outputs, 2)
        positions = np.broadcast_to(positions, (len(draw.repeats), positions.shape[1]))
        targets = data.targets[positions]
        for repeat, rows, own in zip(draw.repeats.tolist(), positions, targets, strict=True):
            if silo in _generator(draw, repeat).permutation(trainers)[: math.ceil(len(trainers) / 2)] and len(rows):
                # Drawn for all of the silo's rows, so that the same ones are wrong in tuning.
                chances, others = _generator(draw, repeat, silo).random((2, data.index.size))[:, rows]
                if outcome.name in ("binary", "classes"):
                    steps = 1 + (others * (classes - 1)).astype(int)
                    wrong = (own + steps.reshape(-1, *[1] * (own.ndim - 1))) % classes
                else:
                    wrong = own[(others * len(own)).astype(int)]
                own[chances < share] = wrong[chances < share]
        return targets


class _Dealt(SplitData):
    """All training rows are dealt out anew. Each silo keeps its size, and favours labels by a Dirichlet draw."""

    def training(self, member: Member) -> Rows:
        if member not in self._training:
            (silo,) = member.hospitals
            self._training[member] = self._pooled.training_rows(self._shares[silo], self.repeat)
        return self._training[member]

    @cached_property
    def _trainers(self) -> tuple[str, ...]:
        return tuple(sorted(self.draw.experiment.trainers))

    @cached_property
    def _pooled(self) -> SiloData:
        return self.draw.experiment.pooled(self._trainers)

    @cached_property
    def _shares(self) -> dict[str, np.ndarray]:
        """Each silo's (repeats, rows) positions in the pooled rows."""
        draw, experiment, silos = self.draw, self.draw.experiment, self._trainers
        sizes = [draw.split(silo).train.shape[1] for silo in silos]
        strata = np.concatenate([experiment.silos[silo].index.strata for silo in silos])
        dealt, concentration = [], amount_of(DIRICHLET, experiment.budget.stress)
        pooled = np.broadcast_to(draw.training(Member(silos)), (len(draw.repeats), sum(sizes)))
        for repeat, rows in zip(draw.repeats.tolist(), pooled, strict=True):
            labels = strata[rows]
            if experiment.outcome.name in ("number", "counts"):
                values = self._pooled.targets[rows].ravel()
                labels = np.searchsorted(np.quantile(values, [0.25, 0.5, 0.75]), values)
            dealt.append([rows[own] for own in deal(labels, sizes, concentration, _generator(draw, repeat))])
        return dict(zip(silos, map(np.stack, zip(*dealt, strict=True)), strict=True))


def deal(
    labels: np.ndarray, sizes: Sequence[int], concentration: float, random: np.random.Generator
) -> list[np.ndarray]:
    """Return disjoint positions of these sizes. In turn, each silo draws from the rest by its weights of the labels."""
    weights = random.dirichlet(np.full(len(sizes), concentration), int(labels.max()) + 1).clip(1e-300)
    left, shares = np.arange(len(labels)), [np.arange(0)] * len(sizes)
    for silo in random.permutation(len(sizes)):
        # Gumbel's trick draws without replacement.
        order = np.argsort(-np.log(weights[labels[left], silo]) - random.gumbel(size=len(left)))
        shares[silo], left = np.sort(left[order[: sizes[silo]]]), left[order[sizes[silo] :]]
    return shares


class _MayBreak(SplitData):
    """A model that faulty silos have broken is a result. Where its output is not finite, it counts as 0."""

    def score(self, target: Target, predict: Predictor, final: bool) -> np.ndarray:
        if self.draw.tuning:
            return super().score(target, predict, final)
        return super().score(target, lambda rows: predict(rows).nan_to_num(0.0, 0.0, 0.0), final)


@dataclass(kw_only=True)
class _MaybeFaulty(Site):
    factor: Tensor

    def _step(self, request: Request) -> Reply:
        reply = super()._step(request)
        if not is_methods(request.step):
            return reply
        return tuple(map(self._spoiled, reply)) if isinstance(reply, tuple) else self._spoiled(reply)

    def _spoiled(self, part: Tensor) -> Tensor:
        return part * self.factor.to(part) if part.is_floating_point() else part


def with_faults(sites: list[Site]) -> list[Site]:
    """Return a federation's sites, of which as many are faulty as the stress says. One always stays sound."""
    if not (count := min(amount_of(FAULTY, sites[0].budget.stress), len(sites) - 1)):
        return sites
    draws = torch.stack([site.random.about("stress", site.name).uniform() for site in sites])
    factors = torch.where(draws.argsort().argsort() < count, FAULT, 1.0)
    return [
        _MaybeFaulty(**{field.name: getattr(site, field.name) for field in fields(site)}, factor=factor)
        for site, factor in zip(sites, factors, strict=True)
    ]
