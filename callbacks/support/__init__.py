"""What several callbacks share. A copy of one of them may import it too."""

from callbacks.support.blocks import find_blocks, tensors_of
from callbacks.support.moments import send_moments, standardisation
from callbacks.support.phases import solving_round
from callbacks.support.private_head import PrivateHead, answer_privately
from callbacks.support.ridge_client import MARGIN_BINS, SHARPNESSES, answer_ridge
from callbacks.support.signatures import BlockAgreement, CountSketch, signature
from callbacks.support.solvers import next_directions, orthonormal, residual_of, solve_in

__all__ = [
    "MARGIN_BINS",
    "SHARPNESSES",
    "BlockAgreement",
    "CountSketch",
    "PrivateHead",
    "answer_privately",
    "answer_ridge",
    "find_blocks",
    "next_directions",
    "orthonormal",
    "residual_of",
    "send_moments",
    "signature",
    "solve_in",
    "solving_round",
    "standardisation",
    "tensors_of",
]
