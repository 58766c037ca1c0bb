"""The ClientApp. A SuperNode starts a new process for each message, so this imports nothing heavy."""

import os
from collections.abc import Callable
from multiprocessing.connection import Client
from pathlib import Path

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedbench.runtimes import places


def wrap(silo: str, data: bytes) -> RecordDict:
    """Flower cuts an array into chunks, which lets a message be of any size."""
    payload = Array(dtype="uint8", shape=(len(data),), stype="safetensors", data=data)
    return RecordDict({"payload": ArrayRecord({"bytes": payload}), "address": ConfigRecord({"silo": silo})})


def unwrap(message: Message) -> bytes:
    return message.content.array_records["payload"]["bytes"].data


def client_app(answer: Callable[[Path, bytes], bytes]) -> ClientApp:
    """In a simulation, `answer` gets a site's folder and a message. A deployed site has a process that stays up."""
    app = ClientApp()

    @app.query()
    def query(message: Message, context: Context) -> Message:
        silo = str(message.content.config_records["address"]["silo"])
        if places.RELAY in os.environ:
            with Client(os.environ[places.RELAY], "AF_UNIX") as site:
                site.send_bytes(unwrap(message))
                reply = site.recv_bytes()
        else:
            reply = answer(Path(os.environ[places.SITES], silo), unwrap(message))
        return Message(wrap(silo, reply), reply_to=message)

    @app.query("name")
    def name(message: Message, context: Context) -> Message:
        silo = str(context.node_config["silo"])
        return Message(wrap(silo, silo.encode()), reply_to=message)

    return app
