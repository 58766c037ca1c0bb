"""Many plain trainings of one small network as a single batch: those of several silos, candidates and repeats.

A step of such a network is mostly torch's overhead, which they then share. `TorchModel.train` defines the result.
"""

from typing import Any, NamedTuple, Protocol, cast
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import hardshrink
from torch.optim.adam import adam

from fedbench.core import Rows, Training
from fedbench.learners.descent import minibatches
from fedbench.learners.networks.model import NOISE, NOTE, TorchModel
from fedbench.learners.networks.network import Network, NetworkError, dropout_mask
from fedbench.outcomes.base import Outcome
from fedbench.utils.batching import differentiated, is_batching, rebatched, unbatched
from fedbench.utils.interleaving import is_gathered, together
from fedbench.utils.randomness import Random, uniform_of_each
from fedbench.utils.replay import Replayed

_MOST_VALUES = 2_000_000
"""The limit on a batch's weights and inputs. Beyond that, torch's overhead no longer counts."""
_ADAM: dict[str, Any] = {
    **{"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0},
    **{"fused": True, "amsgrad": False, "maximize": False},
}
"""torch's defaults. Its function is called without the class, whose first use imports the compiler, in seconds."""
_MOMENTS = ("exp_avg", "exp_avg_sq")
_UNFIT = WeakSet[Network]()


class _TableFeed(Protocol):
    def in_place(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """All inputs and targets, which must not be changed."""


class _Job(NamedTuple):
    """One call of `train`. Tensors have a leading axis of repeats, and `x` and `y` then one of steps."""

    model: "StackedModel"
    training: Training
    repeats: Tensor
    weights: Tensor
    x: Tensor
    y: Tensor
    memory: dict[str, Tensor]
    steps_so_far: float


class StackedModel(TorchModel):
    """A network on a table. Under Adam and its own loss, it trains along with whatever else is waiting to."""

    def train(self, weights: Tensor, rows: Rows, training: Training) -> Tensor:
        network, memory, repeat = self.network, training.memory, training.random.repeat
        special = training.loss or training.adjust or training.noise or training.teacher or training.weight_decay
        plain = not special and training.optimizer in (None, "adam") and weights.shape == (network.size,)
        if not (plain and network not in _UNFIT and (is_gathered() or is_batching())) or differentiated(weights):
            return super().train(weights, rows, training)
        order = minibatches(len(rows), training)
        order = torch.arange(len(rows)).expand(training.steps, -1) if order is None else order
        x, y = (_taken(one, order, repeat) for one in cast(_TableFeed, self.feed).in_place(rows))
        prefix = f"adam {network.size}/"
        first = {NOTE + name: note for name, note in network.notes().items()}
        first |= dict.fromkeys((prefix + name for name in _MOMENTS), torch.zeros(network.size, dtype=network.dtype))
        kept = {key: unbatched(memory.get(key, value), repeat) for key, value in first.items()}
        repeats, start = unbatched(repeat, repeat), unbatched(weights.to(network.dtype), repeat)
        job = _Job(self, training, repeats, start, x, y, kept, float(memory.get(prefix + "step", 0)))
        if (trained := together(_train_all, (network, job.x.shape[1:], job.steps_so_far), job)) is None:
            return super().train(weights, rows, training)
        memory |= {key: rebatched(value, repeat) for key, value in trained.memory.items()}
        memory[prefix + "step"] = torch.tensor(job.steps_so_far + training.steps)
        return rebatched(trained.weights, repeat)


def _taken(values: Tensor, order: Tensor, repeat: Tensor) -> Tensor:
    """Return `values[order]` for each repeat. This copies whole rows, and indexing under vmap copies single numbers."""
    values, order = unbatched(values, repeat), unbatched(order, repeat)
    starts = torch.arange(0, len(values) * values.shape[1], values.shape[1])
    return values.flatten(0, 1).index_select(0, (order + starts[:, None, None]).flatten()).unflatten(0, order.shape)


def _train_all(jobs: list[_Job]) -> list[_Job | None]:
    """Return the jobs with their new weights and memory, or None for each if the network cannot be batched."""
    first = jobs[0]
    size = max(_MOST_VALUES // (4 * first.weights.numel() + first.x.numel()), 1)
    try:
        return [job for start in range(0, len(jobs), size) for job in _train(jobs[start : start + size])]
    except Exception:
        # It draws for itself, or branches on data. A real fault comes up again when it trains alone.
        _UNFIT.add(first.model.network)
        return [None] * len(jobs)


def _train(jobs: list[_Job]) -> list[_Job]:
    network, counts = jobs[0].model.network, [len(job.repeats) for job in jobs]
    weights = torch.cat([job.weights for job in jobs])
    x, y = (torch.cat([getattr(job, name).transpose(0, 1) for job in jobs], 1) for name in ("x", "y"))
    memory = {key: torch.cat([job.memory[key] for job in jobs]) for key in jobs[0].memory}
    notes = {key: value for key, value in memory.items() if key.startswith(NOTE)}
    first, second = ([value] for key, value in memory.items() if not key.startswith(NOTE))
    rates = weights.new_tensor([[job.training.rate] for job in jobs for _ in job.repeats])
    steps_so_far, total = [torch.tensor(jobs[0].steps_so_far)], weights.new_zeros(len(weights))
    if (shape := x.shape[1:]) not in network.recorded:
        network.recorded[shape] = _Passes(network, jobs[0].model.outcome, weights[0], x[0, 0])
    passes, masks = network.recorded[shape], _Masks(jobs)
    for step in range(len(x)):
        dropped = [masks.of(("dropout", step, 0, call), *layer) for call, layer in enumerate(passes.dropouts)]
        losses, gradient, buffers, *left = passes.run(weights, x[step], y[step], *notes.values(), *dropped)
        notes, change = dict(zip(notes, left, strict=True)), torch.zeros_like(weights)
        adam([change], [gradient], first, second, [], steps_so_far, lr=1.0, **_ADAM)
        total += losses
        weights.addcmul_(change, rates)[:, network.trainable :] = buffers
    shares = {key: value.split(counts) for key, value in (memory | notes).items()}
    # A loss can be NaN while its gradient is finite, and that must not pass for training.
    trained = (weights + 0 * total[:, None]).split(counts)
    return [
        job._replace(weights=trained[position], memory={key: own[position] for key, own in shares.items()})
        for position, job in enumerate(jobs)
    ]


class _Passes:
    """The forward and backward passes of a batch of trainings, for inputs of one shape."""

    def __init__(self, network: Network, outcome: Outcome, weights: Tensor, x: Tensor) -> None:
        if (dropouts := network.dropouts(weights, x)) is None:
            raise NetworkError("A record would repeat the draws of one pass.")
        self._network, self._outcome, self.dropouts = network, outcome, dropouts
        self.run = Replayed(self._run)

    def _run(self, weights: Tensor, *others: Tensor) -> list[Tensor]:
        """Return the losses, the gradients, the buffers and each note."""
        with torch.enable_grad():
            leaf = weights.detach().requires_grad_()
            losses, *left = torch.func.vmap(self._forward)(leaf, *others)
            gradient = hardshrink(torch.autograd.grad(losses.sum(), leaf)[0], NOISE)
        return [losses.detach(), gradient, *left]

    def _forward(self, weights: Tensor, x: Tensor, y: Tensor, *others: Tensor) -> list[Tensor]:
        notes = dict(zip(self._network.notes(), others, strict=False))
        masks = others[len(notes) :]
        done = self._network.run(weights, x.clone(), notes, masks=lambda call, *_: masks[call])
        buffers = [buffer.detach().reshape(-1) for buffer in done.buffers]
        loss = self._outcome.loss(done.outputs.reshape(len(y), *self._outcome.shape), y) / len(y)
        return [loss, torch.cat(buffers) if buffers else weights.detach()[:0].clone(), *notes.values()]


class _Masks:
    """Gives each job the dropout masks that it would get alone. Candidates share theirs, so each is drawn once."""

    def __init__(self, jobs: list[_Job]) -> None:
        sources: dict[Any, tuple[int, Random, np.ndarray]] = {}
        places, drawn = list[int](), 0
        for job in jobs:
            key = (job.training.random.key, *job.repeats.tolist())
            if key not in sources:
                sources[key], drawn = (drawn, job.training.random, job.repeats.numpy()), drawn + len(job.repeats)
            places += range(sources[key][0], sources[key][0] + len(job.repeats))
        self._sources, self._places = [source[1:] for source in sources.values()], torch.tensor(places)

    def of(self, purpose: tuple[str | int, ...], share: float, shape: torch.Size) -> Tensor:
        return dropout_mask(uniform_of_each(self._sources, purpose, shape), share).index_select(0, self._places)
