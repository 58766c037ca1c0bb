"""A hospital's end of a deployment: it polls the server's Fleet API, and hands each message to its own node.

`flower-supernode` installs and runs whatever app the server names. This never fetches one.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node as NodeNumber
from flwr.proto.run_pb2 import GetRunRequest
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, no_object_id_recompute
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectPushError,
    pull_and_inflate_object_from_tree,
    push_objects,
)
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedbench.runtimes.flower import keys, probe
from fedbench.runtimes.flower.address import Address
from fedbench.runtimes.flower.messages import unwrap, wrap
from fedbench.runtimes.node import Node
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log

REFUSAL_SECONDS = 120.0
_HEARTBEAT_SECONDS = 30.0
_RETRY_SECONDS = 1.0
# A site that has just answered asks again soon, and one that is idle asks once a second.
_QUICKEST_POLL, _SLOWEST_POLL = 0.02, 1.0


def take_part(node: Node, folder: Path, address: Address, refusal_seconds: float = REFUSAL_SECONDS) -> None:
    """Answer the server until it dismisses this node. A server that is away is waited for."""
    refused_since = None
    while not node.dismissed:
        probe.check_server(address, folder / keys.CERTIFICATE)
        connected = False
        try:
            with probe.client(address, folder / keys.CERTIFICATE) as http, _Fleet(http, folder).online() as fleet:
                connected, refused_since = True, None
                log.info("Connected.")
                fleet.answer_for(node)
        except keys.NotAdmitted as error:
            if refused_since is None and refusal_seconds > 0:
                log.warning("%s Trying again for %g s.", error, refusal_seconds)
            refused_since = refused_since or time.monotonic()
            if time.monotonic() >= refused_since + refusal_seconds:
                raise
        except (httpx.HTTPError, ObjectPullError, ObjectPushError) as error:
            if connected and not (node.dismissed or node.objection):
                log.info("The connection to the server was lost (%s). Connecting again.", type(error).__name__)
        if node.objection:
            raise node.objection
        if not node.dismissed:
            time.sleep(_RETRY_SECONDS)


class _Fleet(FleetHttpClient):
    """One connection to the server, whose requests are signed with the site's own key."""

    def __init__(self, http: httpx.Client, folder: Path) -> None:
        self._folder, self._key = folder, keys.own_key(folder)
        # Flower's own HTTP client would follow redirects, and send loopback through a proxy.
        self._client, self._base_url, self._retry_invoker = http, "", None
        self._interceptors = (NodeAuthHttpInterceptor(self._key, self._key.public_key()),)
        self._node, self._runs = NodeNumber(), set[int]()

    @contextmanager
    def online(self) -> Iterator["_Fleet"]:
        public_key = keys.public_bytes(self._key.public_key())
        request = {"silo": self._folder.name, "invitation": keys.invitation(self._folder), "key": public_key.decode()}
        joined = self._client.post(keys.JOIN_PATH, json=request)
        if joined.is_client_error:
            raise keys.NotAdmitted(self._folder.name, joined.status_code)
        self._node.node_id = joined.raise_for_status().json()
        # After a crash, the server would hold this node to be online for another minute.
        self._go_offline()
        self.ActivateNode(fleet_pb2.ActivateNodeRequest(public_key=public_key, heartbeat_interval=_HEARTBEAT_SECONDS))
        ended = threading.Event()
        heart = threading.Thread(target=self._beat, args=(ended,), daemon=True)
        heart.start()
        try:
            yield self
        finally:
            ended.set()
            heart.join()
            self._go_offline()

    def answer_for(self, node: Node) -> None:
        answered = time.monotonic()
        while not (node.dismissed or node.objection):
            pulled = self.PullMessages(fleet_pb2.PullMessagesRequest(node=self._node))
            for head, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
                message = self._fetch(head.metadata.run_id, tree)
                self._push(Message(wrap(node.handle(unwrap(message))), reply_to=message))
                answered = time.monotonic()
            time.sleep(min(_QUICKEST_POLL + (time.monotonic() - answered) / 4, _SLOWEST_POLL))

    def _fetch(self, run: int, tree: Any) -> Message:
        if run not in self._runs and self.GetRun(GetRunRequest(node=self._node, run_id=run)).run.fab_hash:
            raise FedbenchError(
                "The server asked this site to run a Flower app. A site runs only its installed fedbench and the "
                "files that it joined with, so it has fetched and run none of it. Tell whoever runs the server."
            )
        self._runs.add(run)
        pull = calls.make_pull_object_fn_protobuf(self.PullObject, self._node, run)
        confirm = calls.make_confirm_message_received_fn_protobuf(self.ConfirmMessageReceived, self._node, run)
        message = pull_and_inflate_object_from_tree(tree, pull, confirm, return_type=Message)
        vars(message.metadata)["_message_id"] = tree.object_id
        return message

    def _push(self, reply: Message) -> None:
        with no_object_id_recompute():
            vars(reply.metadata)["_message_id"] = reply.object_id
            head, tree = message_to_proto(remove_content_from_message(reply)), get_object_tree(reply)
            request = fleet_pb2.PushMessagesRequest(node=self._node, messages_list=[head], message_object_trees=[tree])
            wanted = self.PushMessages(request)
            push = calls.make_push_object_fn_protobuf(
                self.PushObject, self._node, reply.metadata.run_id, wanted.session_id
            )
            push_objects(get_all_nested_objects(reply), push, object_ids_to_push=set(wanted.objects_to_push))

    def _beat(self, ended: threading.Event) -> None:
        request = SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=_HEARTBEAT_SECONDS)
        while not ended.wait(_HEARTBEAT_SECONDS / 2):
            with suppress(httpx.HTTPError):
                self.SendNodeHeartbeat(request)

    def _go_offline(self) -> None:
        with suppress(httpx.HTTPError):
            self.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id))
