"""fedbench's bytes as the content of a Flower message."""

from flwr.app import Array, ArrayRecord, Message, RecordDict


def wrap(data: bytes) -> RecordDict:
    """Return a message's content. Flower cuts an array into chunks, which lets a message be of any size."""
    payload = Array(dtype="uint8", shape=(len(data),), stype="safetensors", data=data)
    return RecordDict({"payload": ArrayRecord({"bytes": payload})})


def unwrap(message: Message) -> bytes:
    return message.content.array_records["payload"]["bytes"].data
