"""An encoder cut in two: all before its last blocks, which is computed once, and the rest, in which adapters train."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fedbench.encoders.base import MASK, Inputs, PretrainedEncoder
from fedbench.encoders.cache import BATCH_SIZE, FrozenPart
from fedbench.learners.on_cuda import without_tf32
from fedbench.utils import keys
from fedbench.utils.errors import FedbenchError


def blocks_in(model: nn.Module, name: str) -> tuple[str, nn.ModuleList]:
    """Return the list of a transformer's blocks, with its name."""
    count = getattr(model.config, "num_hidden_layers", None)
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return path, module
    raise FedbenchError(f"{name} is no plain stack of transformer blocks, so it takes no adapters. Take --model head.")


class _Reached(Exception):
    """Ends a pass at the first block that is not frozen, with that block's input."""


def _stop(block: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    raise _Reached(arguments[0] if arguments else named["hidden_states"])


@dataclass(frozen=True, eq=False, kw_only=True)
class EarlyBlocks(FrozenPart):
    """Gives each item's (tokens, width + 1) hidden state. The last column is 1 for a token, and 0 for padding."""

    adapted: int
    """How many blocks come after them."""

    @property
    def key(self) -> str:
        return keys.digest(self.encoder.key, self.adapted)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        _, tokens, width = self._rows(self.encoder.example).shape
        return self.encoder.most_tokens or tokens, width

    def outputs(self, items: Sequence[Any]) -> Tensor:
        found = torch.zeros(len(items), *self.shape)
        for positions, inputs in self.encoder.batches(items, BATCH_SIZE):
            rows = self._rows(inputs)
            found[positions, : rows.shape[1]] = rows
        return found

    @cached_property
    def rest(self) -> "LastBlocks":
        """The rest of the encoder, once it is seen that the two parts give what the whole does."""
        encoder, rest = self.encoder, LastBlocks(self.encoder, self.adapted, self.shape[0])
        whole = encoder.encode(encoder.model, encoder.example)
        with suppress(FedbenchError):
            if torch.allclose(rest(self._rows(encoder.example)), whole, 1e-2, 1e-2):
                return rest
        raise FedbenchError(f"The last blocks of {encoder.name} do not run without the others. Take --model head.")

    def _rows(self, inputs: Inputs) -> Tensor:
        blocks = blocks_in(self._model, self.encoder.name)[1]
        if self.adapted > len(blocks):
            raise FedbenchError(f"{self.encoder.name} has {len(blocks)} blocks. Adapt that many at most.")
        with (
            torch.no_grad(),
            without_tf32(self.device),
            blocks[-self.adapted].register_forward_pre_hook(_stop, with_kwargs=True),
        ):
            try:
                self.encoder.encode(self._model, self._on_device(inputs))
            except _Reached as reached:
                hidden = reached.args[0].cpu()
        mask = inputs.get(MASK, torch.ones(hidden.shape[:2]))
        return torch.cat([hidden, mask[..., None].to(hidden)], 2)


class _Skipped(nn.Module):
    """Holds the place of a block that has been computed, so that the others keep their names."""

    def forward(self, hidden_states: Tensor, *others: Any, **named: Any) -> Tensor:
        return hidden_states


class _AtTokens(nn.Module):
    """A layer that treats each token alone, run at some tokens only. The others get 0."""

    def __init__(self, layer: nn.Module, tokens: list[int]) -> None:
        super().__init__()
        self.layer, self._tokens = layer, tokens

    def forward(self, hidden: Tensor) -> Tensor:
        found = torch.zeros_like(hidden)
        found[:, self._tokens] = self.layer(hidden[:, self._tokens])
        return found


class LastBlocks(nn.Module):
    """Turns the outputs of `EarlyBlocks` into encodings. It stays in evaluation mode, as the frozen part was."""

    def __init__(self, encoder: PretrainedEncoder, adapted: int, tokens: int) -> None:
        super().__init__()
        self._encoder, self._adapted, model = encoder, adapted, encoder.model
        early = blocks_in(model, encoder.name)[1][:-adapted]
        self.model = copy.deepcopy(model, {id(block): _Skipped() for block in early})
        last = blocks_in(self.model, encoder.name)[1][-1]
        if hasattr(last, "mlp") and (read := encoder.tokens_read(tokens)):
            # This is two thirds of a block's work, and nothing reads it at the other tokens.
            last.mlp = _AtTokens(last.get_submodule("mlp"), read)
        self.eval()

    def train(self, mode: bool = True) -> "LastBlocks":
        return super().train(False)

    def forward(self, rows: Tensor) -> Tensor:
        # Padding that all items have is left out. A made-up batch of zeros has nothing else.
        rows = rows[:, : int(rows[..., -1].sum(1).max()) or None]

        def resume(block: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, Any]:
            hidden = rows[..., :-1].contiguous()
            return ((hidden, *arguments[1:]), named) if arguments else ((), named | {"hidden_states": hidden})

        first = blocks_in(self.model, self._encoder.name)[1][-self._adapted]
        with first.register_forward_pre_hook(resume, with_kwargs=True):
            return self._encoder.encode(self.model, self._encoder.stand_in(rows[..., -1]))
