"""What ridge regression asks. A client encodes its clips once, and keeps their features Φ [N, D]."""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from fedcv import Client, Query, Summands, Total
from fedcv.stats.moments import Moments
from fedcv.video import ActionClient
from fedcv.video.data.batches import each_clip
from fedcv.video.models.unknown import familiarity

PENALTIES = (0.03, 0.2, 1.5, 10.0)
SHARPNESSES = 2 ** torch.arange(0, 10.1, 0.25)
"""The factors that are tried between the regression's outputs and the logits."""

MARGIN_BINS = 100
_HELD_OUT = 5  # one clip in so many

Parts = Iterator[dict[str, Summands]]


class LatentMoments(Moments):
    def values(self, client: Client) -> Iterator[tuple[Tensor, None]]:
        model = action_model(client)
        for latents, _ in each_clip(client):
            yield model.kernel.mirrored(model.camera_norm(latents)).flatten(1, 2), None


class Encode(Query):
    """Has a client keep its features. A clip is held out by its content, so that does not depend on who holds it."""

    mean: Tensor
    gain: Tensor
    factors: Tensor | None

    def summands(self, client: Client) -> tuple[()]:
        model, features, labels, held = action_model(client), [], [], []
        model.kernel.load_state_dict({"mean": self.mean, "gain": self.gain}, strict=False)
        if self.factors is not None:
            model.kernel.factors.copy_(self.factors)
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
        return ()


class ClassSums(Query):
    """Chooses the clips that count from now on, and gives each class's sum of features [K, D] and count [K].

    Attributes:
        least_margins: For each class, the margin from which a clip without a label counts under its predicted one.
    """

    hold_out: bool
    least_margins: Tensor

    def totals(self, model: ActionClient) -> dict[str, Total]:
        return {"sums": Total((model.embedding_dim,), model.num_classes), "counts": Total((), model.num_classes)}

    def summands(self, client: Client) -> Parts:
        kept, features = client.state["ridge"], kept_features(client)
        sure = kept["margins"] >= self.least_margins[kept["guesses"]]
        kept["used"] = torch.where(kept["labels"] < 0, sure, ~(kept["held"] & self.hold_out))
        classes = _classes(client)
        yield {"sums": Summands(features, group=classes), "counts": Summands(torch.ones_like(classes), group=classes)}


class Gram(Query):
    """(Φ − μ)ᵀ (Φ − μ)."""

    mean: Tensor

    def totals(self, model: ActionClient) -> dict[str, Total]:
        return {"gram": Total((len(self.mean),) * 2, model.num_classes, pooled=True, symmetric=True)}

    def summands(self, client: Client) -> Parts:
        centred = kept_features(client) - self.mean
        yield {"gram": Summands(centred, centred, _classes(client))}


class Products(Query):
    """Φᵀ (Φ P − μᵀP). Over all clients the bracket sums to zero, so the first Φ needs no centring."""

    directions: Tensor
    offsets: Tensor

    def totals(self, model: ActionClient) -> dict[str, Total]:
        return {"products": Total(self.directions.shape, model.num_classes, pooled=True, dtype=None)}

    def summands(self, client: Client) -> Parts:
        features = kept_features(client)
        yield {"products": Summands(features, features @ self.directions - self.offsets, _classes(client))}


class HeldOutLosses(Query):
    """For each candidate W and sharpness, the held-out clips' cross-entropy with their labels, and with even odds."""

    weights: Tensor
    offsets: Tensor

    def totals(self, model: ActionClient) -> dict[str, Total]:
        return {"losses": Total((2, len(self.weights), len(SHARPNESSES))), "count": Total()}

    def summands(self, client: Client) -> Parts:
        labels, held = (client.read_state("ridge")[name] for name in ("labels", "held"))
        outputs = (
            kept_features(client)[held] @ self.weights + self.offsets[:, None]
        ).double()  # [candidates, clips, K]
        aims = torch.stack([outputs[:, torch.arange(outputs.shape[1]), labels[held]], outputs.mean(2)])
        losses = outputs.new_zeros(len(held), 2, len(outputs), len(SHARPNESSES), dtype=torch.float32)
        for number, factor in enumerate(SHARPNESSES.tolist()):
            losses[held, ..., number] = ((factor * outputs).logsumexp(2) - factor * aims).permute(2, 0, 1).float()
        yield {"losses": Summands(losses, group=held), "count": Summands(held, group=held)}


class HeldOutFamiliarity(Query):
    """Of the held-out clips: their count, the familiarity of their likeliest class, its square, and their second's."""

    weights: Tensor
    offsets: Tensor
    means: Tensor

    def totals(self, model: ActionClient) -> dict[str, Total]:
        return {"moments": Total((4,))}

    def summands(self, client: Client) -> Parts:
        features = kept_features(client)
        outputs = features @ self.weights + self.offsets
        classes = outputs.topk(2).indices
        of_kernel = features[:, : action_model(client).kernel.widths[0]]
        first, second = familiarity(of_kernel, outputs, self.means).gather(1, classes).unbind(1)
        counted = client.read_state("ridge")["held"] & self.means.any(1)[classes[:, 0]]
        yield {"moments": Summands(torch.stack([torch.ones_like(first), first, first**2, second], 1), group=counted)}


class Margins(Query):
    """Predicts the clips without a label, and counts for each class those whose lead over the next reaches each bin."""

    weights: Tensor
    offsets: Tensor

    def totals(self, model: ActionClient) -> dict[str, Total]:
        return {"reaching": Total((MARGIN_BINS,), model.num_classes)}

    def summands(self, client: Client) -> Parts:
        kept = client.state["ridge"]
        best, classes = (kept_features(client) @ self.weights + self.offsets).topk(2)
        kept["guesses"] = classes[:, 0]
        kept["margins"] = ((best[:, 0] - best[:, 1]) * MARGIN_BINS).long().clamp(max=MARGIN_BINS - 1)
        reaching = kept["margins"][:, None] >= torch.arange(MARGIN_BINS, device=classes.device)
        yield {"reaching": Summands(reaching, group=kept["guesses"].where(kept["labels"] < 0, -1))}


def action_model(client: Client) -> ActionClient:
    assert isinstance(client.model, ActionClient)
    return client.model


def kept_features(client: Client) -> Tensor:
    return client.read_state("ridge features")["values"]


def _classes(client: Client) -> Tensor:
    """Each clip's class in the regression, or −1."""
    kept = client.read_state("ridge")
    return torch.where(kept["labels"] < 0, kept["guesses"], kept["labels"]).where(kept["used"], -1)
