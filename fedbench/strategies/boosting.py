"""Gradient-boosted trees from summed histograms: the split search of Chen and Guestrin 2016, "XGBoost: a scalable tree
boosting system", in which a histogram is a sum over patients, and so over silos."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from fedbench.core import Federation, Silo, Strategy, TreeModel
from fedbench.utils.errors import FedbenchError

MAX_DEPTH = 8


@dataclass(frozen=True)
class Boosting(Strategy):
    """The global model is a forest. Each level of a tree takes a round, so a budget gives more of shallow trees."""

    needs = frozenset({"trees"})
    candidates = tuple(
        {"depth": depth, "shrinkage": shrinkage}
        for depth, shrinkage in ((3, 0.1), (2, 0.05), (1, 0.1), (2, 0.015), (5, 0.15), (1, 0.03))
    )

    depth: int = 3
    shrinkage: float = 0.1
    penalty: float = 5.0
    """Is added to each leaf's summed curvature."""

    def __post_init__(self) -> None:
        if not (1 <= self.depth <= MAX_DEPTH and self.shrinkage > 0 and self.penalty > 0):
            raise FedbenchError(f"depth must be from 1 to {MAX_DEPTH}, and shrinkage and penalty above 0.")

    def begin(self, silo: Silo, finished: Tensor, first: Tensor, tree: Tensor) -> Tensor:
        """`finished` holds the trees from number `first` on, of which this silo may have seen some."""
        model, state = cast(TreeModel, silo.model), silo.state
        state["outputs"] = state.get("outputs", 0.0) + model.predict(
            finished[state.get("seen", 0) - first :], silo.rows
        )
        state["seen"], state["slopes"] = first + len(finished), model.slopes(state["outputs"], silo.rows)
        return model.histograms(tree, 0, state["slopes"], silo.rows)

    def deepen(self, silo: Silo, tree: Tensor, level: Tensor) -> Tensor:
        return cast(TreeModel, silo.model).histograms(tree, int(level), silo.state["slopes"], silo.rows)

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        model, depth, sent = cast(TreeModel, fed.model), min(self.depth, fed.rounds), dict[str, int]()
        empty_tree = model.empty_tree(depth)
        forest = empty_tree[None][:0]
        for _ in range(fed.rounds // depth):
            first, tree, patients = min(sent.get(silo, 0) for silo in fed.sizes), empty_tree, sum(fed.sizes.values())
            sent |= dict.fromkeys(fed.sizes, len(forest))
            for level in range(depth):
                if level:
                    replies = fed.ask(self.deepen, tree, torch.tensor(level))
                else:
                    replies = fed.ask(self.begin, forest[first:], torch.tensor(first), tree)
                tree = model.grown(tree, level, patients * fed.mean(replies), self.penalty, self.shrinkage)
            forest = torch.cat([forest, tree[None]])
            yield forest
