"""A user's network in fedbench, beside a bare torch loop and beside Flower's simulation. The data is synthetic.

    python perf/networks.py [convolutions] [flower] [memory]

`memory` needs a POSIX system.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TURNS, REPEATS, SILOS = 9, 100, 11


def convolutional(inputs: int, outputs: int) -> nn.Module:
    def block(before: int, after: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]

    features = [*block(inputs, 32), *block(32, 64), *block(64, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(128, outputs))


def small(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, outputs))


def convolutions() -> None:
    """Whole rounds of FedAvg at two silos, in turns with the same number of bare steps."""
    import fedbench
    from fedbench.engine import arms
    from fedbench.engine.experiment import Draw
    from fedbench.engine.in_process import LocalSilos
    from fedbench.engine.trial_data import SplitData
    from fedbench.engine.trials import Trial
    from fedbench.runtimes.server import Server
    from fedbench.strategies import FedAvg

    images = TensorDataset(torch.randn(512, 3, 32, 32), torch.randint(4, (512,)))
    benchmark = fedbench.federation(dict.fromkeys("ab", (images, images)), model=convolutional, outcome="classes")
    experiment, seed = benchmark.experiment(0), torch.tensor(0)
    conditions, data = experiment.conditions, SplitData(Draw(experiment, np.arange(1)), seed, "fedavg", None)
    trial = Trial(FedAvg(), arms.federated("ab"), np.arange(1))
    silos = LocalSilos(trial, conditions, seed, data)
    rounds = Server(trial.strategy, experiment.learner, benchmark.budget, silos, conditions.random(seed)).checkpoints()
    network, loader = convolutional(3, 4), DataLoader(images, benchmark.budget.batch_size, shuffle=True)
    optimizer = torch.optim.Adam(network.parameters(), benchmark.budget.rate)
    assert len(loader) == benchmark.budget.steps

    def bare() -> None:
        for x, y in (batch for _ in "ab" for batch in loader):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x), y).backward()
            optimizer.step()

    seconds = np.array([[cpu_seconds(rounds.__next__), cpu_seconds(bare)] for _ in range(1 + TURNS)])[1:]
    ratios = seconds[:, 0] / seconds[:, 1]
    print(f"A round costs {np.median(ratios):.3f} times the bare loop ({ratios.min():.3f} to {ratios.max():.3f}).")


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def flower() -> None:
    """One federation of 11 silos for 20 rounds. Start-up is left out of both, and scoring counts against fedbench."""
    import fedbench
    from fedbench import benchmarks
    from fedbench.models.choice import ModelChoice
    from fedbench.runtimes.processes import last_lines, running

    benchmark = benchmarks.get("prostate-synthetic").with_model(ModelChoice.of(small))
    benchmark = benchmark.with_budget(trials=1)
    options = {"references": False, "free_riders": 0}
    fedbench.run(benchmark, "fedavg", repeats=2, settings={"rounds": 1}, **options)
    ours = cpu_seconds(lambda: fedbench.run(benchmark, "fedavg", repeats=REPEATS, **options)) / REPEATS
    experiment = benchmark.experiment(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, (x, y) in enumerate((one.values, one.targets) for one in experiment.silos.values()):
            np.savez(folder / f"{number}.npz", x=(x - x.mean(0)) / (x.std(0) + 1e-9), y=y)
        (folder / "plan.json").write_text(json.dumps(vars(benchmark.budget)))
        with running([sys.executable, __file__, "--simulate", folder], folder / "log", isolated=True) as process:
            process.wait()
        if not (folder / "seconds").exists():
            sys.exit(last_lines(folder / "log", 30))
        theirs = float((folder / "seconds").read_text())
    print(f"CPU seconds a federation: fedbench {ours:.3f}, Flower {theirs:.1f}: {theirs / ours:.0f} times less.")


def simulate(folder: Path) -> None:
    import psutil
    from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import Grid, ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    plan, client, server = json.loads((folder / "plan.json").read_text()), ClientApp(), ServerApp()

    @client.train()
    def train(message: Message, context: Context) -> Message:
        rows, network = np.load(folder / f"{context.node_config['partition-id']}.npz"), small(8, 1)
        x, y = (torch.from_numpy(rows[name]).float() for name in "xy")
        network.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimizer = torch.optim.Adam(network.parameters(), plan["rate"])
        for batch in torch.randint(len(y), (plan["steps"], plan["batch_size"])):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(network(x[batch])[:, 0], y[batch]).backward()
            optimizer.step()
        reply = {"arrays": ArrayRecord(network.state_dict()), "metrics": MetricRecord({"num-examples": len(y)})}
        return Message(RecordDict(reply), reply_to=message)

    def spent() -> float:
        own = psutil.Process()
        return sum(sum(process.cpu_times()[:4]) for process in (own, *own.children(recursive=True)))

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=SILOS, min_available_nodes=SILOS)
        strategy.start(grid, ArrayRecord(small(8, 1).state_dict()), 3)
        started = spent()
        strategy.start(grid, ArrayRecord(small(8, 1).state_dict()), plan["rounds"])
        (folder / "seconds").write_text(str(spent() - started))

    config = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": {"include_dashboard": False}}
    run_simulation(server, client, SILOS, backend_config=config)


def peak_gigabytes(silos: int) -> float:
    """Of two rounds of FedAvg on a network of 4 million weights."""
    import fedbench

    rows = TensorDataset(torch.randn(8, 2000), torch.arange(8) % 2)
    benchmark = fedbench.federation(
        {f"site{number}": (rows, rows) for number in range(silos)},
        model=lambda inputs, outputs: nn.Sequential(nn.Linear(inputs, 2000), nn.Linear(2000, outputs)),
    )
    fedbench.run(benchmark, "fedavg", repeats=1, references=False, free_riders=0, settings={"rounds": 2, "steps": 1})
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def memory() -> None:
    for silos in (8, 64):
        peak = subprocess.check_output([sys.executable, __file__, "--peak", str(silos)], text=True)
        print(f"Peak memory with {silos} silos: {float(peak):.2f} GB")


if __name__ == "__main__":
    measures = {"convolutions": convolutions, "flower": flower, "memory": memory}
    match sys.argv[1:]:
        case ["--simulate", folder]:
            simulate(Path(folder))
        case ["--peak", count]:
            print(peak_gigabytes(int(count)))
        case names:
            for name in names or measures:
                measures[name]()
