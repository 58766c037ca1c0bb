"""The model that a user asks for in the place of a benchmark's own, and the device that it runs on."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from fedbench.engine.sources import Source, is_python_file
from fedbench.errors import FedbenchError, unknown_name
from fedbench.learners.networks.architecture import Architecture

BUILT_IN = ("linear", "mlp", "trees")
NETWORK = "network"
DEVICES = ("cpu", "cuda", "mps")

ModelLike = str | Path | Callable[..., Any]


@dataclass(frozen=True)
class ModelChoice:
    kind: str
    """One of `BUILT_IN`, or `NETWORK`."""
    name: str
    source: Source | None = None
    given: Callable[..., Any] | None = None
    """A network that came as a Python object."""
    all_buffers: bool = False
    """As `Architecture` has it."""

    @staticmethod
    def of(model: ModelLike) -> "ModelChoice":
        if isinstance(model, Path) or (isinstance(model, str) and is_python_file(model)):
            return ModelChoice(NETWORK, slug(Path(model).stem), Source.read(model))
        if isinstance(model, str):
            kind = "linear" if model == "logistic" else model
            if kind not in BUILT_IN:
                raise unknown_name("model", model, [*BUILT_IN, "FILE.py"])
            return ModelChoice(kind, kind)
        return ModelChoice(NETWORK, slug(Architecture.of(model).name), given=model)

    @property
    def key(self) -> str | None:
        """What tells it from any other, if something does."""
        if self.kind != NETWORK:
            return self.kind
        return self.source.code_key if self.source else None

    @cached_property
    def architecture(self) -> Architecture:
        """This executes its file."""
        if self.source is None:
            if self.given is None:
                raise FedbenchError(f"The model {self.name} was a Python object. To be run again, it must be a file.")
            return Architecture.of(self.given)
        if not callable(found := self.source.execute().get("model")):
            raise FedbenchError(
                f"{self.source.path} must define model(inputs, outputs), which returns a torch.nn.Module."
            )
        return replace(Architecture.of(found, self.source.path), all_buffers=self.all_buffers)


def slug(name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", name.lower())) or "own"


def checked_device(name: str) -> str:
    """Such as `cuda:1`."""
    kind, _, number = str(name).partition(":")
    if kind not in DEVICES or not (number.isdecimal() or name == kind):
        raise unknown_name("device", str(name), DEVICES)
    module = torch.get_device_module(kind)
    if not module.is_available() or int(number or 0) >= module.device_count():
        raise FedbenchError(f"There is no device {name} here, or this build of torch cannot use it. Take --device cpu.")
    return str(name)
