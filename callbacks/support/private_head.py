"""The head on Ridge's fixed features, from noisy sums.

Noise would swamp the small eigenvalues that ridge regression solves for. So this takes a few clipped gradient steps on
the cross-entropy, each over all clips. The first step alone gives the means of the classes.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from fedcv import Client, Server, Tensors
from fedcv.privacy import DifferentialPrivacy, Release
from fedcv.video import ActionClient, each_clip

_MEAN, _SPREAD, _CENTRE, _GRADIENT = (f"private head/{name}" for name in ("mean", "spread", "centre", "gradient"))
_SHARES = {_MEAN: 0.04, _SPREAD: 0.07, _CENTRE: 0.07}
_BINS, _BINS_AN_OCTAVE = 128, 2
_FEATURE_BOUND, _CLIP = 0.8, 0.2
_STRIDE, _LONGEST_STEP = 1.2, 170.0
_FLOOR = 0.1


class PrivateHead:
    """The server's side, for one round.

    Args:
        found: What earlier rounds have found. It is changed in place.
    """

    def __init__(self, server: Server, privacy: DifferentialPrivacy, found: Tensors) -> None:
        self._server, self._privacy, self._found, self._left = server, privacy, found, privacy.left(server)
        self._budget = min(self._left.values(), default=0.0)

    def advance(self, steps: int) -> None:
        """Take this round's part of so many steps. A round that is repeated shares out what is still left."""
        server, found = self._server, self._found
        if not self._left:
            return
        if "weights" not in found:
            self._prepare()
        before, rounds = server.plan.locate(server.round)[1], server.phase.rounds
        for step in range(steps * before // rounds, steps * (before + 1) // rounds):
            share, weights = self._budget / (steps - step), found["weights"]
            release = self._ask(_GRADIENT, {"gradient": (len(weights), weights.shape[1])}, share)
            # All steps together move as far as the noise allows.
            found["weights"] = (
                weights - min(_STRIDE * share**0.5 / release.noise, _LONGEST_STEP) * release.means["gradient"]
            )
        server.put({"head.weight": found["weights"], "head.bias": -found["weights"] @ found["centre"]})

    def _prepare(self) -> None:
        """Standardise the latents, whatever their unit, and centre the features."""
        server, found, whole = self._server, self._found, self._budget
        shapes = {"direction": (1, len(server.weights["backbone.mean"])), "size": (1, _BINS)}
        if server.plan.inherits:
            found |= {name: server.weights[f"backbone.{name}"].clone() for name in ("mean", "gain")}
        else:
            found["mean"] = _typical(self._ask(_MEAN, shapes, whole * _SHARES[_MEAN]))
            spread = _typical(self._ask(_SPREAD, shapes, whole * _SHARES[_SPREAD]))
            found["gain"] = 1 / spread.clamp(min=max(float(spread.square().mean().sqrt()) * _FLOOR, 1e-30))
            server.put({f"backbone.{name}": found[name] for name in ("mean", "gain")})
        classes, width = server.weights["head.weight"].shape
        release = self._ask(_CENTRE, {"centre": (1, width)}, whole * _SHARES[_CENTRE])
        found["centre"] = _FEATURE_BOUND * _shrunk(release.means["centre"][0], 0.0, release.noise)
        found["weights"] = (
            server.weights["head.weight"].clone() if server.plan.inherits else torch.zeros(classes, width)
        )

    def _ask(self, name: str, shapes: dict[str, tuple[int, int]], share: float) -> Release:
        given = {key: tensor for key, tensor in self._found.items() if key in ("mean", "gain", "centre", "weights")}
        self._budget -= share
        return self._privacy.ask(self._server, name, shapes, share, self._left, {"ridge": given})


@torch.no_grad()
def answer_privately(client: Client, privacy: DifferentialPrivacy) -> None:
    """Answer the exchange, if it is one of ``PrivateHead``'s."""
    model, given = client.model, client.received.get("ridge", {})
    assert isinstance(model, ActionClient)
    if client.exchange in (_MEAN, _SPREAD):
        shapes = {"direction": (1, len(model.kernel.mean)), "size": (1, _BINS)}
        privacy.answer(client, shapes, map(_direction_and_size, _moments(client, model, given.get("mean"))))
    elif client.exchange == _CENTRE:
        features, _ = _encoded(client, model, given)
        rows = features.new_ones(len(features), 1), features / _FEATURE_BOUND
        privacy.answer(client, {"centre": (1, features.shape[1])}, [{"centre": rows}])
    elif client.exchange == _GRADIENT:
        features, labels = _encoded(client, model, given)
        centred = features - given["centre"]
        errors = (centred @ given["weights"].T).softmax(1) - F.one_hot(labels.clamp(min=0), model.num_classes)
        rows = errors * (labels >= 0)[:, None] / _CLIP, centred
        privacy.answer(client, {"gradient": (model.num_classes, features.shape[1])}, [{"gradient": rows}])


def _moments(client: Client, model: ActionClient, mean: Tensor | None) -> Iterator[Tensor]:
    """Each clip's mean token [B, D]; or, given the mean of all, its tokens' deviation from that."""
    for latents, _ in each_clip(client):
        tokens = model.kernel.mirrored(latents).flatten(1, 2).double()
        yield tokens.mean(1) if mean is None else (tokens - mean).square().mean(1).sqrt()


def _encoded(client: Client, model: ActionClient, given: Tensors) -> tuple[Tensor, Tensor]:
    if not (kept := client.read_state("ridge features")):
        model.kernel.load_state_dict({name: given[name] for name in ("mean", "gain")})
        features, labels = zip(*((model.kernel(latents), labels) for latents, labels in each_clip(client)), strict=True)
        client.state["ridge features"] = kept = {"values": torch.cat(features), "labels": torch.cat(labels)}
    return kept["values"], kept["labels"]


def _direction_and_size(rows: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """Rows of any unit, with a bounded length: each one's direction, and the bin of its length's logarithm."""
    lengths = rows.norm(dim=1, keepdim=True)
    bins = (lengths[:, 0].log2() * _BINS_AN_OCTAVE + _BINS // 2).round().nan_to_num().clamp(0, _BINS - 1).long()
    half = torch.full_like(lengths, 0.5**0.5)
    return {"direction": (half, rows / lengths.clamp(min=1e-300)), "size": (half, F.one_hot(bins, _BINS))}


def _typical(release: Release) -> Tensor:
    """The mean direction, times the mean length of the rows in the fullest stretch of bins."""
    counts, direction = release.means["size"][0], release.means["direction"][0] * 2**0.5
    window = torch.tensor([[[1.0, 2, 3, 2, 1]]])
    peak = int(F.conv1d(counts[None, None], window, padding=2).argmax())
    near = torch.arange(max(0, peak - 3), min(_BINS, peak + 4))
    weights, lengths = counts[near].clamp(min=1e-9), 2 ** ((near - _BINS // 2) / _BINS_AN_OCTAVE)
    return _shrunk(direction, float(direction.mean()), release.noise * 2**0.5) * (weights @ lengths / weights.sum())


def _shrunk(values: Tensor, towards: float, noise: float) -> Tensor:
    """James and Stein's estimate: without the share of their scatter that is noise."""
    scatter = float((values - towards).square().mean())
    return towards + (values - towards) * max(0.0, 1 - noise**2 / max(scatter, 1e-30))
