"""What several callbacks share. A copy of one of them may import it too."""

from callbacks.support.blocks import find_blocks, tensors_of
from callbacks.support.experts import EXPERT, expert_like, own_parameters, require_autoencoders, views_held, views_of
from callbacks.support.packing import Packing
from callbacks.support.signatures import BlockAgreement, CountSketch, signature

__all__ = [
    "EXPERT",
    "BlockAgreement",
    "CountSketch",
    "Packing",
    "expert_like",
    "find_blocks",
    "own_parameters",
    "require_autoencoders",
    "signature",
    "tensors_of",
    "views_held",
    "views_of",
]
