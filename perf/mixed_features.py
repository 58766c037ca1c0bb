"""`fedbench reproduce spc-synthetic` beside a plain torch loop of LF2L's published recipe, on synthetic data.

python perf/mixed_features.py [--seeds 3] [--sizes 1 3 10]

All times are CPU times on one thread. The plain loop is timed on a few seeds and scaled to 30. It is spared work that
the table does: its local net doubles as LF2L's main net, β is 1 without cross-validation, and it has no lf2l-distill.
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from fedbench.benchmarks.spc import SPC_SYNTHETIC
from fedbench.engine.options import Options
from fedbench.reproductions.spc import SEEDS, compute

ROUNDS, ROUND_EPOCHS, EPOCHS, RATE, SERVER_RATE = 10, 100, 1500, 0.01, 0.1
SCALED_SEEDS = 5
SCALED = """
import sys, time
from fedbench.engine.options import Options
from fedbench.benchmarks.spc import spc_synthetic
from fedbench.reproductions.spc import compute
compute(spc_synthetic(size=0.01), Options(range(2), 0))
start = time.process_time()
compute(spc_synthetic(size=float(sys.argv[1])), Options(range(int(sys.argv[2])), 0))
print(time.process_time() - start)
"""


def network(inputs: int) -> nn.Sequential:
    hidden = [nn.Linear(inputs, 12), nn.ReLU(), nn.LayerNorm(12), nn.Dropout(0.2), nn.Linear(12, 6), nn.Sigmoid()]
    return nn.Sequential(*hidden, nn.Linear(6, 1))


def fit(net: nn.Module, x: torch.Tensor, y: torch.Tensor, epochs: int) -> nn.Module:
    negative, positive = (1 / (1 - (1 - 1 / len(y)) ** int((y == label).sum())) for label in (0, 1))
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(positive / negative))
    optimizer = torch.optim.AdamW(net.train().parameters(), RATE)
    for _ in range(epochs):
        optimizer.zero_grad()
        loss(net(x)[:, 0], y).backward()
        optimizer.step()
    return net.eval()


def fedadam(xs: list[torch.Tensor], ys: list[torch.Tensor]) -> nn.Sequential:
    net, patients = network(xs[0].shape[1]), sum(map(len, ys))
    server = torch.optim.Adam(net.parameters(), SERVER_RATE, betas=(0.9, 0.99))
    for _ in range(ROUNDS):
        trained = [fit(copy.deepcopy(net), x, y, ROUND_EPOCHS).parameters() for x, y in zip(xs, ys, strict=True)]
        for weight, *theirs in zip(net.parameters(), *trained, strict=True):
            weight.grad = sum((weight - one).detach() * len(y) / patients for one, y in zip(theirs, ys, strict=True))
        server.step()
    return net.eval()


@torch.no_grad()
def risk(net: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return net(x)[:, 0].sigmoid()


@torch.no_grad()
def embedding(net: nn.Sequential, x: torch.Tensor) -> torch.Tensor:
    p = risk(net, x)
    return net[:-1](x) * torch.exp(3 * (0.25 - p * (1 - p)))[:, None]


def one_hot(train: pd.DataFrame, test: pd.DataFrame) -> tuple[torch.Tensor, torch.Tensor]:
    both = pd.get_dummies(pd.concat([train, test]).drop(columns="label"), dummy_na=True)
    both["age"] = (both["age"] - train["age"].mean()) / train["age"].std()
    return torch.tensor(both.to_numpy(np.float32)).contiguous().split([len(train), len(test)])


def plain_seed(repeat: int) -> dict[tuple[str, str], float]:
    """Each registry's AUROC under each method, on the benchmark's own split."""
    torch.manual_seed(repeat)
    dataset, train, test = SPC_SYNTHETIC.dataset, {}, {}
    for silo, frame in dataset.items():
        split = SPC_SYNTHETIC.split(silo, SPC_SYNTHETIC.seed, np.array([repeat]))
        train[silo], test[silo] = frame.iloc[split.train[0]], frame.iloc[split.test[0]]
    ys = [torch.tensor(frame["label"].to_numpy(np.float32)) for frame in train.values()]
    sizes, test_sizes = ([len(frame) for frame in part.values()] for part in (train, test))
    pooled, pooled_test = pd.concat(train.values()), pd.concat(test.values())
    common = [*(column.name for column in dataset.common_columns), "label"]

    x, x_test = one_hot(pooled, pooled_test)
    centralized = risk(fit(network(x.shape[1]), x, torch.cat(ys), EPOCHS), x_test).split(test_sizes)
    x, x_test = one_hot(pooled[common], pooled_test[common])
    shared, shared_test = x.split(sizes), x_test.split(test_sizes)
    federated, aurocs = fedadam(list(shared), ys), {}
    for at, silo in enumerate(dataset):
        x, x_test = one_hot(train[silo], test[silo])
        local = risk(fit(network(x.shape[1]), x, ys[at], EPOCHS), x_test)
        prune = fit(nn.Linear(6, 1), embedding(federated, shared[at]), ys[at], EPOCHS)
        risks = {
            "local": local,
            "federated": risk(federated, shared_test[at]),
            "centralized": centralized[at],
            "lf2l": (local + risk(prune, embedding(federated, shared_test[at]))) / 2,
        }
        aurocs |= {(silo, method): roc_auc_score(test[silo]["label"], found) for method, found in risks.items()}
    return aurocs


def measure(*arguments: str) -> tuple[str, float, float]:
    """The output, CPU seconds and peak gigabytes of a Python process."""
    threads = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, env=threads) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(arguments)}")
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def compare(seeds: int) -> None:
    ours = compute(SPC_SYNTHETIC, Options(range(seeds), SPC_SYNTHETIC.seed))
    with tempfile.TemporaryDirectory() as folder:
        _, seconds, gigabytes = measure("-m", "fedbench", "reproduce", "spc-synthetic", "--out", f"{folder}/table")
    start = time.process_time()
    plain = pd.DataFrame([plain_seed(repeat) for repeat in range(seeds)]).mean()
    plain_seconds = (time.process_time() - start) / seeds * SEEDS
    table = pd.DataFrame({"plain": plain.to_numpy(), "fedbench": [ours[*key, "auroc"].mean() for key in plain.index]})
    table.index = [" ".join(key) for key in plain.index]
    table.loc["mean"] = table.mean()
    print(f"AUROC on synthetic data, over the first {seeds} seeds\n{table.round(4)}\n")
    print(f"{SEEDS} seeds: plain loop {plain_seconds:,.0f} s, fedbench {seconds:.0f} s with its start-up and report")
    print(f"{plain_seconds / seconds:.0f} times less CPU time (target: 5), in {gigabytes:.2f} GB (target: under 3)\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3, help="of the plain loop; 0 skips the comparison")
    parser.add_argument("--sizes", type=float, nargs="*", default=[1, 3, 10], help="times the published sizes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.seeds:
        compare(arguments.seeds)
    for size in arguments.sizes:
        output, _, gigabytes = measure("-c", SCALED, str(size), str(SCALED_SEEDS))
        print(f"size {size:g}: {float(output) / SCALED_SEEDS:.1f} s a seed, {gigabytes:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
