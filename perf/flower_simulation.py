"""One repeat of 20-round FedAvg on all 11 leave-one-out federations: batched in process, and in Flower's simulation.

python perf/flower_simulation.py [--benchmark prostate] [--repeats 200] [--federations 2]

The Flower side is a bare app with the stock FedAvg and NumPy clients. It times `--federations` of the 11 and scales up.
Start-up is left out of both. Splitting and scoring count only against fedbench. Both must predict the same.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def prepare(name: str, repeats: int, federations: int, folder: Path) -> tuple[float, float, list[np.ndarray]]:
    """fedbench's wall and CPU seconds per repeat, and its logits in repeat 0. Saves that repeat's rows for Flower."""
    from fedbench import benchmarks
    from fedbench.engine import arms
    from fedbench.engine.executor import run_tasks
    from fedbench.engine.experiment import Draw
    from fedbench.engine.local import predictions
    from fedbench.engine.options import Options
    from fedbench.engine.tasks import Task
    from fedbench.strategies.fedavg import FedAvg

    benchmark = benchmarks.get(name)
    experiment, silos = benchmark.experiment(benchmark.seed), benchmark.silos
    task = Task((FedAvg(),), tuple(arms.free_riding(silo, silos) for silo in silos))
    run_tasks(experiment, [task], ["auc"], Options(range(2), benchmark.seed), benchmark.chunk)
    wall, cpu = time.perf_counter(), time.process_time()
    run_tasks(experiment, [task], ["auc"], Options(range(repeats), benchmark.seed), benchmark.chunk)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu

    draw = Draw(experiment, np.array([0]))
    for number, silo in enumerate(silos):
        design = np.pad(experiment.silos[silo].values, ((0, 0), (1, 0)), constant_values=1)
        train, test = (rows[0] for rows in draw.split(silo))
        np.savez(folder / f"{number}.npz", x=design[train], y=experiment.targets[silo][train], test=design[test])
    plan = {"silos": len(silos), "federations": federations, **vars(benchmark.budget)}
    (folder / "plan.json").write_text(json.dumps(plan))
    return wall / repeats, cpu / repeats, predictions(FedAvg(), task.arms[:federations], experiment, draw.repeats)


def simulate(folder: Path) -> None:
    import psutil
    from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import Grid, ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    plan = json.loads((folder / "plan.json").read_text())
    client, server, members = ClientApp(), ServerApp(), plan["silos"] - 1

    @client.train()
    def train(message: Message, context: Context) -> Message:
        (weights,), config = message.content["arrays"].to_numpy_ndarrays(), message.content["config"]
        position = context.node_config["partition-id"]
        rows = np.load(folder / f"{position + (position >= config['left-out'])}.npz")
        x, y, inverse = rows["x"], rows["y"], np.reshape(config["inverse-moments"], (len(weights), -1))
        for _ in range(plan["steps"]):
            residuals = (1 + np.tanh(x @ weights / 2)) / 2 - y
            gradient = x.T @ residuals / len(y) + np.r_[0, weights[1:]] / config["patients"]
            weights = weights - plan["rate"] * inverse @ gradient
        reply = {"arrays": ArrayRecord([weights]), "metrics": MetricRecord({"num-examples": len(y)})}
        return Message(RecordDict(reply), reply_to=message)

    def cpu_seconds() -> float:
        own = psutil.Process()
        return sum(sum(process.cpu_times()[:4]) for process in (own, *own.children(recursive=True)))

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        tables = [dict(np.load(folder / f"{number}.npz")) for number in range(plan["silos"])]

        def federate(left_out: int, rounds: int) -> list[float]:
            x = np.concatenate([table["x"] for number, table in enumerate(tables) if number != left_out])
            moments = (x.T @ x + np.diag(np.r_[0, np.ones(x.shape[1] - 1)] + 1e-9)) / len(x)
            inverse = np.linalg.inv(moments).ravel().tolist()
            config = ConfigRecord({"left-out": left_out, "patients": len(x), "inverse-moments": inverse})
            strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=members, min_available_nodes=members)
            result = strategy.start(grid, ArrayRecord([np.zeros(x.shape[1])]), rounds, train_config=config)
            return (tables[left_out]["test"] @ result.arrays.to_numpy_ndarrays()[0]).tolist()

        federate(0, 3)
        wall, cpu = time.perf_counter(), cpu_seconds()
        logits = [federate(left_out, plan["rounds"]) for left_out in range(plan["federations"])]
        scale = plan["silos"] / plan["federations"]
        seconds = {"wall": scale * (time.perf_counter() - wall), "cpu": scale * (cpu_seconds() - cpu)}
        (folder / "flower.json").write_text(json.dumps({**seconds, "logits": logits}))

    config = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": {"include_dashboard": False}}
    run_simulation(server, client, members, backend_config=config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--benchmark", default="prostate", choices=["prostate", "prostate-synthetic"])
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--federations", type=int, default=2, choices=range(1, 12))
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return simulate(arguments.inside)
    from fedbench.runtimes.processes import last_lines, running

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        wall, cpu, logits = prepare(arguments.benchmark, arguments.repeats, arguments.federations, folder)
        with running([sys.executable, __file__, "--inside", folder], folder / "log", isolated=True) as process:
            process.wait()
        if not (folder / "flower.json").exists():
            sys.exit(last_lines(folder / "log", 30))
        flower = json.loads((folder / "flower.json").read_text())
    difference = max(np.abs(ours[0] - theirs).max() for ours, theirs in zip(logits, flower["logits"], strict=True))
    print(f"{arguments.benchmark}, seconds per repeat. Largest difference in a logit: {difference:.1e}")
    for clock, ours in (("wall", wall), ("cpu", cpu)):
        print(f"{clock:>4}: fedbench {ours:.4f}, Flower {flower[clock]:.1f}, ratio {flower[clock] / ours:,.0f}")
    return sys.exit(int(difference > 1e-6))


if __name__ == "__main__":
    main()
