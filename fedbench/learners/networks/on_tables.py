"""A user's network on a table's columns, which are encoded as for the built-in MLP."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedbench.core import Strategy
from fedbench.learners.encoded import EncodingLearner
from fedbench.learners.encoding import Encoding
from fedbench.learners.networks.architecture import Architecture
from fedbench.learners.networks.model import TorchModel
from fedbench.learners.networks.network import Network, NetworkError
from fedbench.learners.networks.stacked import StackedModel
from fedbench.learners.rows import TableRows
from fedbench.outcomes.base import Outcome

_VALUES_AT_ONCE = 50_000_000


@dataclass(frozen=True, eq=False, kw_only=True)
class TableNetwork(EncodingLearner):
    architecture: Architecture
    offers = frozenset({"tabular", "network"})
    may_diverge = interleaves = True
    _networks: dict[int, Network] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_networks": {}}

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> TorchModel:
        assert survey is not None
        known = [column.name for column in self.columns if not column.may_be_unknown]
        ordinal = [column.name for column in self.columns if column.kind == "ordinal"]
        encoding = self.encoding_from(strategy, survey, patients).without_flags(known, ordinal)
        network = self.network(encoding.width)
        kind = StackedModel if _can_be_batched(network) else TorchModel
        return kind(network, _Feed(encoding, self.outcome), self.outcome)

    @property
    def most_inputs(self) -> int:
        """The number of inputs in a federation whose members have every column."""
        levels = (len(column.levels) - (column.kind == "ordinal") if column.levels else 1 for column in self.columns)
        return sum(levels) + sum(column.may_be_unknown for column in self.columns)

    def repeats_at_once(self, sizes: Collection[int]) -> int:
        """Return how many repeats to batch at silos of these sizes: fewer of a large network, and one in float32."""
        network = self.network(self.most_inputs)
        if not _can_be_batched(network):
            return 1
        # Each silo has weights, a reply and Adam's moments, and a pass holds about as much for 32 rows.
        return max(_VALUES_AT_ONCE // (network.size * (4 * len(sizes) + max(sizes) // 32)), 1)

    def network(self, inputs: int) -> Network:
        """Return the network, in float64 if it can be, so that neither batching nor the processor changes a result."""
        if inputs not in self._networks:
            try:
                network = self._new_network(inputs, torch.float32 if self.device == "mps" else torch.float64)
            except NetworkError:
                network = self._new_network(inputs, torch.float32)
            require_outputs(network, self.outcome.shape)
            self._networks[inputs] = network
        return self._networks[inputs]

    def _new_network(self, inputs: int, dtype: torch.dtype) -> Network:
        def build() -> torch.nn.Module:
            return self.architecture.build(inputs, self.outcome.outputs)

        return Network(
            build, torch.zeros(2, inputs, dtype=dtype), self.architecture, torch.device(self.device or "cpu")
        )


def _can_be_batched(network: Network) -> bool:
    return network.dtype == torch.float64 and network.device.type == "cpu"


def require_outputs(network: Network, shape: tuple[int, ...]) -> None:
    """Refuse a network that does not return logits of this shape for each of two patients."""
    if network.output_shape not in ((2, *shape), (2, *(shape or (1,)))):
        raise NetworkError(
            f"{network.called} returns shape {network.output_shape} for 2 patients, and must return "
            f"{(2, *(shape or (1,)))}."
        )
    if network.squashing:
        raise NetworkError(f"{network.called} must return logits. Leave out its last {network.squashing}.")


class _Feed:
    at_once = None

    def __init__(self, encoding: Encoding, outcome: Outcome) -> None:
        self._encoding, self._shape, self._inputs = encoding, outcome.shape, dict[TableRows, Tensor]()

    def read(self, rows: TableRows, positions: Tensor | None, labelled: bool) -> tuple[Tensor, Tensor | None]:
        if not labelled:
            return self._encoding.inputs(rows.x), None
        # A copy either way, since a network may change its inputs in place.
        x, y = self.in_place(rows)
        return (x.clone(), y.clone()) if positions is None else (x[positions], y[positions])

    def in_place(self, rows: TableRows) -> tuple[Tensor, Tensor]:
        if rows not in self._inputs:
            self._inputs[rows] = self._encoding.inputs(rows.x)
        return self._inputs[rows], rows.y

    def conformed(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(len(outputs), *self._shape)
