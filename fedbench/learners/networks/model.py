"""A network behind the `Model` contract."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import hardshrink

from fedbench.core import Batch, Loss, Rows, Training
from fedbench.learners.descent import checked_loss, minibatches
from fedbench.learners.networks.inputs import Inputs, moved
from fedbench.learners.networks.network import HEAD, Network, Pass, dropout_mask
from fedbench.learners.networks.optimizers import Optimizer
from fedbench.learners.seeding import seeded_unless_batching
from fedbench.outcomes.base import Outcome
from fedbench.utils.batching import (
    batched,
    differentiated,
    gradient_of,
    in_every_repeat,
    with_gradient,
    with_ties_kept,
    without_gradient,
)
from fedbench.utils.errors import FedbenchError
from fedbench.utils.randomness import Random

NOTE, NOISE = "note/", 1e-13


class Feed(Protocol):
    """How one kind of rows reaches a network."""

    @property
    def at_once(self) -> int | None:
        """How many rows are predicted together. None is all of them, which are then in memory."""

    def read(self, rows: Rows, positions: Tensor | None, labelled: bool) -> tuple[Inputs, Tensor | None]:
        """The inputs and targets of the rows at these positions, or of all."""

    def conformed(self, outputs: Tensor) -> Tensor:
        """The network's outputs as the outcome takes them."""


@dataclass
class _Batch:
    """Implements `Batch`."""

    model: "TorchModel"
    x: Inputs
    y: Tensor
    positions: Tensor
    notes: dict[str, Tensor]
    random: Random | None
    pushes: list[Tensor] = field(default_factory=list)
    """Terms of value 0, whose gradient is what the passes took off the buffers. That finds the right place in the
    trained weights, however a method's loss has sliced or mixed them."""

    def outputs(self, weights: Tensor) -> Tensor:
        return self.model.feed.conformed(self._run(weights, None).outputs)

    def activations(self, weights: Tensor, layer: str | None = None) -> tuple[Tensor, Tensor]:
        outputs, activation, *_ = self._run(weights, layer or HEAD)
        assert activation is not None
        return self.model.feed.conformed(outputs), activation

    def loss(self, outputs: Tensor) -> Tensor:
        return self.model.outcome.loss(outputs, self.y) / len(self.y)

    def gradient(self, loss: Loss, weights: Tensor) -> tuple[Tensor, tuple[Tensor, dict[str, Tensor]]]:
        """Return the gradient of `loss`, with its value and the notes that its passes left."""

        def pushed(at: Tensor) -> tuple[Tensor, tuple[Tensor, dict[str, Tensor]]]:
            value = checked_loss(loss(at, self))
            return sum(self.pushes, value), (value.detach(), self.notes)

        return gradient_of(pushed, weights)

    def _run(self, weights: Tensor, layer: str | None) -> Pass:
        network = self.model.network
        weights = weights.to(network.device, network.dtype)
        if not weights.requires_grad:
            return network.run(weights, self.x, layer=layer)
        masks = partial(_drawn_mask, self.random.about(len(self.pushes))) if self.random else None
        done = network.run(weights, self.x, self.notes, masks=masks, layer=layer)
        if done.buffers:
            before = done.given_buffers
            change = before.detach() - torch.cat([buffer.detach().reshape(-1) for buffer in done.buffers])
            self.pushes.append(((before - before.detach()) * change).sum())
        else:
            self.pushes.append(weights.new_zeros(()))
        return done


def _drawn_mask(random: Random, call: int, share: float, shape: torch.Size) -> Tensor:
    return dropout_mask(random.about(call).uniform(*shape), share)


def _plain_loss(weights: Tensor, batch: Batch) -> Tensor:
    return batch.loss(batch.outputs(weights))


class TorchModel:
    """Implements `NetworkModel`. Weights rest on the CPU, and go to the device for the length of a call."""

    def __init__(self, network: Network, feed: Feed, outcome: Outcome) -> None:
        self.network, self.feed, self.outcome = network, feed, outcome

    @property
    def head(self) -> Tensor:
        return self.network.part("head")

    def part(self, name: str) -> Tensor:
        return self.network.part(name)

    def module_with(self, weights: Tensor) -> nn.Module:
        """Return the plain torch module that these weights stand for."""
        return self.network.module_with(weights)

    def initial_weights(self, random: Random) -> Tensor:
        def built(draws: np.ndarray) -> np.ndarray:
            return np.stack([self.network.initial_weights(int(draw * 2**32)) for draw in draws])

        return batched(built)(random.uniform())

    def predict(self, weights: Tensor, rows: Rows) -> Tensor:
        wanted, network = differentiated(weights), self.network
        if not wanted and not in_every_repeat(~network.has_negative_variance(weights)):
            raise FedbenchError(
                "The method has made one of batch norm's variances negative. A server's optimizer must leave "
                'them at their mean: torch.where(fed.part("buffers"), mean, stepped).'
            )
        weights = weights.to(network.device, network.dtype)
        with torch.set_grad_enabled(wanted), seeded_unless_batching(None, network.device):
            parts = [self.feed.conformed(network.run(weights, x).outputs).cpu() for x, _ in self._all(rows, False)]
        outputs = torch.cat(parts)
        return with_ties_kept(outputs) if outputs.dtype == torch.float64 else outputs

    def loss(self, weights: Tensor, rows: Rows) -> Tensor:
        """Return the loss in evaluation mode. A dataset's gradient is summed batch by batch, to keep no graphs."""
        if self.feed.at_once is None:
            return self.outcome.loss(self.predict(weights, rows), rows.y) / len(rows)
        network, wanted = self.network, differentiated(weights)

        def summed(at: Tensor) -> tuple[Tensor, Tensor]:
            at, total = at.to(network.device, network.dtype, copy=True).requires_grad_(wanted), 0.0
            patches = 0
            with torch.set_grad_enabled(wanted), seeded_unless_batching(None, network.device):
                for x, y in self._all(rows, True):
                    share = self.outcome.loss(self.feed.conformed(network.run(at, x).outputs), y) / len(rows)
                    patches += len(y)
                    if wanted:
                        share.backward()
                    total += share.item()
            gradient, scale = torch.zeros_like(at) if at.grad is None else at.grad, len(rows) / patches
            return weights.new_tensor(total * scale), gradient.to(weights) * scale

        return with_gradient(summed, weights)

    def batches(self, rows: Rows, labelled: bool = True) -> Iterator[Batch]:
        for positions in self._pieces(rows):
            x, y = self._read(rows, positions, labelled)
            yield _Batch(self, x, y, _or_all(positions, rows), self.network.notes(), None)

    def with_statistics_of(self, weights: Tensor, rows: Rows) -> Tensor:
        network = self.network
        if network.trainable == network.size or len(rows) < 2:
            return weights
        weights = weights.to(network.device, network.dtype)
        with torch.no_grad(), seeded_unless_batching(None, network.device):
            for count, (x, _) in enumerate(self._all(rows, False), 1):
                buffers = network.run(weights, x, measuring=count).buffers
                weights = torch.cat([weights[: network.trainable], *(buffer.reshape(-1) for buffer in buffers)])
        return weights.cpu()

    def train(self, weights: Tensor, rows: Rows, training: Training) -> Tensor:
        if training.noise is not None or training.teacher is not None:
            raise FedbenchError("A torch network takes neither differential privacy nor a teacher.")
        if len(weights) % self.network.size or (training.loss is None and len(weights) != self.network.size):
            raise FedbenchError(f"The weights have shape {tuple(weights.shape)}, not {(self.network.size,)}.")
        with seeded_unless_batching(training.random, self.network.device):
            return without_gradient(lambda start: self._train(start, rows, training), weights)

    def _train(self, start: Tensor, rows: Rows, training: Training) -> Tensor:
        network, memory = self.network, training.memory
        optimizer = Optimizer(start.to(network.device, network.dtype), training)
        order = minibatches(len(rows), training)
        notes = {name: memory.get(NOTE + name, note).to(note.device) for name, note in network.notes().items()}
        total: Tensor | float = 0.0

        def buffers_of(flat: Tensor) -> Tensor:
            return flat.view(-1, network.size)[:, network.trainable :]

        for step in range(training.steps):
            x, y = self._read(rows, positions := None if order is None else order[step], True)
            # Keyed draws are slower than torch's, and only tables need them, for their repeats to be batched.
            random = training.random.about("dropout", step) if self.feed.at_once is None else None
            weights = optimizer.weights
            batch = _Batch(self, x, y, _or_all(positions, rows), notes, random)
            gradient, (loss, notes) = batch.gradient(training.loss or _plain_loss, weights)
            buffers, total = buffers_of(weights) - buffers_of(gradient), total + loss
            buffers_of(gradient).zero_()
            if training.adjust is not None:
                gradient = training.adjust(weights.to("cpu", copy=True), gradient.cpu()).to(gradient)
            # A bias before batch norm has no gradient but rounding noise, which Adam and a proximal term would blow up.
            optimizer.step(hardshrink(gradient, NOISE) if gradient.dtype == torch.float64 else gradient)
            buffers_of(weights).copy_(buffers)
        memory |= {NOTE + name: note.cpu() for name, note in notes.items()}
        # A loss can be NaN while its gradient is finite, and that must not pass for training.
        return (optimizer.leave() + 0 * total).cpu()

    def _all(self, rows: Rows, labelled: bool) -> Iterator[tuple[Inputs, Tensor]]:
        return (self._read(rows, positions, labelled) for positions in self._pieces(rows))

    def _pieces(self, rows: Rows) -> Sequence[Tensor | None]:
        if self.feed.at_once is None:
            return [None]
        # Of even sizes, so that none is left with a single row.
        return torch.arange(len(rows)).tensor_split(-(-len(rows) // self.feed.at_once))

    def _read(self, rows: Rows, positions: Tensor | None, labelled: bool) -> tuple[Inputs, Tensor]:
        device, dtype = self.network.device, self.network.dtype
        x, y = self.feed.read(rows, positions, labelled)
        return moved(x, device, dtype), moved(torch.empty(0) if y is None else y, device, dtype)


def _or_all(positions: Tensor | None, rows: Rows) -> Tensor:
    return torch.arange(len(rows)) if positions is None else positions
