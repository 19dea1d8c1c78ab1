"""What a run that starts from a stored model keeps of that model's clips."""

import torch
from torch import Tensor

from callbacks.ridge.queries import SHARPNESSES
from fedcv import Server, Tensors
from fedcv.video import ActionClient

_SHARED = 0.6  # how much of one class's mean features another class is taken to have


def read_prior(server: Server) -> Tensors:
    """The stored regression, and its classes' mean features [K, D] and counts [K], which are 0 where it has none."""
    assert isinstance(server.model, ActionClient)
    weights, biases = (server.weights[f"head.{name}"].double() for name in ("weight", "bias"))
    # A regression's outputs add up to 1, so its biases add up to its sharpness. A private head's add up to 0.
    if (sharpness := biases.sum()) < SHARPNESSES[0] / 2:
        return {"prior": torch.zeros_like(weights.T)}
    means, counts = server.model.class_means or (torch.zeros_like(weights), torch.zeros_like(biases))
    found = {"prior_offsets": biases / sharpness, "prior_sharpness": sharpness, "prior": weights.T / sharpness}
    found |= {} if server.model.unknown_rule is None else {"prior_rule": server.model.unknown_rule}
    return found | {"prior_means": means.to(weights), "prior_counts": counts.to(weights)}


def stand_ins(prior: Tensors, sums: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For the clips of known classes that this run lacks: one point a class [K, D], its weight [K], and its aim [K, K].

    The point is the class's stored mean, and the aim what the stored model made of it. Without a stored mean, it is
    a part of the mean of this run's classes, moved until the stored model is sure of the class.
    """
    weights, offsets, held = prior["prior"], prior["prior_offsets"], prior["prior_counts"]
    usual = _SHARED * (sums[counts > 0] / counts[counts > 0, None]).mean(0)
    guessed = usual + (torch.eye(len(held)) - usual @ weights - offsets) @ torch.linalg.pinv(weights, rtol=1e-4)
    points = torch.where(held[:, None] > 0, prior["prior_means"], guessed)
    # As many as it had, but no more than the largest class has now. Where that is unknown, half as many as the largest.
    wanted = torch.where(held > 0, held.minimum(counts.max()), counts.max() / 2) * weights.any(0)
    return points, (wanted - counts).clamp(min=0), points @ weights + offsets
