"""The ServerApp, and Flower's grid as a `Transport`."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from flwr.app import Context, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid, ServerApp

from fedbench.runtimes import places
from fedbench.runtimes.flower import keys
from fedbench.runtimes.flower.client import unwrap, wrap
from fedbench.runtimes.transport import Transport, Undelivered

_WEEK = 7 * 24 * 3600.0
_ABSENT = (ErrorCode.NODE_UNAVAILABLE, ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE)


def server_app(serve: Callable[[Path, Transport], None]) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        folder = Path(os.environ[places.SERVER])
        if places.SITES in os.environ:
            serve(folder, SimulatedGrid(grid))
        elif registered := keys.registered(folder):
            serve(folder, AuthenticatedGrid(grid, registered))
        else:
            serve(folder, OpenGrid(grid))

    return app


class _Sent(NamedTuple):
    silo: str
    node: int
    activated: str


class _GridTransport:
    """Subclasses say which node is which silo."""

    poll_seconds = 0.1

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._pending: dict[str, _Sent] = {}
        self._nodes_checked = 0.0

    def node_of(self, silo: str, nodes: list[Any]) -> Any:
        raise NotImplementedError

    def send(self, silo: str, message: bytes) -> bool:
        node = self.node_of(silo, list(self._grid.get_nodes()))
        if node is None:
            return False
        pushed = self._grid.push_messages([Message(wrap(silo, message), node.node_id, "query", ttl=_WEEK)])
        numbers = list(filter(None, pushed))
        self._pending |= dict.fromkeys(numbers, _Sent(silo, node.node_id, node.last_activated_at))
        return bool(numbers)

    def receive(self) -> Iterator[tuple[str, bytes | Undelivered]]:
        time.sleep(self.poll_seconds)
        for reply in self._grid.pull_messages(list(self._pending)) if self._pending else ():
            silo = self._pending.pop(reply.metadata.reply_to_message_id).silo
            if not reply.has_error():
                yield silo, unwrap(reply)
            elif reply.error.code in _ABSENT:
                yield silo, Undelivered("its node is offline")
            else:
                yield silo, Undelivered(f"its ClientApp failed ({reply.error.reason})", crashed=True)
        yield from self._restarted()

    def _restarted(self) -> Iterator[tuple[str, Undelivered]]:
        """A node that is back has forgotten the message that it took, and Flower does not say so."""
        if not self._pending or time.monotonic() < self._nodes_checked + 1:
            return
        self._nodes_checked = time.monotonic()
        online = {(node.node_id, node.last_activated_at) for node in self._grid.get_nodes()}
        for number, sent in list(self._pending.items()):
            if (sent.node, sent.activated) not in online:
                del self._pending[number]
                yield sent.silo, Undelivered("its node went offline")


class SimulatedGrid(_GridTransport):
    """Simulated nodes are all alike, so each silo takes the next one that is free."""

    poll_seconds = 0.01

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self._taken: dict[str, Any] = {}

    def node_of(self, silo: str, nodes: list[Any]) -> Any:
        taken = {node.node_id for node in self._taken.values()}
        if silo not in self._taken and (free := [node for node in nodes if node.node_id not in taken]):
            self._taken[silo] = free[0]
        return self._taken.get(silo)


class AuthenticatedGrid(_GridTransport):
    """A silo is the node that holds its key, whatever a node says of itself."""

    def __init__(self, grid: Grid, public_keys: dict[str, bytes]) -> None:
        super().__init__(grid)
        self._keys = public_keys

    def node_of(self, silo: str, nodes: list[Any]) -> Any:
        return next((node for node in nodes if node.public_key == self._keys.get(silo)), None)


class OpenGrid(_GridTransport):
    """Without keys, on loopback, each new node is asked which silo it is."""

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self._asked: dict[int, str] = {}
        self._names: dict[int, str] = {}

    def node_of(self, silo: str, nodes: list[Any]) -> Any:
        for node in nodes:
            if node.node_id not in self._asked:
                question = Message(wrap(silo, b"?"), node.node_id, "query.name")
                (self._asked[node.node_id],) = self._grid.push_messages([question])
        unanswered = {number: node for node, number in self._asked.items() if node not in self._names}
        for reply in self._grid.pull_messages(list(unanswered)) if unanswered else ():
            name = "" if reply.has_error() else unwrap(reply).decode()
            self._names[unanswered[reply.metadata.reply_to_message_id]] = name
        named = [node for node in nodes if self._names.get(node.node_id) == silo]
        return max(named, key=lambda node: node.last_activated_at, default=None)
