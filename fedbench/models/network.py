"""A user's torch network, on tables or on torch datasets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import torch

from fedbench.core import Budget, Learner
from fedbench.learners.networks.architecture import Architecture
from fedbench.learners.networks.network import Network, NetworkError
from fedbench.learners.networks.on_samples import AdapterNetwork, SampleNetwork
from fedbench.learners.networks.on_tables import TableNetwork
from fedbench.learners.rescaled import in_any_unit
from fedbench.models.spec import ModelSpec, Problem
from fedbench.outcomes.of_datasets import DatasetOutcome
from fedbench.outcomes.segmentation import Segmentation
from fedbench.strategies.ffa_lora import LORA_A
from fedbench.utils.progress import log

NETWORK = "network"
DEVICES = ("cuda", "mps")

Maker = Callable[[], Architecture]
"""Called only when a learner is needed, since it may execute the user's file."""


def on_tables(architecture: Maker) -> ModelSpec:
    return ModelSpec(
        kind=NETWORK,
        learner=partial(_table_learner, architecture),
        offers=TableNetwork.offers,
        budget=Budget(rounds=20, steps=8, rate=0.01, batch_size=64, server_rate=0.1),
        pooled_budget=wider_batches,
        devices=DEVICES,
    )


def on_datasets(architecture: Maker, budget: Budget, at_once: int | None = None) -> ModelSpec:
    """Return the model of a network on torch datasets.

    `at_once` is how many items are predicted together. By default, only a batch is known to fit in memory.
    """
    return ModelSpec(
        kind=NETWORK,
        learner=partial(dataset_learner, architecture, at_once=at_once),
        offers=SampleNetwork.offers,
        budget=budget,
        pooled_budget=more_steps,
        devices=DEVICES,
    )


def wider_batches(budget: Budget, silos: int) -> Budget:
    """Return a budget in which one step of the pooled model sees as many patients as all silos of a federation do."""
    return replace(budget, batch_size=budget.batch_size and budget.batch_size * silos)


def more_steps(budget: Budget, silos: int) -> Budget:
    return replace(budget, steps=budget.steps * silos)


def _table_learner(architecture: Maker, problem: Problem) -> Learner:
    schema, outcome, _, device = problem
    network = TableNetwork(
        columns=schema.columns,
        any_offset=True,
        device=device,
        outcome=outcome,
        architecture=architecture(),
    )
    return in_any_unit(network, outcome)


def dataset_learner(architecture: Maker, problem: Problem, at_once: int | None = None) -> SampleNetwork:
    form, outcome = problem.schema, cast(DatasetOutcome, problem.outcome)
    if problem.device is None and torch.cuda.is_available():
        log.info("The network runs on the CPU. --device cuda takes the GPU.")
    at_once = at_once or problem.budget.batch_size or 32
    learner = SampleNetwork(architecture(), form.example, outcome, at_once, problem.device or "cpu")
    _require_outputs(network := learner.network, outcome)
    kind = AdapterNetwork if network.has_part(LORA_A) else SampleNetwork
    suited = kind(
        learner.architecture, learner.example, replace(outcome, squashing=network.squashing), at_once, learner.device
    )
    suited._built.append(network)
    return suited


def _require_outputs(network: Network, outcome: DatasetOutcome) -> None:
    base, found = outcome.base, network.output_shape
    if isinstance(base, Segmentation):
        channels = {base.outputs, 1} if base.outputs == 2 else {base.outputs}
        sound, wanted = len(found) > 2 and found[1] in channels, f"(2, {base.outputs}, ...)"
    else:
        shapes = [(2, *base.shape), (2, *(base.shape or (1,)))] if base else [(2, *found[1:])]
        sound, wanted = found in shapes, str(shapes[-1])
    if not sound:
        raise NetworkError(f"{network.called} returns shape {found} for 2 patients, and must return {wanted}.")
    if network.squashing and outcome.own_loss is None:
        raise NetworkError(
            f"{network.called} must return logits. Leave out its last {network.squashing}, or give its own loss=."
        )
