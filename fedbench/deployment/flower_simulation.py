"""The process that holds Flower's simulation. Its arguments are the number of silos, and 1 if they want a GPU."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import joblib
import torch
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from fedbench.deployment.serving import answer, serve
from fedbench.runtimes import places
from fedbench.runtimes.flower.messages import unwrap, wrap
from fedbench.runtimes.transport import LONGEST_WAIT, Undelivered


class _SimulatedGrid:
    """Implements `Transport`. Simulated nodes are all alike, so each silo takes the next one that is free."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._nodes: dict[str, int] = {}
        self._pending: dict[str, str] = {}

    def send(self, silo: str, message: bytes) -> bool:
        if silo not in self._nodes:
            if not (free := set(self._grid.get_node_ids()) - set(self._nodes.values())):
                return False
            self._nodes[silo] = min(free)
        sent = Message(wrap(message), self._nodes[silo], "query", ttl=LONGEST_WAIT, group_id=silo)
        numbers = list(self._grid.push_messages([sent]))
        self._pending |= dict.fromkeys(numbers, silo)
        return bool(numbers)

    def receive(self) -> Iterator[tuple[str, bytes | Undelivered]]:
        time.sleep(0.01)
        for reply in self._grid.pull_messages(list(self._pending)) if self._pending else ():
            silo = self._pending.pop(reply.metadata.reply_to_message_id)
            if reply.has_error():
                yield silo, Undelivered(f"its ClientApp failed ({reply.error.reason})", crashed=True)
            else:
                yield silo, unwrap(reply)


def _query(message: Message, context: Context) -> Message:
    folder = Path(os.environ[places.SITES], message.metadata.group_id)
    return Message(wrap(answer(folder, unwrap(message))), reply_to=message)


if __name__ == "__main__":
    server, client = ServerApp(), ClientApp()
    server.main()(lambda grid, context: serve(Path(os.environ[places.SERVER]), _SimulatedGrid(grid)))
    client.query()(_query)
    silos, wants_gpu = map(int, sys.argv[1:])
    resources = {"num_cpus": 1, "num_gpus": float(wants_gpu and torch.cuda.is_available())}
    ray = {"num_cpus": min(silos, joblib.cpu_count()), "include_dashboard": False}
    run_simulation(server, client, silos, backend_config={"client_resources": resources, "init_args": ray})
