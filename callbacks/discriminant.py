"""Linear discriminant analysis for re-identification, from sums over clients."""

from collections.abc import Iterator

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from callbacks.support import send_moments, solving_round, standardisation
from fedcv import Callback, Client, Server, Stage
from fedcv.data.matrices import symmetric, upper_half
from fedcv.errors import require, require_positive
from fedcv.video import ReIDClient, each_clip

_MOMENTS, _SCATTER = "discriminant moments", "discriminant scatter"
_EVEN = 0.6  # the ratio of scatters at which a direction has half its weight
_FEW_PEOPLE = 40


class Discriminant(Callback):
    """Finds, in one round, the linear embedding that pooled data would give.

    Each client sends its second moment Σ x xᵀ [D, D], and each identity's sum and count, over its standardised tokens.
    The server whitens the scatter within identities, S + s · mean(diag S) · I. A direction in which the identities'
    means then have the scatter e is weighted by e / (e + 0.6). The means of C identities span only C − 1 directions,
    so if the embedding keeps all D, none has a weight below 40 / C.

    Args:
        shrinkage: s, relative to the data's own scatter.
    """

    saved = ("clients",)
    single_replies = ()
    means = ()
    order = Stage.FINAL_MODEL

    def __init__(self, shrinkage: float = 0.5) -> None:
        require_positive("Discriminant", shrinkage=shrinkage)
        self.shrinkage = shrinkage

    def setup(self, model: LightningModule) -> None:
        fixed = isinstance(model, ReIDClient) and model.hparams["backbone"] == "fixed"
        require(fixed, "Discriminant needs a ReIDClient with the backbone fixed: use --config method/ridge.")
        assert isinstance(model, ReIDClient)
        self._shape = model.num_classes, model.head.in_features
        self._same_unit = bool(model.description["encoder"]["encoder"])
        self.clients: list[int] = []

    def on_round_end(self, server: Server) -> None:
        """Later rounds have work only if a client was missing."""
        if not solving_round(server, self) or len(self.clients) == len(server.samples):
            return
        people, width = self._shape
        mean, gain = standardisation(server, _MOMENTS, width, self._same_unit)
        shapes = {"second": (width * (width + 1) // 2,), "sums": (people, width), "counts": (people,)}
        like = {"scatter": {name: torch.empty(shape, dtype=torch.float64) for name, shape in shapes.items()}}
        replies = server.exchange(_SCATTER, like, send={"standardisation": {"mean": mean, "gain": gain}}, exact=True)
        if len(answered := [client_id for client_id, _ in replies]) > len(self.clients):
            self.clients, total = answered, server.sum("scatter")
            centre, projection = self._solve(symmetric(total["second"], width), total["sums"], total["counts"])
            projection = projection[:, : len(server.weights["head.weight"])].float()
            server.put({"centre": mean + (centre / gain).nan_to_num(0, 0, 0), "head.weight": projection.T * gain})
        require(self.clients, "No client has sent its scatter.")

    def _solve(self, second: Tensor, sums: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The mean [D], and a projection [D, D] whose most telling columns come first."""
        sums, counts = sums[counts > 0], counts[counts > 0, None]
        centre, weighted = sums.sum(0) / counts.sum(), sums / counts.sqrt()
        within = second - weighted.T @ weighted
        level = float(within.diagonal().mean())
        require(
            level > 1e-6 * float(second.diagonal().mean()),
            "Discriminant analysis needs at least one training identity with two different pictures.",
        )
        within.diagonal().add_(self.shrinkage * level)
        root = torch.linalg.cholesky(within)
        between = torch.linalg.solve_triangular(root, (weighted - counts.sqrt() * centre).T, upper=False)
        directions, spreads, _ = torch.linalg.svd(between, full_matrices=len(counts) < len(root))
        weights = torch.nn.functional.pad(spreads**2 / (spreads**2 + _EVEN), (0, len(root) - len(spreads)))
        weighed = directions * weights.clamp(min=min(1, _FEW_PEOPLE / len(counts)))
        return centre, torch.linalg.solve_triangular(root.T, weighed, upper=True)

    def on_request(self, client: Client) -> None:
        if client.exchange == _MOMENTS:
            send_moments(client, (latents for latents, _ in _clips(client)))
        elif client.exchange == _SCATTER:
            given, (people, width) = client.received["standardisation"], self._shape
            zeros = given["mean"].double().new_zeros
            second, sums, counts = zeros(width, width), zeros(people, width), zeros(people)
            for latents, labels in _clips(client):
                rows = (latents - given["mean"]) * given["gain"]
                second += rows.flatten(0, 1).T @ rows.flatten(0, 1)
                sums.index_add_(0, labels, rows.sum(1).double())
                counts += labels.bincount(minlength=people) * rows.shape[1]
            client.send("scatter", {"second": upper_half(second), "sums": sums.float(), "counts": counts}, exact=True)


def _clips(client: Client) -> Iterator[tuple[Tensor, Tensor]]:
    assert isinstance(client.model, ReIDClient)
    for latents, labels in each_clip(client):
        yield client.model.camera_norm(latents), labels
