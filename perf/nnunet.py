"""What federation adds to a bare nnU-Net loop, and the server's memory by the number of silos. On synthetic phantoms.

python perf/nnunet.py [--pairs 5]

The bare loop is the stock trainer's `train_step` on the stock loader's batches, in the same precision and layout.
The federated side is FedAvg over two silos with the journal on disk. Neither validates.
"""

import argparse
import contextlib
import dataclasses
import io
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from fedbench.core import Budget, Learner
from fedbench.runtimes.journal import JournalLink
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Site
from fedbench.runtimes.store import Store
from fedbench.strategies.fedavg import FedAvg
from fedbench.utils.randomness import Random

PAPER_WEIGHTS = 44_577_932
RANDOM = Random(torch.tensor(0), ("perf",))


def overhead(pairs: int, folder: Path) -> None:
    from fedbench.benchmarks.picai import PICAI_PHANTOM as benchmark
    from fedbench.engine.arms import Member
    from fedbench.imaging.fold_data import FoldData
    from fedbench.learners.imaging.nnunet_parts import TRAINERS
    from fedbench.learners.imaging.nnunet_plans import CONFIGURATION, DATASET, plans_json

    learner, strategy = benchmark.learner_for(), FedAvg()
    budget, fold = dataclasses.replace(benchmark.budget, rounds=pairs + 1), FoldData(benchmark.data.prepared, 0)
    sites = [
        Site(name, fold.training(Member((name,))), strategy, learner, budget, RANDOM)
        for name in benchmark.design.clients
    ]
    server = Server(strategy, learner, budget, JournalLink(sites, Store(folder / "journal")), RANDOM)
    rounds, model = server.checkpoints(), learner.model(strategy, None, 1)

    os.environ["nnUNet_results"] = str(folder)  # noqa: SIM112
    with contextlib.redirect_stdout(io.StringIO()):
        plans = {**plans_json(learner.plan), "continue_training": False}
        trainer = TRAINERS[learner.loss](plans, CONFIGURATION, 0, DATASET, model.hardware.device)
    trainer.network, trainer.loss = model.network_with(server.initial_weights), trainer._build_loss()
    trainer.optimizer, _ = trainer.configure_optimizers()
    loaders = [model.parts.sampler(site.rows, budget.batch_size).loader for site in sites]

    def bare() -> None:
        for loader in loaders:
            for _ in range(budget.steps):
                batch = loader.generate_train_batch()
                batch["data"] = batch["data"].contiguous(memory_format=model.memory_format)
                with model.hardware.autocast():
                    trainer.train_step(batch)

    # The first pair warms up.
    times = [(cpu_seconds(bare), cpu_seconds(lambda: next(rounds))) for _ in range(pairs + 1)][1:]
    ratios = [federated / plain for plain, federated in times]
    print(f"A round of {budget.steps} steps at each of two silos, on synthetic data ({model.hardware}):")
    plain, federated = map(statistics.median, zip(*times, strict=True))
    print(f"  bare nnU-Net {plain:.2f} CPU s, federated {federated:.2f} CPU s")
    print(f"  federated / bare: {statistics.median(ratios):.3f} (from {min(ratios):.3f} to {max(ratios):.3f})")


def cpu_seconds(work: Any) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


class Idle(Learner):
    """A learner and model with as many weights as the paper's network, which trains in no time."""

    def model(self, *unused: object) -> "Idle":
        return self

    def initial_weights(self, random: Random) -> torch.Tensor:
        return torch.ones(PAPER_WEIGHTS)

    def train(self, weights: torch.Tensor, *unused: object) -> torch.Tensor:
        return weights + 1


def idle_round(silos: int, folder: Path) -> tuple[float, float]:
    """The peak resident MB and the CPU seconds of one round."""
    torch.set_num_threads(1)
    strategy, learner, budget = FedAvg(), Idle(), Budget(rounds=1, steps=1, rate=1)
    sites = [Site(str(number), range(10), strategy, learner, budget, RANDOM) for number in range(silos)]
    seconds = cpu_seconds(Server(strategy, learner, budget, JournalLink(sites, Store(folder)), RANDOM).run)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5, help="rounds to time on each side, in turn")
    pairs = parser.parse_args().pairs
    torch.set_num_threads(1)
    print(f"A round without training, of {PAPER_WEIGHTS:,} weights:")
    for silos in (2, 4, 16):
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            peak, seconds = fresh.submit(idle_round, silos, Path(folder)).result()
        print(f"  {silos:2} silos: peak memory {peak:,.0f} MB, {seconds:.1f} CPU s")
    with tempfile.TemporaryDirectory() as folder:
        overhead(pairs, Path(folder))


if __name__ == "__main__":
    main()
