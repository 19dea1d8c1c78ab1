"""The head on Ridge's fixed features, from noisy sums.

Noise would swamp the small eigenvalues that ridge regression solves for. So this takes a few clipped gradient steps on
the cross-entropy, each over all clips. The first step alone gives the means of the classes.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from callbacks.ridge.queries import action_model
from fedcv import Client, Query, Server, Summands, Sums, Tensors, Total
from fedcv.video import ActionClient
from fedcv.video.data.batches import each_clip

_SCALING_SHARES, _CENTRE_SHARE = (0.015, 0.04), 0.01
_LEGIBLE = 0.1  # the noise in a bin, over the number of clips, up to which the fullest bin stands out
_BINS, _BINS_AN_OCTAVE = 128, 2
_FEATURE_BOUND, _CLIP = 0.8, 0.17
_STRIDE, _LONGEST_STEP = 1.7, 200.0
_LINEAR_WEIGHT = 0.4  # the last features tell less for their length than the Fourier features do
_FLOOR = 0.1


class TypicalLatent(Query):
    """Each clip's mean token; or, given the ``mean`` of all, its tokens' deviation from that.

    These have any unit, so what is summed is their direction, and the bin of their length's logarithm.
    """

    bound = 2**0.5
    mean: Tensor | None

    def totals(self, model: ActionClient) -> dict[str, Total]:
        return {"direction": Total(model.kernel.mean.shape), "size": Total((_BINS,))}

    def summands(self, client: Client) -> Iterator[Tensors]:
        for latents, _ in each_clip(client):
            tokens = action_model(client).kernel.mirrored(latents).flatten(1, 2).double()
            rows = tokens.mean(1) if self.mean is None else (tokens - self.mean).square().mean(1).sqrt()
            lengths = rows.norm(dim=1, keepdim=True)
            bins = (lengths[:, 0].log2() * _BINS_AN_OCTAVE + _BINS // 2).round().nan_to_num().clamp(0, _BINS - 1)
            yield {"direction": rows / lengths.clamp(min=1e-300), "size": F.one_hot(bins.long(), _BINS)}


class FeatureSum(Query):
    bound = _FEATURE_BOUND
    mean: Tensor
    gain: Tensor

    def totals(self, model: ActionClient) -> dict[str, Total]:
        return {"sum": Total((model.embedding_dim,))}

    def summands(self, client: Client) -> Iterator[Tensors]:
        yield {"sum": _encoded(client, self.mean, self.gain)[0]}


class HeadGradient(Query):
    """That of the cross-entropy [K, D], on centred features."""

    bound = _CLIP
    mean: Tensor
    gain: Tensor
    centre: Tensor
    weights: Tensor

    def totals(self, model: ActionClient) -> dict[str, Total]:
        return {"gradient": Total(self.weights.shape)}

    def summands(self, client: Client) -> Iterator[dict[str, Summands]]:
        features, labels = _encoded(client, self.mean, self.gain)
        centred = features - self.centre
        errors = (centred @ self.weights.T).softmax(1) - F.one_hot(labels.clamp(min=0), len(self.weights))
        yield {"gradient": Summands(errors, centred * _emphasis(action_model(client), centred), labels >= 0)}


QUERIES = (TypicalLatent, FeatureSum, HeadGradient)


class PrivateHead:
    """The server's side, for one round.

    Args:
        found: What earlier rounds have found. It is changed in place.
    """

    def __init__(self, server: Server, found: Tensors) -> None:
        self._server, self._found, self._left = server, found, 1.0

    def advance(self, steps: int) -> None:
        """Take this round's part of so many steps. A round that is repeated shares out what is still left."""
        server, found = self._server, self._found
        if "weights" not in found:
            self._prepare()
        before, rounds = server.plan.locate(server.round)[1], server.phase.rounds
        for step in range(steps * before // rounds, steps * (before + 1) // rounds):
            query = HeadGradient(found["mean"], found["gain"], found["centre"], found["weights"])
            sums = self._ask(query, self._left / (steps - step))
            # All steps together move as far as the noise allows.
            rate = min(_STRIDE * sums.share**0.5 / sums.noise, _LONGEST_STEP / _CLIP / sums.samples)
            found["weights"] = found["weights"] - rate * sums["gradient"] * _emphasis(server.model, sums["gradient"])
        server.put({"head.weight": found["weights"], "head.bias": -found["weights"] @ found["centre"]})

    def _prepare(self) -> None:
        """Standardise the latents, whatever their unit, and centre the features."""
        server, found = self._server, self._found
        if server.plan.inherits:
            found |= {name: server.weights[f"backbone.{name}"].clone() for name in ("mean", "gain")}
        else:
            found["mean"] = _typical(self._ask_until_legible(TypicalLatent(None)))
            spread = _typical(self._ask_until_legible(TypicalLatent(found["mean"])))
            found["gain"] = 1 / spread.clamp(min=max(float(spread.square().mean().sqrt()) * _FLOOR, 1e-30))
            server.put({f"backbone.{name}": found[name] for name in ("mean", "gain")})
        sums, start = self._ask(FeatureSum(found["mean"], found["gain"]), _CENTRE_SHARE), server.weights["head.weight"]
        # The cosines have nearly one mean, and the other features have none. So little of the centre is left to find.
        waves = _waves(server.model)
        cosines, rest = sums["sum"].tensor_split([waves // 2])
        parts = [(cosines, float(cosines.mean())), *((part, 0.0) for part in rest.tensor_split([waves // 2]))]
        found["centre"] = torch.cat([_shrunk(*part, sums.noise) for part in parts if len(part[0])]) / sums.samples
        found["weights"] = start.clone() if server.plan.inherits else torch.zeros_like(start)

    def _ask_until_legible(self, query: Query) -> Sums:
        """With few clips it asks twice, and weighs the answers by their precision."""
        first = self._ask(query, _SCALING_SHARES[0])
        if first.noise <= _LEGIBLE * first.samples:
            return first
        second = self._ask(query, _SCALING_SHARES[1])
        if first.samples != second.samples or math.isinf(first.noise + second.noise):
            return min(first, second, key=lambda sums: sums.noise)
        part = first.noise**2 / (first.noise**2 + second.noise**2)
        totals = {name: first[name].lerp(second[name], part) for name in first}
        return Sums(totals, first.samples, second.noise * part**0.5)

    def _ask(self, query: Query, share: float) -> Sums:
        self._left -= share
        return self._server.ask(query, share=share)


def _waves(model: Any) -> int:
    """How many Fourier features come before the linear ones."""
    return model.hparams["random_features"] // 2 * 2


def _emphasis(model: Any, like: Tensor) -> Tensor:
    """Each feature's factor [D]. The steps are those on features that have been multiplied by it."""
    factors = like.new_ones(like.shape[1])
    if waves := _waves(model):
        factors[waves:] = _LINEAR_WEIGHT
    return factors


def _encoded(client: Client, mean: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """The features and labels. They are exact, so they stay in memory, and out of any checkpoint."""
    kept, scaling = client.secrets, torch.stack([mean, gain])
    client.state.pop("ridge features", None)
    if "ridge/scaling" not in kept or not torch.equal(kept["ridge/scaling"], scaling):
        kernel = action_model(client).kernel
        kernel.load_state_dict({"mean": mean, "gain": gain}, strict=False)
        features, labels = zip(*((kernel(latents), labels) for latents, labels in each_clip(client)), strict=True)
        kept |= {"ridge/scaling": scaling, "ridge/features": torch.cat(features), "ridge/labels": torch.cat(labels)}
    return kept["ridge/features"], kept["ridge/labels"]


def _typical(sums: Sums) -> Tensor:
    """The mean direction, times the mean length of the rows in the fullest stretch of bins."""
    counts, direction = sums["size"] / sums.samples, sums["direction"] / sums.samples
    window = torch.tensor([[[1.0, 2, 3, 2, 1]]])
    peak = int(F.conv1d(counts[None, None], window, padding=2).argmax())
    near = torch.arange(max(0, peak - 3), min(_BINS, peak + 4))
    weights, lengths = counts[near].clamp(min=1e-9), 2 ** ((near - _BINS // 2) / _BINS_AN_OCTAVE)
    return _shrunk(direction, float(direction.mean()), sums.noise / sums.samples) * (weights @ lengths / weights.sum())


def _shrunk(values: Tensor, towards: float, noise: float) -> Tensor:
    """James and Stein's estimate: without the share of their scatter that is noise."""
    scatter = float((values - towards).square().mean())
    return towards + (values - towards) * max(0.0, 1 - noise**2 / max(scatter, 1e-30))
