"""The columns that set each cluster apart, from sums that the sites' policy holds for like any other."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from fedclust.cca import CCAClient
from fedclust.data.batches import Batches, in_order
from fedclust.data.profiles import rank_columns
from fedcv import Client, Server, Summands, Total
from fedcv.stats.moments import Moments

_ASSIGN, _VALUES_AT_ONCE = "cca/final_clusters", 2**22


class ClusterColumns(Moments):
    """A view's moments for each cluster, and the clusters' sizes. Only the total of the squares is sent."""

    view: int
    count: int

    def totals(self, model: Any) -> dict[str, Total]:
        totals = super().totals(model)
        by_cluster = {name: replace(totals[name], groups=self.count) for name in ("count", "sum", "sparse")}
        squares = replace(totals["squares"], groups=self.count, pooled=True)
        return totals | by_cluster | {"squares": squares, "sizes": Total((), self.count)}

    def values(self, client: Client) -> Iterator[tuple[Tensor, Tensor]]:
        samples, device = client.site.train.samples, client.model.device  # type: ignore[union-attr]
        for batch in Batches(samples, self._rows_at_once) if self.view in samples.views else ():
            yield batch.views[self.view].to(device), batch.present[:, self.view].to(device)

    def summands(self, client: Client) -> Iterator[dict[str, Summands]]:
        kept, totals = client.read_state(_ASSIGN), self.totals(client.model)
        yield {"sizes": Summands(kept["counted"], group=kept["cluster"].where(kept["counted"], -1))}
        for parts, clusters in zip(super().summands(client), kept["cluster"].split(self._rows_at_once), strict=False):
            yield {
                name: replace(part, group=clusters.where(part.groups() >= 0, -1)) if totals[name].groups else part
                for name, part in parts.items()
            }

    @property
    def _rows_at_once(self) -> int:
        """Sparse rows are made dense to be added by cluster."""
        return max(64, _VALUES_AT_ONCE // self.width)


def describe(server: Server, held: dict[int, list[int]]) -> list[dict[str, Any]]:
    """Under a minimum count, the sizes are off by a few samples, and that of a cluster below the minimum is 0."""
    model = server.model
    assert isinstance(model, CCAClient)
    clients = [client_id for client_id in server.present if client_id in held]
    answered = {client_id for client_id, _ in server.exchange(_ASSIGN, {}, clients, with_weights=True)}
    server.leave_out(set(clients) - answered)
    views = []
    for number, view in enumerate(model.description["views"]):
        total = server.ask(ClusterColumns(view["width"], number, model.found_clusters), clients)
        filled = total["count"] + total["sparse"][:, None]
        views.append((view, *(part.cpu().numpy() for part in (filled, total["sum"], total["squares"][None]))))
    return rank_columns(views, total["sizes"].round().long().tolist())


@torch.no_grad()
def answer(client: Client) -> None:
    """A client works out its samples' clusters, unless the server has told it those."""
    if client.exchange != _ASSIGN:
        return
    model = client.model
    assert isinstance(model, CCAClient)
    if model.is_vertical:
        clusters, counted = client.results["cluster"].long(), client.results["counted"]
    else:
        clusters = logits(client).argmax(1)
        counted = torch.ones_like(clusters, dtype=torch.bool)
    client.state[_ASSIGN] = {"cluster": clusters, "counted": counted}


def logits(client: Client) -> Tensor:
    """[N, K], in the order of the client's samples."""
    model = client.model
    return torch.cat([model(move_data_to_device(batch, model.device)) for batch in in_order(client.site.train)])
