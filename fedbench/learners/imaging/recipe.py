"""How a network is optimized."""

import math
from dataclasses import dataclass, field

from fedbench.core import Training
from fedbench.utils.errors import FedbenchError, unknown_name

SCHEDULES = ("restart", "continuous")
POLY_EXPONENT = 0.9


@dataclass(frozen=True)
class TrainerSettings:
    """SGD with Nesterov momentum and a polynomial decay by epoch. The defaults are nnU-Net's."""

    schedule: str = "continuous"
    """`continuous` is one decay over all rounds. `restart` begins the decay and the momentum anew in each round."""
    epoch_steps: int = 250
    momentum: float = 0.99
    weight_decay: float = 3e-5
    max_gradient_norm: float = 12.0
    positive_share: float | None = None
    """The share of patches that come from cases with a lesion. None draws all cases alike, as nnU-Net does."""
    mixed_precision: bool = True
    """float16 on a GPU, and bfloat16 on a CPU that has instructions for it."""
    workers: int | None = field(default=None, repr=False)
    """Processes that augment. None is up to 12 with a GPU, and 0 without. It changes no result, nor a job's folder."""
    channels_last: bool | None = None
    compiled: bool | None = None
    fused: bool | None = None
    augment_on_device: bool | None = None
    """None leaves these four to the `Hardware`."""

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES:
            raise unknown_name("schedule", self.schedule, SCHEDULES)
        shares = [self.momentum] if self.positive_share is None else [self.momentum, self.positive_share]
        if self.epoch_steps < 1 or not all(0 < share < 1 for share in shares):
            raise FedbenchError("epoch_steps must be at least 1, and momentum and positive_share between 0 and 1.")

    def continues(self, training: Training) -> bool:
        """Steps past the last round, as in fine-tuning, get a decay of their own: the common one has reached 0."""
        return self.schedule == "continuous" and training.round < training.rounds

    def rate(self, training: Training, step: int) -> float:
        before, rounds = (training.round, training.rounds) if self.continues(training) else (0, 1)
        epoch = (before * training.steps + step) // self.epoch_steps
        return training.rate * (1 - epoch / math.ceil(rounds * training.steps / self.epoch_steps)) ** POLY_EXPONENT
