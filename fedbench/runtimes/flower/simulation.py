"""The ServerApp and ClientApp of Flower's simulation, and its grid as a `Transport`."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedbench.runtimes import places
from fedbench.runtimes.flower.messages import unwrap, wrap
from fedbench.runtimes.transport import LONGEST_WAIT, Transport, Undelivered


def server_app(serve: Callable[[Path, Transport], None]) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        serve(Path(os.environ[places.SERVER]), _SimulatedGrid(grid))

    return app


def client_app(answer: Callable[[Path, bytes], bytes]) -> ClientApp:
    """Return the app of every simulated node. `answer` gets a site's folder and a message."""
    app = ClientApp()

    @app.query()
    def query(message: Message, context: Context) -> Message:
        folder = Path(os.environ[places.SITES], message.metadata.group_id)
        return Message(wrap(answer(folder, unwrap(message))), reply_to=message)

    return app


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
