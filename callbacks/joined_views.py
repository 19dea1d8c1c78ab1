"""The ground for methods whose clients each hold one view, and whose server joins the samples by id."""

from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fedclust import ClusterClient
from fedclust.comparison.base import ViewClient
from fedclust.data.scenarios import MIN_GROUP
from fedcv import Callback, Client, Message, Server, Tensors
from fedcv.errors import FedCVError, listing, require


class JoinedViews(Callback):
    """Once, each client sends a hash of each of its ids. The server then knows which rows are the same sample.

    A subclass gathers values for each sample with ``gather``, and gives the clients their clusters with ``tell``.

    Attributes:
        views: By client, its view.
        places: By client, where its samples are among all N.
        counted: By client, which of its samples it scores. Each is scored once, where its label is known.
    """

    saved: ClassVar[tuple[str, ...]] = ("views", "places", "counted")
    provides = ("joined views",)
    single_replies = ("sample_ids", "sample_codes")
    discloses = "a hash of each sample's id, and a code from which much of it can be rebuilt"

    def setup(self, model: LightningModule) -> None:
        name = type(self).__name__
        require(
            isinstance(model, ViewClient), f"{name} is for clustering: use it with its overlay, method/{name.lower()}."
        )
        self.views: dict[int, int] = {}
        self.places: dict[int, Tensor] = {}
        self.counted: dict[int, Tensor] = {}

    # The server half

    @property
    def present(self) -> Tensor:
        """[N, V]"""
        return self.table({i: torch.ones(len(places), dtype=torch.bool) for i, places in self.places.items()})

    def table(self, rows: dict[int, Tensor]) -> Tensor:
        """Clients' values [n, ...] as one [N, V, ...], with zeros for those that none has sent."""
        like, count = next(iter(rows.values())), 1 + max(int(places.max()) for places in self.places.values())
        table = like.new_zeros(count, 1 + max(self.views.values()), *like.shape[1:])
        for client_id, values in rows.items():
            table[self.places[client_id], self.views[client_id]] = values
        return table

    def on_eligibility(self, server: Server) -> None:
        if not self.views:
            self._join(server)

    def gather(
        self, server: Server, name: str, widths: dict[str, int], clients: Any = None, with_weights: bool = False
    ) -> Tensors:
        """Ask for values [n, width] by name, and return each as [N, V, width]."""
        replies = {}
        for client_id in server.samples if clients is None else clients:
            like = {key: torch.empty(server.samples[client_id], width) for key, width in widths.items()}
            replies[client_id] = ask_one(server, client_id, name, "sample_codes", like, with_weights)
        return {key: self.table({i: reply[key] for i, reply in replies.items()}) for key in widths}

    def tell(self, server: Server, shares: Tensor) -> None:
        """Send each client its own samples' clusters, from the clusters' shares [N, K]."""
        confidence, clusters = shares.max(1)

        def message(client_id: int) -> Message:
            own = self.places[client_id]
            told = {"cluster": clusters[own].short(), "confidence": confidence[own], "counted": self.counted[client_id]}
            return {"sample_clusters": told}

        self.require_answers([i for i, _ in server.exchange("clusters", {}, send=message)], list(server.samples))

    @staticmethod
    def require_answers(answered: list[int], asked: list[int]) -> None:
        missing = sorted(set(asked) - set(answered))
        require(
            not missing,
            f"Client {listing(missing)} gave no usable answer, and no other has its view of its samples. With real "
            "sites, start the server again, and give it --quorum 1 so that it waits.",
        )

    def _join(self, server: Server) -> None:
        model: Any = server.model
        replies = {}
        for client_id, count in server.samples.items():
            like = {"keys": torch.zeros(count, dtype=torch.long), "labelled": torch.zeros(count, dtype=torch.bool)}
            replies[client_id] = ask_one(server, client_id, "ids", "sample_ids", like | {"view": torch.tensor(0)})
        keys = torch.cat([reply["keys"] for reply in replies.values()]).unique()
        self.views = {client_id: int(reply["view"]) for client_id, reply in replies.items()}
        self.places = {client_id: torch.searchsorted(keys, reply["keys"]) for client_id, reply in replies.items()}
        names, present = [view["name"] for view in model.description["views"]], self.present
        for view, name in enumerate(names):
            rows = sum(len(places) for client_id, places in self.places.items() if self.views[client_id] == view)
            twice = rows - int(present[:, view].sum())
            require(
                not twice, f"{twice} ids of the view {name} are at more than one site. A sample's view must be at one."
            )
        self.require_overlap(names, present, max(MIN_GROUP, model.num_clusters))
        owners = torch.full((len(keys),), -1)
        for only_labelled in (False, True):
            for client_id, places in reversed(self.places.items()):
                owners[places[replies[client_id]["labelled"].bool() | (not only_labelled)]] = client_id
        self.counted = {client_id: owners[places] == client_id for client_id, places in self.places.items()}

    def require_overlap(self, names: list[str], present: Tensor, fewest: int) -> None:
        complete, shared = int(present.all(1).sum()), present.float().T @ present.float()
        if complete < fewest:
            one, other = divmod(int(shared.argmin()), len(names))
            raise FedCVError(
                f"The sites have {complete or 'no'} ids in common, which is too few to match their clusters. The views "
                f"{names[one]} and {names[other]} share {shared.min():.0f}. Write a sample's id alike at all sites."
            )

    # The client half

    @staticmethod
    @torch.no_grad()
    def own_codes(client: Client) -> tuple[int, Tensor]:
        """Its view, and its samples' codes [n, width] under the model as it stands."""
        model, loader = client.model, client.site.train
        assert isinstance(model, ViewClient)
        ((view, values),) = loader.samples.views.items()  # type: ignore[union-attr]
        return view, model.code(view, model.scalers[view](values.to(model.device)))

    def on_request(self, client: Client) -> None:
        site: Any = client.site
        if client.exchange == "ids":
            view, labelled = torch.tensor(next(iter(site.train.samples.views))), site.test.samples.labels >= 0
            client.send("sample_ids", {"keys": site.train.keys, "labelled": labelled, "view": view})
        elif client.exchange == "clusters":
            client.results.update(client.received["sample_clusters"])

    def on_score_start(self, client: Client) -> None:
        assert isinstance(client.model, ClusterClient)
        client.model.answers = client.results


def ask_one(server: Server, client_id: int, name: str, kind: str, like: Tensors, with_weights: bool = False) -> Tensors:
    """One client at a time, since each has its own number of rows."""
    replies = server.exchange(name, {kind: like}, [client_id], with_weights=with_weights)
    JoinedViews.require_answers([answered for answered, _ in replies], [client_id])
    return server.sum(kind)
