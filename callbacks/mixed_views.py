"""The ground that multi-view and single-view clients need to share one model."""

from functools import cache

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from callbacks.feddyn import FedDyn
from callbacks.scaffold import Scaffold
from callbacks.sla import SLA
from fedclust import ClusterClient
from fedclust.data.scenarios import MIN_GROUP
from fedclust.models.units import unit_sizes
from fedcv import Callback, Client, Server, Stage, Tensors
from fedcv.errors import require


class MixedViews(Callback):
    """Standardises each view for the whole federation, and gives each client just the layers for its own views.

    Once, each client says which views it has, and the server sums each view's count, values [D] and squared deviations
    [D]. Minima, maxima and the statistics of very few samples would give samples away, and are not sent.

    Args:
        equalise: How a view's features are scaled. At 0 they all get one scale, and keep their relative sizes. At 1
            each gets unit variance. In between, a feature is divided by that power of its standard deviation. Features
            in different units are first brought to one.
    """

    saved = ("views",)
    provides = ("scaled views",)
    single_replies = ("views",)
    discloses = "each column's sums, however few samples have a value in it"
    any_device = True
    order = Stage.SITES  # other callbacks must know who holds what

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
        first = not self.views
        like = {"views": {"held": torch.zeros(len(model.widths), dtype=torch.bool)}}
        sums = {"statistics": _no_sums(model)}
        for client_id, reply in server.exchange("survey", like | sums, clients):
            self.views[client_id] = reply["views"]["held"].nonzero().flatten().tolist()
        if first and self.views:
            # A second pass about the mean, because E[x²] − E[x]² would lose a small variance to rounding.
            means = _means(server.sum("statistics"))
            server.exchange("survey/spread", sums, self.views, {"statistics": means}, exact=True)
            for view, variance in _means(server.sum("statistics")).items():
                units = unit_sizes(variance.sqrt(), model.is_table(int(view)))
                scale = units * self._scale(variance / units**2)
                server.put({f"scalers.{view}.mean": means[view], f"scalers.{view}.scale": scale})

    def _scale(self, variance: Tensor) -> Tensor:
        """Divisors that leave the view a mean variance of 1. A constant feature is divided like the median one."""
        varies = variance > 0
        if not varies.any():
            return torch.ones_like(variance)
        scale = variance.where(varies, variance[varies].median()) ** (self.equalise / 2)
        return scale * (variance / scale**2).mean().sqrt()

    def on_request(self, client: Client) -> None:
        if client.exchange not in ("survey", "survey/spread"):
            return
        assert isinstance(client.model, ClusterClient)
        own, sums = _moments(client, client.model.widths), _no_sums(client.model)
        for view in (own["counts"] >= MIN_GROUP).nonzero().flatten().tolist():
            sums["counts"][view] = count = int(own["counts"][view])
            value = own[f"mean.{view}"]
            if client.exchange == "survey/spread":
                value = own[f"variance.{view}"] + (value - client.received["statistics"][str(view)].cpu()) ** 2
            sums[str(view)] = count * value
            if f"filled.{view}" in sums:
                sums[f"filled.{view}"], sums[str(view)] = _around_gaps(client, view)
        client.send("statistics", sums, exact=True)
        if client.exchange == "survey":
            client.send("views", {"held": own["counts"] > 0})


def _no_sums(model: ClusterClient) -> Tensors:
    """A view with empty cells also counts each column's filled ones."""
    sums = {"counts": torch.zeros(len(model.widths), dtype=torch.long)}
    for view, about in enumerate(model.description["views"]):
        for name in (str(view), *[f"filled.{view}"] * ("gaps" in about)):
            sums[name] = torch.zeros(about["width"], dtype=torch.float64)
    return sums


def _means(sums: Tensors) -> Tensors:
    counts = [sums.get(f"filled.{view}", count) for view, count in enumerate(sums["counts"])]
    return {str(view): sums[str(view)] / count.clamp(min=1) for view, count in enumerate(counts)}


def _around_gaps(client: Client, view: int) -> tuple[Tensor, Tensor]:
    """Each column's filled cells, and their sum; or that of their squared deviations, once the mean is known."""
    values = torch.cat([batch.views[view][batch.present[:, view]] for batch in client.site.train or ()]).double()
    if client.exchange == "survey/spread":
        values = (values - client.received["statistics"][str(view)].cpu()) ** 2
    return (~values.isnan()).double().sum(0), values.nansum(0)


def _moments(client: Client, widths: list[int]) -> Tensors:
    """Each view's count, mean and variance. They are rounded to FP32, so that sums of a constant are exact in FP64."""
    pooled = {"counts": torch.zeros(len(widths), dtype=torch.float64)}
    for view, width in enumerate(widths):
        pooled[f"mean.{view}"], pooled[f"variance.{view}"] = torch.zeros(2, width, dtype=torch.float64)
    for batch in client.site.train or ():
        for view, values in batch.views.items():
            if len(values := values[batch.present[:, view]].double()):
                _merge(pooled, view, len(values), values.mean(0), values.var(0, correction=0))
    return {name: tensor if name == "counts" else tensor.float().double() for name, tensor in pooled.items()}


def _merge(pooled: Tensors, view: int, count: int, mean: Tensor, variance: Tensor) -> None:
    """Add a group of samples to a running mean and variance, without the cancellation of E[x²] − E[x]²."""
    pooled["counts"][view] += count
    share, shift = count / pooled["counts"][view], mean - pooled[f"mean.{view}"]
    pooled[f"mean.{view}"] += share * shift
    pooled[f"variance.{view}"] = (1 - share) * (pooled[f"variance.{view}"] + share * shift**2) + share * variance
