"""The ground that multi-view and single-view clients need to share one model."""

from functools import cache

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from callbacks.feddyn import FedDyn
from callbacks.scaffold import Scaffold
from callbacks.sla import SLA
from fedclust.client import ClusterClient
from fedclust.scenarios import MIN_GROUP
from fedcv import Callback, Client, Server, Tensors
from fedcv.errors import require


class MixedViews(Callback):
    """Standardises each view for the whole federation, and gives each client just the layers for its own views.

    Once, a client reports for each view how many samples it has, and their mean [D] and variance [D]. Minima, maxima
    and the statistics of very few samples would give samples away, and are not sent.

    Args:
        equalise: How a view's features are scaled. At 0 they all get one scale, and keep their relative sizes. At 1
            each gets unit variance. In between, a feature is divided by that power of its standard deviation.
    """

    saved = ("views",)
    provides = ("scaled views",)
    order = -30  # other callbacks must know who holds what

    def __init__(self, equalise: float = 0.0) -> None:
        require(0 <= equalise <= 1, f"MixedViews: equalise must be from 0 to 1, not {equalise}.")
        self.equalise = equalise

    def conflict(self, other: Callback) -> str | None:
        whole = isinstance(other, Scaffold | FedDyn | SLA)
        return "it needs every client to train the whole model" if whole else None

    def setup(self, model: LightningModule) -> None:
        require(isinstance(model, ClusterClient), "MixedViews is for clustering: use it with --config multiview.")
        self.views: dict[int, list[int]] = {}

    def on_round_start(self, server: Server) -> None:
        model = server.model
        assert isinstance(model, ClusterClient)
        if unknown := server.samples.keys() - self.views.keys():
            self._survey(server, model, unknown)
        buffers = server.weights.keys() - server.parameters.keys()
        server.withhold(buffers)  # the server sets them, so clients keep them until they change

        @cache
        def part(views: tuple[int, ...]) -> tuple[list[str], list[str]]:
            trains, reads = (tuple(f"{layer}." for layer in layers) for layers in model.parts(views, server.phase.name))
            others = tuple(f"scalers.{view}." for view in range(len(model.widths)) if view not in views)
            read = [name for name in buffers if not name.startswith(others)]
            read += [name for name in server.parameters if name.startswith(reads)]
            return [name for name in server.parameters if name.startswith(trains)], read

        for client_id in server.samples:
            server.assign(client_id, *(part(tuple(self.views[client_id])) if client_id in self.views else ((), ())))

    def _survey(self, server: Server, model: ClusterClient, clients: set[int]) -> None:
        """A client that missed the first survey joins later, under the statistics that the model has trained with."""
        first, like = not self.views, _no_statistics(model.widths)
        pooled = {name: tensor.double() for name, tensor in like.items()}
        for client_id, reply in server.exchange("survey", {"statistics": like}, clients):
            found = reply["statistics"]
            self.views[client_id] = found["counts"].nonzero().flatten().tolist()
            for view, count in enumerate(found["counts"].tolist()):
                if count >= MIN_GROUP:
                    _merge(pooled, view, count, found[f"mean.{view}"], found[f"variance.{view}"])
        for view in range(len(model.widths)) if first else ():
            scale = self._scale(pooled[f"variance.{view}"])
            server.put({f"scalers.{view}.mean": pooled[f"mean.{view}"], f"scalers.{view}.scale": scale})

    def _scale(self, variance: Tensor) -> Tensor:
        """Divisors that leave the view a mean variance of 1. A constant feature is divided like the median one."""
        varies = variance > 0
        if not varies.any():
            return torch.ones_like(variance)
        scale = variance.where(varies, variance[varies].median()) ** (self.equalise / 2)
        return scale * (variance / scale**2).mean().sqrt()

    def on_request(self, client: Client) -> None:
        if client.exchange != "survey":
            return
        assert isinstance(client.model, ClusterClient)
        pooled = {name: tensor.double() for name, tensor in _no_statistics(client.model.widths).items()}
        for batch in client.site.train or ():
            for view, values in batch.views.items():
                if len(values := values[batch.present[:, view]].double()):
                    _merge(pooled, view, len(values), values.mean(0), values.var(0, correction=0))
        for view in (pooled["counts"] < MIN_GROUP).nonzero().flatten().tolist():
            pooled[f"mean.{view}"].zero_(), pooled[f"variance.{view}"].zero_()
        sent = {name: tensor.long() if name == "counts" else tensor.float() for name, tensor in pooled.items()}
        client.send("statistics", sent, exact=True)


def _no_statistics(widths: list[int]) -> Tensors:
    moments = {
        f"{name}.{view}": torch.zeros(width) for view, width in enumerate(widths) for name in ("mean", "variance")
    }
    return {"counts": torch.zeros(len(widths), dtype=torch.long), **moments}


def _merge(pooled: Tensors, view: int, count: int, mean: Tensor, variance: Tensor) -> None:
    """Add a group of samples to a running mean and variance, without the cancellation of E[x²] − E[x]²."""
    pooled["counts"][view] += count
    share, shift = count / pooled["counts"][view], mean - pooled[f"mean.{view}"]
    pooled[f"mean.{view}"] += share * shift
    pooled[f"variance.{view}"] = (1 - share) * (pooled[f"variance.{view}"] + share * shift**2) + share * variance
