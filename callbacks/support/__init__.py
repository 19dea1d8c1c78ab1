"""What several callbacks share."""

from callbacks.support.blocks import find_blocks, tensors_of

__all__ = ["find_blocks", "tensors_of"]
