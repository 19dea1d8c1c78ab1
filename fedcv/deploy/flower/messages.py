"""Envelopes in Flower's messages, which Flower cuts into objects of a few megabytes."""

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

_NAME = "fedcv"
_SMALL = 2**20


def wrap(sealed: bytes) -> RecordDict:
    """Each object takes a request of its own, and a solver sends hundreds of envelopes. A small one is one object."""
    if len(sealed) <= _SMALL:
        return RecordDict({_NAME: ConfigRecord({_NAME: sealed})})
    return RecordDict({_NAME: ArrayRecord({_NAME: Array("uint8", (len(sealed),), "safetensors", sealed)})})


def take_apart(message: Message) -> dict[str, bytes]:
    """Give a message its id, and return its objects by id."""
    with no_object_id_recompute():
        message.metadata.__dict__["_message_id"] = message.object_id
        return {key: part.deflate() for key, part in get_all_nested_objects(message).items()}


def record_objects(message: ObjectTree) -> list[str]:
    """The ids of the objects that hold a message's envelope, from the outermost. The two around them hold nothing."""
    records = (record for content in message.children for record in content.children)
    return [part.object_id for record in records for part in reversed(list(iterate_object_tree(record)))]


def unwrap(objects: dict[str, bytes]) -> bytes:
    """The envelope in the ``record_objects``. It is empty if they hold none."""
    try:
        held = inflate_object_from_contents(next(iter(objects)), objects)[_NAME]  # type: ignore[index]
        return held if isinstance(held, bytes) else held.data
    except Exception:  # Flower and protobuf each have their own types for bytes that they cannot read
        return b""
