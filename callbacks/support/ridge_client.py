"""A client's side of ridge regression. It encodes its clips once, keeps the features Φ [N, D], and answers in sums."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from callbacks.support.moments import send_moments
from fedcv import Client, Tensors
from fedcv.data.matrices import upper_half
from fedcv.video import ActionClient, each_clip

SHARPNESSES = 2 ** torch.arange(0, 10.1, 0.25)
"""The factors that are tried between the regression's outputs and the logits."""

MARGIN_BINS = 100
_HELD_OUT = 5  # one clip in so many


def answer_ridge(client: Client) -> None:
    """Answer the exchange, if it is one of ``Ridge``'s."""
    if client.exchange in _ANSWERS:
        model = client.model
        assert isinstance(model, ActionClient)
        _ANSWERS[client.exchange](client, model, client.received.get("ridge", {}))


def _moments(client: Client, model: ActionClient, given: Tensors) -> None:
    send_moments(client, (model.kernel.mirrored(model.camera_norm(latents)) for latents, _ in each_clip(client)))


def _encode(client: Client, model: ActionClient, given: Tensors) -> None:
    """A clip is held out by its content, so the choice does not depend on who holds it."""
    model.kernel.load_state_dict(given)
    features, labels, held = [], [], []
    for latents, batch_labels in each_clip(client):
        features.append(model.kernel(model.camera_norm(latents)))
        labels.append(batch_labels)
        held += [zlib.crc32(clip.tobytes()) % _HELD_OUT == 0 for clip in latents.cpu().numpy()]
    known = torch.cat(labels)
    client.state["ridge features"] = {"values": torch.cat(features)}
    client.state["ridge"] = {
        "labels": known,
        "held": (known >= 0) & known.new_tensor(held, dtype=torch.bool),
        "guesses": known.clone(),
        "margins": torch.full_like(known, -1),
    }


def _targets(client: Client, model: ActionClient, given: Tensors) -> None:
    """Choose the rows that count from now on, and send each class's sum and count."""
    kept = client.state["ridge"]
    sure = kept["margins"] >= given["least_margins"][kept["guesses"]]
    kept["used"] = torch.where(kept["labels"] < 0, sure, ~(kept["held"] & given["hold_out"]))
    labels = torch.where(kept["labels"] < 0, kept["guesses"], kept["labels"])[kept["used"]]
    features = _used(client)
    sums = features.new_zeros(model.num_classes, features.shape[1]).index_add_(0, labels, features)
    client.send("class_sums", {"sums": sums, "counts": labels.bincount(minlength=len(sums))}, exact=True)


def _gram(client: Client, model: ActionClient, given: Tensors) -> None:
    """(Φ − μ)ᵀ (Φ − μ)."""
    centred = _used(client) - given["mean"]
    client.send("gram", {"upper": upper_half(centred.T @ centred)}, exact=True)


def _products(client: Client, model: ActionClient, given: Tensors) -> None:
    """Φᵀ (Φ P − μᵀP). Over all clients the bracket sums to zero, so the first Φ needs no centring."""
    features = _used(client)
    client.send("products", {"products": features.T @ (features @ given["directions"] - given["offsets"])})


def _losses(client: Client, model: ActionClient, given: Tensors) -> None:
    """For each candidate and sharpness, the held-out clips' cross-entropy with their labels, and with even odds."""
    kept = client.state["ridge"]
    features, labels = _features(client)[kept["held"]], kept["labels"][kept["held"]]
    outputs = (features @ given["weights"] + given["offsets"][:, None]).double()  # [candidates, clips, classes]
    right = outputs[:, torch.arange(len(labels)), labels].sum(1)
    losses = [
        (factor * outputs).logsumexp(2).sum(1) - factor * torch.stack([right, outputs.mean(2).sum(1)])
        for factor in SHARPNESSES.tolist()
    ]
    sums = {"losses": torch.stack(losses, 2).float(), "count": labels.new_tensor(len(labels))}
    client.send("held_out", sums, exact=True)


def _guess(client: Client, model: ActionClient, given: Tensors) -> None:
    """Predict the clips without a label, and count them by class and by their lead over the second class."""
    kept = client.state["ridge"]
    best, classes = (_features(client) @ given["weights"] + given["offsets"]).topk(2)
    margins = ((best[:, 0] - best[:, 1]) * MARGIN_BINS).long().clamp(max=MARGIN_BINS - 1)
    kept["guesses"], kept["margins"] = classes[:, 0], margins
    cells = (classes[:, 0] * MARGIN_BINS + margins)[kept["labels"] < 0]
    counts = cells.bincount(minlength=model.num_classes * MARGIN_BINS)
    client.send("margins", {"counts": counts.view(-1, MARGIN_BINS).int()})


def _used(client: Client) -> Tensor:
    return _features(client)[client.read_state("ridge")["used"]]


def _features(client: Client) -> Tensor:
    return client.read_state("ridge features")["values"]


_ANSWERS: dict[str, Callable[[Client, ActionClient, Tensors], None]] = {
    f"ridge {answer.__name__[1:]}": answer
    for answer in (_moments, _encode, _targets, _gram, _products, _losses, _guess)
}
