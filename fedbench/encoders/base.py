"""The contract of a pretrained encoder, with how a benchmark applies it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fedbench.encoders import files
from fedbench.utils import keys
from fedbench.utils.errors import FedbenchError
from fedbench.utils.scalars import whole

Inputs = Mapping[str, Tensor]
MASK = "attention_mask"


class UnfitInput(ValueError):
    """An item that an encoder cannot read. The message says what it is, and the remedy."""


@dataclass(frozen=True)
class PretrainedEncoder(ABC):
    """A network of `transformers`. Nothing is loaded until something must be encoded."""

    reads: ClassVar[str]
    main_input: ClassVar[str]

    name: str
    """The encoder's ID on the Hugging Face hub, or its folder."""
    revision: str | None = None
    """A commit, branch or tag on the hub. Once `pinned`, it is a commit, or a sha256 of the folder's files."""
    _: KW_ONLY
    width: int | None = None
    """The length of an encoding, for a machine that is to know it without loading the encoder."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", str(self.name))

    def __getstate__(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)}

    def pinned(self) -> Self:
        name, revision = pinned(self.declared if self.revision else self.name)
        return replace(self, name=name, revision=revision)

    def swapped(self, declared: str) -> Self:
        """Return the encoder that `NAME@REVISION` declares, applied as this one is."""
        name, _, revision = declared.rpartition("@")
        same = (name, revision) == (self.name, self.revision)
        return self if same else replace(self, name=name, revision=revision, width=None)

    @property
    def declared(self) -> str:
        return f"{self.name}@{self.revision}"

    @property
    def key(self) -> str:
        """What tells its encodings from any others. Where its files lie is no part of that."""
        return keys.digest(self.reads, sorted((self.__getstate__() | {"name": "", "width": None}).items()))

    @property
    def model(self) -> nn.Module:
        model = files.load_model(self.name, str(self.revision))
        if model.main_input_name != self.main_input or model.config.is_encoder_decoder:  # type: ignore[union-attr]
            raise FedbenchError(f"{self.name} is no encoder of {self.reads}. Take one that is.")
        return model

    @cached_property
    def outputs(self) -> int:
        return self.width or self.encode(self.model, self.example).shape[1]

    @property
    def most_tokens(self) -> int | None:
        """The length of the longest input, if inputs differ in length."""
        return None

    @property
    @abstractmethod
    def example(self) -> Inputs:
        """A made-up batch of two."""

    @abstractmethod
    def checked(self, item: Any) -> Any:
        """Return one input in its plain form, or raise `UnfitInput`."""

    @abstractmethod
    def batches(self, items: Sequence[Any], size: int) -> list[tuple[list[int], Inputs]]:
        """Return the network's inputs for `checked` items, a batch at a time, each with its positions among them."""

    @abstractmethod
    def stand_in(self, mask: Tensor) -> Inputs:
        """Return the cheapest inputs that give the network's blocks this mask of (items, tokens)."""

    @abstractmethod
    def pooled(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        """Return a row for each item, from the network's last hidden state."""

    def tokens_read(self, count: int) -> list[int] | None:
        """Return which of so many tokens `pooled` reads, if it leaves some out."""
        return None

    def encode(self, model: nn.Module, inputs: Inputs) -> Tensor:
        return self.pooled(self._hidden(model, inputs), inputs)

    def _hidden(self, model: nn.Module, inputs: Inputs, **options: Any) -> Tensor:
        try:
            return model(**inputs, **options).last_hidden_state
        except (ValueError, IndexError, RuntimeError, AttributeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise FedbenchError(
                f"The encoder {self.name} failed on {self.reads} of shape {tuple(inputs[self.main_input].shape)}: "
                f"{str(error).partition(chr(10))[0].rstrip('.')}. Take an encoder that reads them."
            ) from error


def positive(name: str, value: Any) -> int | None:
    if value is not None and (value := whole(name, value)) < 1:
        raise FedbenchError(f"{name} must be above 0, not {value}.")
    return value


def pinned(given: str | Path) -> tuple[str, str]:
    """Return the name and the exact revision of `NAME` or `NAME@REVISION`. A folder may have an @ in its own name."""
    name, at, revision = str(given).rpartition("@")
    if not at or Path(given).is_dir():
        name, revision = str(given), ""
    name = str(Path(name).resolve()) if name and Path(name).is_dir() else name
    return name, files.revision_of(name, revision or None)
