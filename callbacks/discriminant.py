"""Linear discriminant analysis for re-identification, from sums over clients."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv import Client, Query, Server, Solver, Summands, Tensors, Total
from fedcv.errors import require, require_positive
from fedcv.stats.moments import Moments, standardisation
from fedcv.video import ReIDClient
from fedcv.video.batch_statistics import measure_at
from fedcv.video.data.batches import each_clip
from fedcv.video.matching import has_local_identities, match_people

_EVEN = 0.6  # the ratio of scatters at which a direction has half its weight
_FEW_PEOPLE = 40
_FEATURES = "backbone features"
_CLIPS_AT_ONCE = 256


class TokenMoments(Moments):
    def values(self, client: Client) -> Iterator[tuple[Tensor, None]]:
        return ((latents, None) for latents, _ in _clips(client))


class Scatter(Query):
    """Over the standardised tokens x: Σ x xᵀ [D, D], and each identity's sum [C, D] and count [C]."""

    mean: Tensor
    gain: Tensor

    def totals(self, model: ReIDClient) -> dict[str, Total]:
        people, width = model.num_classes, len(self.mean)
        second = Total((width, width), people, pooled=True, symmetric=True)
        return {"second": second, "sums": Total((width,), people), "counts": Total((), people)}

    def summands(self, client: Client) -> Iterator[dict[str, Summands]]:
        for latents, labels in _clips(client):
            rows = (latents - self.mean) * self.gain
            yield {
                "second": Summands(rows, rows, labels),
                "sums": Summands(rows.sum(1), group=labels),
                "counts": Summands(torch.full_like(labels, rows.shape[1]), group=labels),
            }


class LocalScatter(Query):
    """For the ``withheld`` identities [C]: the scatter about each one's mean at its client, and the means' own."""

    mean: Tensor
    gain: Tensor
    withheld: Tensor

    def totals(self, model: ReIDClient) -> dict[str, Total]:
        matrix = Total((len(self.mean),) * 2, symmetric=True)
        return {"within": matrix, "between": matrix, "sum": Total(self.mean.shape), "count": Total()}

    def summands(self, client: Client) -> Iterator[dict[str, Summands]]:
        sums, counts = self.mean.new_zeros(len(self.withheld), len(self.mean)), self.mean.new_zeros(len(self.withheld))
        for latents, labels in _clips(client):
            sums.index_add_(0, labels, (latents.mean(1) - self.mean) * self.gain)
            counts += labels.bincount(minlength=len(counts))
        for latents, labels in _clips(client):
            means, counted, tokens = sums[labels] / counts[labels, None], self.withheld[labels], latents.shape[1]
            apart = (latents - self.mean) * self.gain - means[:, None]
            yield {
                "within": Summands(apart, apart, counted),
                "between": Summands(tokens * means, means, counted),
                "sum": Summands(tokens * means, group=counted),
                "count": Summands(torch.full_like(labels, tokens), group=counted),
            }


class Discriminant(Solver):
    """Finds, in one round, the linear embedding that pooled data would give.

    Each client sends its second moment Σ x xᵀ [D, D], and each identity's sum and count, over its standardised tokens.
    The server whitens the scatter within identities, S + s · mean(diag S) · I. A direction in which the identities'
    means then have the scatter e is weighted by e / (e + 0.6). The means of C identities span only C − 1 directions,
    so if the embedding keeps all D, none has a weight below 40 / C.

    A minimum count withholds the sum of an identity with few clips. Those identities are not linked across clients:
    each client works out their scatters from its own clips.

    On an image model that has trained, a token is a frame's features. Each client works them out once, under its
    camera's own BatchNorm statistics, and keeps them until the analysis is done.

    Args:
        shrinkage: s, relative to the data's own scatter.
        match: With data.identities local, first match people across cameras by their means, as LinkIdentities does.
            That needs features on which most such matches are right, as those of a backbone that has trained.
    """

    queries = (TokenMoments, Scatter, LocalScatter)
    provides = ("discriminant analysis",)
    single_replies = ()

    def __init__(self, shrinkage: float = 0.5, match: bool = False) -> None:
        require_positive("Discriminant", shrinkage=shrinkage)
        self.shrinkage, self.match = shrinkage, match

    def setup(self, model: LightningModule) -> None:
        require(
            isinstance(model, ReIDClient) and model.solves_head,
            "Discriminant needs a ReIDClient whose head is solved for: use --config method/ridge or method/finetune.",
        )
        assert isinstance(model, ReIDClient)
        self._same_unit, self._on_pixels = bool(model.description["encoder"]["encoder"]), model.on_pixels
        self.reset()

    def on_round_start(self, server: Server) -> None:
        if self._on_pixels and server.phase.train:  # no loss reaches them
            server.withhold(("centre", "head.weight"))

    def solve(self, server: Server) -> None:
        if not self._on_pixels:
            self._analyse(server)
            return
        ready = {client_id for client_id, _ in server.exchange(_FEATURES, {}, server.present, with_weights=True)}
        server.leave_out(set(server.present) - ready)
        self._analyse(server)
        server.exchange(f"no more {_FEATURES}", {}, server.present)

    def on_request(self, client: Client) -> None:
        if client.exchange.endswith(_FEATURES):
            client.state[_FEATURES] = _features(client) if client.exchange == _FEATURES else {}

    def _analyse(self, server: Server) -> None:
        size, width = server.weights["head.weight"].shape
        mean, gain = standardisation(server.ask(TokenMoments(width)), self._same_unit)
        second, sums, counts = (total.double() for total in server.ask(Scatter(mean, gain)).values())
        people, withheld = len(counts), counts == 0
        if self.match and has_local_identities(server.model):
            model: Any = server.model
            groups = match_people(sums, model.classes, ~withheld)
            sums, counts = (torch.zeros_like(total).index_add_(0, groups, total) for total in (sums, counts))
            people = len(groups.unique())
        weighted = sums[counts > 0] / counts[counts > 0, None].sqrt()
        between, total, count = weighted.T @ weighted, sums.sum(0), counts.sum()
        within = second - between
        if server.plan.policy is not None and withheld.any():
            rest = server.ask(LocalScatter(mean, gain, withheld))
            within, between = within + rest["within"], between + rest["between"]
            total, count = total + rest["sum"], count + rest["count"]
        else:
            people -= int(withheld.sum())
        require(
            within.trace() > 1e-6 * between.trace(),
            "Discriminant analysis needs at least one training identity with two different pictures.",
        )
        centre = total / count
        projection = self._projection(within, between - count * centre.outer(centre), people)[:, :size].float()
        server.put({"centre": mean + (centre / gain).nan_to_num(0, 0, 0), "head.weight": projection.T * gain})

    def _projection(self, within: Tensor, between: Tensor, people: int) -> Tensor:
        """[D, D], with the most telling columns first."""
        root = torch.linalg.cholesky(
            within.diagonal_scatter(within.diagonal() + self.shrinkage * within.diagonal().mean())
        )
        whitened = torch.linalg.solve_triangular(
            root, torch.linalg.solve_triangular(root, between, upper=False).T, upper=False
        )
        ratios, directions = (part.flip(-1) for part in torch.linalg.eigh(whitened))
        weights = (ratios / (ratios.abs() + _EVEN)).clamp(min=min(1, _FEW_PEOPLE / people))
        return torch.linalg.solve_triangular(root.T, directions * weights, upper=True)


@torch.no_grad()
def _features(client: Client) -> Tensors:
    """Those of each frame of its clips [N, frames, D], and their labels [N]."""
    model: Any = client.model.eval()
    if model.calibrates and client.site.unlabelled is not None:
        model.set_norm(measure_at(client))
    features, labels = [], []
    for frames, people in each_clip(client):
        with client.autocast():
            features.append(model.backbone(frames.flatten(0, 1)[:, None]).unflatten(0, frames.shape[:2]))
        labels.append(people)
    return {"features": torch.cat(features), "labels": torch.cat(labels)}


def _clips(client: Client) -> Iterator[tuple[Tensor, Tensor]]:
    assert isinstance(client.model, ReIDClient)
    if client.model.on_pixels:
        held = client.read_state(_FEATURES)
        yield from zip(held["features"].split(_CLIPS_AT_ONCE), held["labels"].split(_CLIPS_AT_ONCE), strict=True)
        return
    for latents, labels in each_clip(client):
        yield client.model.camera_norm(latents), labels
