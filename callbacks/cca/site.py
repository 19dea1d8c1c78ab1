"""What a client keeps for the recipe: which views each sample has, its codes, and its cluster."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from fedclust.cca import CCAClient, ViewMap
from fedclust.data.batches import in_order
from fedclust.data.scenarios import MIN_GROUP
from fedcv import Client, Summands

LINEAR, KERNEL = "linear", "kernel"
_ROWS_AT_ONCE = 4096


def survey(client: Client) -> Tensor:
    """The views that it holds [V]. One that only one or two samples have here counts as absent."""
    present = torch.cat([batch.present for batch in in_order(client.site.train)]).to(client.model.device)
    present = present & (present.sum(0) >= MIN_GROUP)
    client.state["cca"] = {"present": present, "weights": torch.ones(len(present), device=present.device)}
    return present.any(0)


class Samples:
    """One client's samples, in a fixed order.

    Attributes:
        present: Which views each has [N, V].
        weights: What each counts in the covariances between views [N].
        views: Those that any has.
    """

    def __init__(self, client: Client, kernel: bool = False) -> None:
        assert isinstance(client.model, CCAClient)
        self.client, self.model, self.form = client, client.model, KERNEL if kernel else LINEAR
        kept = client.read_state("cca")
        self.present, self.weights = kept["present"], kept["weights"]
        self.views = [view for view, held in enumerate(self.present.any(0).tolist()) if held]

    @property
    def linked(self) -> Tensor:
        """Whether each has several views [N]."""
        return self.present.sum(1) > 1

    def values(self, view: int) -> Iterator[tuple[Tensor, Tensor]]:
        """For each batch a view's values, and which samples have it."""
        for batch in in_order(self.client.site.train) if view in self.views else ():
            values, device = batch.views[view], self.model.device
            yield (values.coalesce() if values.is_sparse else values).to(device), batch.present[:, view].to(device)

    def view_map(self, view: int) -> ViewMap:
        own = self.model.view_map(view)
        own.load_state_dict(self.client.read_state(f"cca/scaling/{view}"), strict=False)
        return own

    def fourier(self, view: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The same for its Fourier features."""
        if view in self.views:
            components = self.client.read_state(f"cca/{LINEAR}/{view}")["code"].split(_ROWS_AT_ONCE)
            features = map(self.model.view_map(view).fourier, components)
            yield from zip(features, self.present[:, view].split(_ROWS_AT_ONCE), strict=True)

    def code(self, view: int) -> Tensor:
        """[N, m], with zeros for a sample that lacks the view."""
        return self.client.read_state(f"cca/{self.form}/{view}")["code"].float()

    def keep_code(self, view: int, code: Tensor) -> None:
        code = code.where(self.present[:, view, None], 0)
        self.client.state[f"cca/{self.form}/{view}"] = {"code": code.half() if self.form == KERNEL else code}

    def cluster_sums(self) -> dict[str, Summands]:
        """Of the samples in use, by cluster: each view's codes and count, and all members and the linked ones."""
        kept = self.client.state["cca/search"]
        clusters, ones = kept["clusters"].where(kept["used"], -1), torch.ones_like(self.weights)
        parts = {
            "members": Summands(ones, group=clusters),
            "linked": Summands(ones, group=clusters.where(self.linked, -1)),
        }
        kept["counted"] = (self.present & kept["used"][:, None]).float()
        for view in self.views:
            own = clusters.where(self.present[:, view], -1)
            parts |= {f"sums/{view}": Summands(self.code(view), group=own), f"counts/{view}": Summands(ones, group=own)}
            if weighting := self.client.weighting.get(f"sums/{view}"):
                kept["counted"][:, view] = weighting.samples
        return parts

    def points(self, directions: Mapping[int, Tensor]) -> Tensor:
        """Each sample's place [N, d]: the sum over its views of the code's leading columns, times the directions."""
        return torch.stack([self.code(v)[:, : len(directions[v])] @ directions[v] for v in self.views]).sum(0)

    def having(self, view: int | None) -> Tensor:
        """Whether each has the view; or, for ``None``, several views [N]."""
        return self.linked if view is None else self.present[:, view]

    def start_search(self, clusters: Tensor, used: Tensor, inverses: Mapping[int, Tensor]) -> dict[str, Summands]:
        """Keep each sample's cluster, and its leverages under the regressions with these diagonal inverses."""
        leverages = torch.zeros_like(self.present, dtype=torch.float32)
        for view in self.views:
            leverages[:, view] = (self.code(view).square() @ inverses[view]).clamp(max=0.95)
        self.client.state["cca/search"] = {"clusters": clusters, "used": used, "leverages": leverages}
        return self.cluster_sums()

    def left_out_scores(self, weights: Mapping[int, Tensor], terms: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """By view, each sample's scores [N, K] from the regression without it: (ŷ − h y) / (1 − h), at leverage h."""
        kept, scores = self.client.read_state("cca/search"), {}
        for view in self.views:
            shares, scales, thresholds = terms[view]
            leverage, counted = kept["leverages"][:, view, None], kept["counted"][:, view, None]
            targets = (F.one_hot(kept["clusters"], len(shares)) - shares) * scales
            fitted = self.code(view) @ weights[view] - leverage * counted * targets
            scores[view] = fitted / (1 - leverage * kept["used"][:, None]) - thresholds * self.present[:, view, None]
        return scores
