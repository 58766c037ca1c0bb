"""Train on fedbench's silos with Flower's own FedAvg, and a plain torch model.

python examples/flower_stock_strategy.py [prostate]

By default the data is synthetic. Flower's simulation starts Ray, which looks for a cloud's metadata address. On Linux,
this keeps it from the network: unshare -rn sh -c 'ip link set lo up && python examples/flower_stock_strategy.py'
"""

import os
import sys

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", RAY_USAGE_STATS_ENABLED="0")

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from sklearn.metrics import roc_auc_score

import fedbench

NAME = sys.argv[1] if len(sys.argv) > 1 else "prostate-synthetic"
TABLES = list(fedbench.load(NAME).values())[:3]
client, server = ClientApp(), ServerApp()


def model_and_rows(
    message: Message, context: Context, test: bool
) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    """The global model, and this node's rows. Every fifth patient is held out."""
    table = TABLES[int(context.node_config["partition-id"])]
    table = table[(table.index % 5 == 0) == test]
    age, psa, volume, pirads, label = torch.tensor(table[["age", "psa", "volume", "pirads", "label"]].to_numpy("f4")).T
    model = torch.nn.Linear(4, 1)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model, torch.stack([(age - 65) / 10, psa.log1p() - 2, volume.log() - 4, pirads - 3], 1), label


@client.train()
def train(message: Message, context: Context) -> Message:
    model, x, y = model_and_rows(message, context, test=False)
    for _ in range(20):
        model.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y).backward()
        for parameter in model.parameters():
            parameter.data -= 0.5 * parameter.grad
    reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(y)})}
    return Message(RecordDict(reply), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model, x, y = model_and_rows(message, context, test=True)
    metrics = MetricRecord({"auc": float(roc_auc_score(y, model(x).detach())), "num-examples": len(y)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    silos, start = len(TABLES), {"weight": torch.zeros(1, 4), "bias": torch.zeros(1)}
    strategy = FedAvg(min_train_nodes=silos, min_evaluate_nodes=silos, min_available_nodes=silos)
    result = strategy.start(grid, ArrayRecord(start), num_rounds=3)
    print(f"{NAME}: AUC {result.evaluate_metrics_clientapp[3]['auc']:.3f} on held-out patients")


if __name__ == "__main__":
    run_simulation(server, client, len(TABLES), backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}})
