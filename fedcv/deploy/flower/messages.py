"""Envelopes in Flower's messages, which Flower cuts into objects of a few megabytes."""

from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, no_object_id_recompute
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

_NAME = "fedcv"


def wrap(sealed: bytes) -> RecordDict:
    return RecordDict({_NAME: ArrayRecord({_NAME: Array("uint8", (len(sealed),), "safetensors", sealed)})})


def take_apart(message: Message) -> dict[str, bytes]:
    """Give a message its id, and return its objects by id."""
    with no_object_id_recompute():
        message.metadata.__dict__["_message_id"] = message.object_id
        return {key: part.deflate() for key, part in get_all_nested_objects(message).items()}


def unwrap(message_id: str, objects: dict[str, bytes]) -> bytes:
    """The envelope in a message's objects. It is empty if they hold none."""
    try:
        message = inflate_object_from_contents(message_id, objects)
        return message.content.array_records[_NAME][_NAME].data  # type: ignore[attr-defined]
    except Exception:  # Flower and protobuf each have their own types for bytes that they cannot read
        return b""
