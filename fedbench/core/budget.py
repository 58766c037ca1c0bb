"""What a benchmark lets every method spend."""

from __future__ import annotations

from dataclasses import dataclass

from fedbench.channels import PLAIN, channel_of
from fedbench.utils import keys
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.scalars import number, whole

OPTIMIZERS = ("adam", "adamw", "sgd", "momentum")


@dataclass(frozen=True)
class Budget:
    """What a benchmark gives every method."""

    rounds: int
    steps: int
    """Gradient steps in one call of `Silo.train`."""
    rate: float
    """The silos' learning rate, before a strategy's `pace`."""
    batch_size: int | None = None
    """None takes all of a silo's rows in each step."""
    epochs: int | None = None
    """If set, replaces `steps`: each silo passes over its rows this often, so large silos take more steps."""
    server_rate: float = 0.01
    """The step size of adaptive server optimizers, before a strategy's `server_pace`."""
    trials: int = 6
    """How many of a strategy's `candidates` are tried on held-out training rows. 1 turns tuning off."""
    participation: float = 1.0
    """The share of a federation's members that take part in each round."""
    channel: str = PLAIN
    """What replies become on their way: `plain`, `masked`, `int8`, or a share of their values, as in `topk:0.1`."""
    optimizer: str | None = None
    """One of `OPTIMIZERS`, for a torch network. None is the model's own."""

    def __post_init__(self) -> None:
        counts = dict.fromkeys(("rounds", "steps", "batch_size", "epochs", "trials"), whole)
        for name, convert in (counts | dict.fromkeys(("rate", "server_rate", "participation"), number)).items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, value := convert(name, value))
                if not value > 0:
                    raise FedbenchError(f"{name} must be above 0, not {value}.")
        if self.participation > 1:
            raise FedbenchError(f"participation is a share of the silos, up to 1, not {self.participation}.")
        channel_of(self.channel)
        if self.optimizer not in (None, *OPTIMIZERS):
            raise unknown_name("optimizer", str(self.optimizer), OPTIMIZERS)


keys.freeze(Budget, "Budget", "rounds", "steps", "rate", "batch_size", "epochs", "server_rate", "trials")
