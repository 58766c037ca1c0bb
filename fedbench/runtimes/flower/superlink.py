"""A deployment's server: Flower's SuperLink with its Fleet API alone, in the process that runs the study.

`flower-superlink` also serves its Control and Runtime APIs on the sites' port, and they ask for no login. Here they are
not served at all, since the study reaches the SuperLink's state directly.
"""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, cast

import uvicorn
from fastapi import Body, FastAPI, HTTPException
from flwr.app import Message, Metadata
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.server.superlink.linkstate import LinkState, LinkStateFactory
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.error import http_error_translator
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.object_store import NoObjectInStoreError, ObjectStoreFactory
from flwr.supercore.protobuf.translation import ProtobufTranslationMiddleware
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.routers.fleet.node_auth import NodeAuthMiddleware
from flwr.superlink.routers.fleet.router import router as fleet_router
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware

from fedbench.runtimes.flower import keys, probe
from fedbench.runtimes.flower.address import Address
from fedbench.runtimes.flower.messages import unwrap, wrap
from fedbench.runtimes.transport import LONGEST_WAIT, Transport, Undelivered
from fedbench.utils.errors import FedbenchError

_POLL_SECONDS = 0.02


@contextmanager
def listening(folder: Path, address: Address) -> Iterator[Transport]:
    """Serve the sites for the length of the block. `folder` is the server's."""
    states = LinkStateFactory(FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), ObjectStoreFactory())
    link = _Link(states.state(), folder)
    config = uvicorn.Config(
        _application(states, link),
        ssl_certfile=folder / keys.CERTIFICATE if address.secure else None,
        ssl_keyfile=folder / keys.SERVER_KEY if address.secure else None,
        ws="none",
        log_config=None,
        log_level="error",
        timeout_keep_alive=60,
        timeout_graceful_shutdown=2,
    )
    # Here, a damaged key raises in this thread.
    config.load()
    # Flower would print a line for each reply, and for each site that comes back after a restart.
    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    server = uvicorn.Server(config)
    with _listener(address) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            probe.check_guard(address, folder / keys.CERTIFICATE)
            yield link
        finally:
            server.should_exit = True
            thread.join()


def _listener(address: Address) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1" if address.loopback else "0.0.0.0", address.port))
    except OSError as error:
        raise FedbenchError(
            f"Cannot listen on port {address.port}: {error.strerror}. Is a server still running?"
        ) from error
    # Connections inherit it. Without it, each response waits 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _application(states: LinkStateFactory, link: "_Link") -> FastAPI:
    errors = Middleware(BaseHTTPMiddleware, dispatch=http_error_translator)
    layers = [errors, Middleware(ProtobufTranslationMiddleware), Middleware(NodeAuthMiddleware)]
    application = FastAPI(middleware=layers, openapi_url=None)
    application.state.linkstate_factory, application.state.enable_supernode_auth = states, True
    application.include_router(fleet_router)
    application.post(keys.JOIN_PATH)(link.join)
    return application


@dataclass
class _Sent:
    silo: str
    run: int
    connection: tuple[int, str]
    """The node's number, and when it last came online."""
    reply: Message | None = None
    """Without its content, which arrives after it."""


class _Link:
    """Implements `Transport`. A silo is the node that holds its key."""

    def __init__(self, state: LinkState, folder: Path) -> None:
        self._state, self._folder = state, folder
        self._nodes: dict[str, int] = {}
        self._pending: dict[str, _Sent] = {}
        self._run = self._task = 0

    async def join(
        self, silo: Annotated[str, Body()], invitation: Annotated[str, Body()], key: Annotated[str, Body()]
    ) -> int:
        """Return the number of a silo's node. As a coroutine, it handles one request at a time."""
        try:
            public_key = keys.admit(self._folder, silo, invitation, key)
        except keys.NotAdmitted as error:
            raise HTTPException(error.status) from error
        known = self._state.get_node_id_by_public_key(public_key)
        self._nodes[silo] = known or self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, 0)
        return self._nodes[silo]

    def send(self, silo: str, message: bytes) -> bool:
        run, node = self._running(), self._nodes.get(silo, 0)
        if (since := self._online().get(node)) is None:
            return False
        metadata = Metadata(run, "", SUPERLINK_NODE_ID, node, "", "", time.time(), LONGEST_WAIT, "query")
        sent = make_message(metadata, wrap(message))
        with no_object_id_recompute():
            vars(metadata)["_message_id"] = sent.object_id
            parts = get_all_nested_objects(sent)
            # The content goes in first, so that a site never waits for it.
            for name in self._state.object_store.preregister(run, get_object_tree(sent)):
                self._state.object_store.put(name, parts[name].deflate())
        self._state.store_message_ins(remove_content_from_message(sent))
        self._pending[metadata.message_id] = _Sent(silo, run, (node, since))
        return True

    def receive(self) -> Iterator[tuple[str, bytes | Undelivered]]:
        time.sleep(_POLL_SECONDS)
        self._running()
        # Read before the replies, since a site may answer and leave at once.
        online = self._online().items()
        for name, sent in list(self._pending.items()):
            arrival = self._arrival(name, sent)
            # A node that is back has forgotten the message that it took, and Flower does not say so.
            if arrival is None and sent.connection not in online:
                arrival = Undelivered("its node went offline")
            if arrival is not None:
                self._forget(name)
                yield sent.silo, arrival

    def _arrival(self, name: str, sent: _Sent) -> bytes | Undelivered | None:
        sent.reply = sent.reply or next(iter(self._state.get_message_res({name}, sent.run)), None)
        if sent.reply is None:
            return None
        if sent.reply.has_error():
            return Undelivered("its node is offline")
        root = sent.reply.metadata.message_id
        try:
            trees = iterate_object_tree(self._state.object_store.get_object_tree(root))
        except NoObjectInStoreError:
            return Undelivered("its reply was cut short")
        parts = {tree.object_id: self._state.get_object(sent.run, tree.object_id) or b"" for tree in trees}
        return unwrap(cast(Message, inflate_object_from_contents(root, parts))) if all(parts.values()) else None

    def _forget(self, name: str) -> None:
        reply = self._pending.pop(name).reply
        self._state.delete_messages({name})
        for root in (name, *([reply.metadata.message_id] if reply else [])):
            self._state.object_store.delete(root)

    def _online(self) -> dict[int, str]:
        return {node.node_id: node.last_activated_at for node in self._state.get_node_info(statuses=["online"])}

    def _running(self) -> int:
        """Return the Flower run that messages belong to. It has no app, and Flower ends it after a quiet minute."""
        if not self._state.acknowledge_task_heartbeat(self._task):
            kind = TaskType.SERVER_APP
            self._run = self._state.create_run(None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, kind)
            self._task = cast(int, self._state.get_run_info(run_ids=[self._run])[0].primary_task_id)
            self._state.claim_task(self._task)
            self._state.activate_task(self._task)
        return self._run
