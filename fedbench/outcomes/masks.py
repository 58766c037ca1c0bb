"""A class for each pixel or voxel, of which class 0 is the background."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedbench.metrics.metric import Metric
from fedbench.metrics.overlap import UNDEFINED_WHEN, mean_over_labels
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.classes import MAX_CLASSES
from fedbench.utils.errors import FedbenchError

_SMOOTHING = 1e-5


@dataclass(frozen=True)
class Masks(Outcome):
    """An image's outputs are (classes, ...) logits, and its target holds each pixel's position in `classes`."""

    name = "masks"
    criterion = "log_loss"

    classes: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", tuple(self.classes))
        if not 2 <= len(set(self.classes)) == len(self.classes) <= MAX_CLASSES:
            raise FedbenchError(f"Masks need from 2 to {MAX_CLASSES} classes, each named once, the background first.")

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.classes),)

    @cached_property
    def metrics(self) -> Mapping[str, Metric]:
        titles = {"dice": "Dice"} | {f"dice_{name}": f"Dice of {name}" for name in self.classes[1:]}
        overlaps = {
            name: Metric(partial(self._mean, name), title, undefined_when=UNDEFINED_WHEN)
            for name, title in titles.items()
        }
        return overlaps | {"log_loss": Metric(partial(self._mean, "log_loss"), "log loss", "lower", "plain")}

    def by_image(self, outputs: Tensor, targets: Tensor) -> dict[str, np.ndarray]:
        """Return each metric's values for `mean_over_labels`. Dice is NaN where a class is neither there nor marked."""
        logits, truth = outputs.flatten(2), self._one_hot(targets)
        marked = self._one_hot(outputs.argmax(1))
        dice = (2 * (marked & truth).sum(2).double() / (marked.sum(2) + truth.sum(2)))[:, 1:]
        found = {f"dice_{name}": own for name, own in zip(self.classes[1:], dice.T, strict=True)}
        found |= {"dice": dice, "log_loss": -(logits.double().log_softmax(1) * truth).sum(1).mean(1)}
        return {name: values.numpy() for name, values in found.items()}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each image's soft Dice loss over the classes, plus its pixels' mean cross-entropy."""
        logs, truth = outputs.flatten(2).log_softmax(1), self._one_hot(targets).to(outputs.dtype)
        chances = logs.exp()
        overlap = (2 * (chances * truth).sum(2) + _SMOOTHING) / (chances.sum(2) + truth.sum(2) + _SMOOTHING)
        return (1 - overlap.mean(1) - (logs * truth).sum(1).mean(1)).sum()

    def base_rate(self, targets: np.ndarray) -> np.ndarray:
        return np.log(np.stack([(targets == code).sum(1) for code in range(self.outputs)], 1) + 0.5)

    def _one_hot(self, codes: Tensor) -> Tensor:
        return codes.flatten(1)[:, None] == torch.arange(self.outputs, device=codes.device)[:, None]

    def _mean(self, name: str, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        pairs = zip(torch.from_numpy(outputs), torch.from_numpy(targets), strict=True)
        return np.array([mean_over_labels(self.by_image(*pair)[name]) for pair in pairs])
