"""The replies of clients that trained as one stack. They are metered singly, but checked and summed at once."""

from collections.abc import Iterator, Mapping

from fedcv.engine.message import Message, Tensors, bytes_by_kind


class Block:
    """Several replies as one message, whose tensors each have a row for every client.

    Attributes:
        sizes: One reply's bytes, by kind.
        sound: Whether no row has a fault, once the server has looked.
    """

    def __init__(self, message: Message, count: int) -> None:
        self.message, self.count = message, count
        self.sizes = {kind: size // count for kind, size in bytes_by_kind(message).items()}
        self.sound: bool | None = None


class Row(Mapping[str, Tensors]):
    """One client's reply in a block. Code that knows nothing of blocks reads it as a message."""

    __slots__ = ("block", "number")

    def __init__(self, block: Block, number: int) -> None:
        self.block, self.number = block, number

    def __getitem__(self, kind: str) -> Tensors:
        return {name: stack[self.number] for name, stack in self.block.message[kind].items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self.block.message)

    def __len__(self) -> int:
        return len(self.block.message)
