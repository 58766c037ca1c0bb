"""The model that a user asks for in the place of a benchmark's own, and the device that it runs on."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from fedbench.core import Learner
from fedbench.learners.networks.architecture import Architecture
from fedbench.models import linear, mlp, network, trees
from fedbench.models.network import NETWORK
from fedbench.models.spec import ModelSpec, Problem
from fedbench.outcomes.base import Outcome
from fedbench.strategies.fedavg import FedAvg
from fedbench.user_code.blame import blamed_on_user
from fedbench.user_code.sources import Source, is_python_file
from fedbench.utils.errors import FedbenchError, unknown_name

BUILT_IN: dict[str, Callable[[Outcome], ModelSpec]] = {"linear": linear.spec, "mlp": mlp.spec, "trees": trees.spec}
LEARNER = "learner"
DEVICES = ("cpu", "cuda", "mps")

ModelLike = str | Path | Callable[..., Any]


@dataclass(frozen=True)
class ModelChoice:
    """A model by its name, or a user's own. Nothing is executed until a learner is needed."""

    kind: str
    """One of `BUILT_IN`, or `NETWORK` or `LEARNER`."""
    name: str
    source: Source | None = None
    given: Callable[..., Any] | None = None
    """A network or a learner that came as a Python object."""
    all_buffers: bool = False
    """As `Architecture` has it."""

    @staticmethod
    def of(model: ModelLike) -> "ModelChoice":
        if isinstance(model, Path) or (isinstance(model, str) and is_python_file(model)):
            source = Source.read(model)
            with blamed_on_user():
                defined = {getattr(node, "name", "") for node in ast.parse(source.text, source.path).body}
            kind = LEARNER if LEARNER in defined and "model" not in defined else NETWORK
            return ModelChoice(kind, slug(Path(model).stem), source)
        if isinstance(model, str):
            kind = "linear" if model == "logistic" else model
            if kind not in BUILT_IN:
                raise unknown_name("model", model, [*BUILT_IN, "FILE.py"])
            return ModelChoice(kind, kind)
        return ModelChoice(NETWORK, slug(Architecture.of(model).name), given=model)

    @property
    def key(self) -> str | None:
        """What tells it from any other, if something does."""
        return self.kind if self.kind in BUILT_IN else self.source.code_key if self.source else None

    def spec_for(self, kind_of_data: str, outcome: Outcome, own: ModelSpec) -> ModelSpec:
        if kind_of_data == "datasets" and self.kind == NETWORK:
            return network.on_datasets(self.architecture, own.budget)
        if kind_of_data != "tables":
            taken = "a network, as --model FILE.py" if kind_of_data == "datasets" else "`fedbench train --network`"
            raise FedbenchError(f"The model {self.name} is for tables. This benchmark takes {taken}.")
        if self.kind == LEARNER:
            offers = frozenset({"tabular"})
            return replace(linear.spec(outcome), kind=LEARNER, learner=self._learner, offers=offers, alone=FedAvg())
        return network.on_tables(self.architecture) if self.kind == NETWORK else BUILT_IN[self.kind](outcome)

    def architecture(self) -> Architecture:
        file = self.source.path if self.source else None
        return replace(Architecture.of(self._function, file), all_buffers=self.all_buffers)

    def _learner(self, problem: Problem) -> Learner:
        with blamed_on_user():
            return self._function(len(problem.schema.columns), problem.outcome)

    @cached_property
    def _function(self) -> Callable[..., Any]:
        if self.source is None:
            if self.given is None:
                raise FedbenchError(f"The model {self.name} was a Python object. To be run again, it must be a file.")
            return self.given
        if not callable(found := self.source.execute().get(LEARNER if self.kind == LEARNER else "model")):
            raise FedbenchError(
                f"{self.source.path} must define model(inputs, outputs), which returns a torch.nn.Module, or "
                "learner(inputs, outcome)."
            )
        return found


def slug(name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", name.lower())) or "own"


def checked_device(name: str) -> str:
    """Return a device's name, such as `cuda:1`, if this machine has it."""
    kind, _, number = str(name).partition(":")
    if kind not in DEVICES or not (number.isdecimal() or name == kind):
        raise unknown_name("device", str(name), DEVICES)
    module = torch.get_device_module(kind)
    if not module.is_available() or int(number or 0) >= module.device_count():
        raise FedbenchError(f"There is no device {name} here, or this build of torch cannot use it. Take --device cpu.")
    return str(name)
