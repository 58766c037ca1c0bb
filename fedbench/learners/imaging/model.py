"""A segmentation network behind the `Model` contract: one flat vector of weights in, and one out."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor, nn

from fedbench.core import Adjust, Training
from fedbench.learners.imaging.augmentation import Augmentation
from fedbench.learners.imaging.batches import Batch, Crops, batches
from fedbench.learners.imaging.cases import Cases
from fedbench.learners.imaging.hardware import Hardware
from fedbench.learners.imaging.plans import Plan
from fedbench.learners.imaging.recipe import TrainerSettings
from fedbench.learners.seeding import seeded
from fedbench.outcomes.segmentation import Segmentation
from fedbench.utils.batching import differentiated, with_gradient, without_gradient
from fedbench.utils.errors import FedbenchError
from fedbench.utils.randomness import Random

LOSS_BATCHES = 50
"""As many as nnU-Net validates on."""


class Parts(Protocol):
    """What a library contributes."""

    plan: Plan
    channels: int

    @property
    def augmentation(self) -> Augmentation | None:
        """What a device can do with `Crops`."""

    def network(self) -> nn.Module:
        """Newly initialized, from the global generator."""

    def heads(self, network: nn.Module) -> nn.Module: ...

    def criterion(self, network: nn.Module, images: Tensor, masks: list[Tensor]) -> Tensor: ...

    def sampler(self, cases: Cases, batch_size: int, crops: bool = False) -> Callable[[], Batch | Crops]:
        """Draws augmented patches, or else `crops`, from the global generators."""

    def logits(self, network: nn.Module, image: Tensor, device: torch.device) -> Tensor:
        """(classes, z, y, x), by sliding a window over the whole image."""


class SegmentationModel:
    """The weights are the network's parameters, each once, heads included. Its norms keep no running statistics."""

    def __init__(self, parts: Parts, recipe: TrainerSettings, contours: Segmentation | None = None) -> None:
        self.parts, self.recipe, self.hardware = parts, recipe, Hardware.find(recipe, parts.plan)
        self.outcome = contours or Segmentation()
        self.memory_format = self.hardware.memory_format_of(len(parts.plan.patch))
        if self.hardware.device.type == "cuda":
            # Every step has the same shapes, so the search for the fastest convolutions pays.
            torch.backends.cudnn.benchmark = True

    @cached_property
    def _criterion(self) -> Callable[[Tensor, list[Tensor]], Tensor]:
        """The training loss. Predictions are not compiled, as their windows come in other shapes."""
        criterion = partial(self.parts.criterion, self._network)
        return torch.compile(criterion) if self.hardware.compiled else criterion

    @cached_property
    def _network(self) -> nn.Module:
        with seeded(0):
            network = self.parts.network()
        return network.to(self.hardware.device, memory_format=self.memory_format)  # type: ignore[call-overload]

    @cached_property
    def _parameters(self) -> list[nn.Parameter]:
        return list(self._network.parameters())

    @property
    def head(self) -> Tensor:
        heads = set(self.parts.heads(self._network).parameters())
        return flatten([torch.full_like(one, one in heads, dtype=torch.bool) for one in self._parameters])

    def initial_weights(self, random: Random) -> Tensor:
        with seeded(random.seed()):
            return flatten(list(self.parts.network().parameters())).to(self.hardware.device)

    def network_with(self, weights: Tensor) -> nn.Module:
        """The model's one network, which holds `weights` until the next call."""
        with torch.no_grad():
            for parameter, part in zip(self._parameters, self._split(weights), strict=True):
                parameter.copy_(part)
        return self._network

    def train(self, weights: Tensor, rows: Cases, training: Training) -> Tensor:
        return without_gradient(lambda at: self._train(at, rows, training), weights)

    def _train(self, weights: Tensor, rows: Cases, training: Training) -> Tensor:
        if training.noise:
            raise FedbenchError("Segmentation networks offer no differential privacy. Leave epsilon unset.")
        recipe, hardware, memory = self.recipe, self.hardware, training.memory
        self.network_with(weights).train()
        optimizer = self._optimizer(memory.get("momentum") if recipe.continues(training) else None)
        scaler = torch.GradScaler(
            "cuda", float(memory.get("scale", 2**16)), enabled=hardware.low_precision == torch.half
        )
        draw = self.parts.sampler(rows, training.batch_size or self.parts.plan.batch_size, hardware.augments)
        with batches(draw, training.random.seed(), training.steps, hardware) as stream:
            for step, batch in enumerate(stream):
                optimizer.param_groups[0]["lr"] = recipe.rate(training, step)
                scaler.scale(self._loss_on(batch)).backward()
                scaler.unscale_(optimizer)
                norm = nn.utils.clip_grad_norm_(self._parameters, recipe.max_gradient_norm)
                # The scaler skips a step that overflowed, so a strategy must not count its gradient either.
                if training.adjust and (not scaler.is_enabled() or norm.isfinite()):
                    self._adjust(training.adjust)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        if recipe.continues(training):
            buffers = [optimizer.state[parameter].get("momentum_buffer") for parameter in self._parameters]
            memory["momentum"] = self._flatten_or_zero(buffers)
        if scaler.is_enabled():
            memory["scale"] = torch.tensor(scaler.get_scale())
        trained = flatten(self._parameters)
        if not trained.isfinite().all():
            raise FedbenchError(f"Training diverged in round {training.round + 1}. Lower the rate or the pace.")
        return trained

    def loss(self, weights: Tensor, rows: Cases) -> Tensor:
        """The mean over `LOSS_BATCHES` training batches, which are the same in every call."""
        wanted = differentiated(weights)
        return with_gradient(lambda at: self._mean_loss(at, rows, wanted), weights)

    def _mean_loss(self, weights: Tensor, rows: Cases, wanted: bool) -> tuple[Tensor, Tensor]:
        """With its gradient, which is summed batch by batch, because fifty batches' graphs would not fit in memory."""
        self.network_with(weights).train().zero_grad()
        sampler, losses = self.parts.sampler(rows, self.parts.plan.batch_size, self.hardware.augments), []
        with torch.set_grad_enabled(wanted), batches(sampler, 0, LOSS_BATCHES, self.hardware) as stream:
            for batch in stream:
                loss = self._loss_on(batch)
                if wanted:
                    (loss / LOSS_BATCHES).backward()
                losses.append(loss.detach())
        gradient = self._flatten_or_zero([parameter.grad for parameter in self._parameters])
        return torch.stack(losses).float().mean(), gradient

    def predict(self, weights: Tensor, rows: Cases) -> Tensor:
        """Return the (cases, z, y, x) logits of a lesion, or the (cases, classes, z, y, x) logits of the classes."""
        return without_gradient(lambda at: self._predict(at, rows), weights)

    @torch.no_grad()
    def _predict(self, weights: Tensor, rows: Cases) -> Tensor:
        network, maps = self.network_with(weights).eval(), []
        for volume in rows:
            with self.hardware.autocast():
                logits = self.parts.logits(network, torch.from_numpy(volume.image), self.hardware.device)
            logits = logits.float()
            maps.append((logits if self.outcome.classes else logits[1] - logits[0]).cpu())
        return torch.stack(maps)

    def _loss_on(self, batch: Batch | Crops) -> Tensor:
        device = self.hardware.device
        if isinstance(batch, Crops):
            assert self.parts.augmentation
            batch = self.parts.augmentation(batch, device)
        images = batch[0].to(device, non_blocking=True, memory_format=self.memory_format)
        masks = [mask.to(device, non_blocking=True) for mask in batch[1]]
        with self.hardware.autocast():
            return self._criterion(images, masks)

    def _optimizer(self, momentum: Tensor | None) -> torch.optim.SGD:
        recipe = self.recipe
        optimizer = torch.optim.SGD(
            self._parameters,
            momentum=recipe.momentum,
            weight_decay=recipe.weight_decay,
            nesterov=True,
            fused=self.hardware.fused or None,
        )
        optimizer.zero_grad()
        if momentum is None and self.hardware.fused:
            # The fused step would leave its new buffers uninitialized if the scaler skipped the first step.
            momentum = torch.zeros_like(flatten(self._parameters))
        if momentum is not None:
            for parameter, part in zip(self._parameters, self._split(momentum), strict=True):
                optimizer.state[parameter]["momentum_buffer"] = torch.empty_like(parameter).copy_(part)
        return optimizer

    def _adjust(self, adjust: Adjust) -> None:
        gradients = [parameter.grad for parameter in self._parameters]
        adjusted = adjust(flatten(self._parameters), self._flatten_or_zero(gradients))
        for gradient, part in zip(gradients, self._split(adjusted), strict=True):
            if gradient is not None:
                gradient.copy_(part)

    def _flatten_or_zero(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """nnU-Net's coarsest head is outside its loss, so it has neither gradient nor momentum."""
        pairs = zip(tensors, self._parameters, strict=True)
        return flatten([torch.zeros_like(parameter) if tensor is None else tensor for tensor, parameter in pairs])

    def _split(self, flat: Tensor) -> list[Tensor]:
        sizes = [parameter.numel() for parameter in self._parameters]
        if flat.shape != (sum(sizes),):
            raise FedbenchError(f"This network has {sum(sizes):,} weights, and got a tensor of {tuple(flat.shape)}.")
        return [part.view(like.shape) for part, like in zip(flat.split(sizes), self._parameters, strict=True)]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Return the tensors as one, in index order, so that silos with different memory formats agree.

    It stays on the tensors' device.
    """
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
