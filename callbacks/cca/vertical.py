"""The recipe for sites that each hold other views of the same samples.

Products between views need a sample's codes in one place. So once each view is reduced, its site sends the server each
sample's linear code, and the server answers the later queries itself, as one client with all the codes would.
"""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from callbacks.cca.holders import Holders
from callbacks.cca.profiles import logits
from callbacks.cca.site import LINEAR, Samples
from callbacks.joined_views import JoinedViews, ask_one
from fedclust.cca import CCAClient
from fedclust.data.scenarios import MIN_GROUP, require_linked
from fedcv import Client, Query, Server, Site, Sums
from fedcv.data.policy import PERMISSIONS
from fedcv.engine.message import from_wire
from fedcv.errors import require

_CODES, _SCORES = "cca/sample_codes", "cca/sample_scores"
_NEED = (
    "No site has samples that link all the views, so the sites are taken to hold other columns of the same samples. To "
    "join those, each would send the server a hash of each id and a code for each sample, from which its values can be "
    "rebuilt"
)


class Joining(JoinedViews):
    """The server's side. It joins the samples by id as it is made, if the sites permit that."""

    def __init__(self, server: Server) -> None:
        plan, self._server = server.plan, server
        if plan.policy is not None:
            plan.policy.refuse_unless_allowed(_NEED, *PERMISSIONS)
        require(not plan.private and not plan.summed, f"{_NEED}. Neither noise nor a secure sum covers that.")
        self._holders: Holders | None = None
        self._join(server)

    def require_overlap(self, names: list[str], present: Tensor, fewest: int) -> None:
        """No sample needs every view, as long as a chain of shared samples leads from each view to each other."""
        links = present.float().T @ present.float() >= MIN_GROUP
        if not links.fill_diagonal_(False).any(0).all():
            super().require_overlap(names, present, MIN_GROUP)
        require_linked(names, links.numpy())

    def holders(self) -> Holders:
        """In place of the sites, once they have their linear codes."""
        if self._holders is None:
            server, present = self._server, self.present
            assert isinstance(server.model, CCAClient)
            site, plan = Site("all views", samples=len(present)), replace(server.plan, wire=torch.float32, policy=None)
            client = Client(0, server.round, "", site, server.model, plan, defaultdict(dict))
            client.state["cca"] = {"present": present, "weights": torch.ones(len(present))}
            for view in range(present.shape[1]):
                codes = torch.zeros(len(present), server.model.view_map(view).components)
                for i in (i for i, held in self.views.items() if held == view):
                    like = {"codes": codes[self.places[i]]}
                    codes[self.places[i]] = ask_one(server, i, _CODES, "sample_codes", like)["codes"]
                client.state[f"cca/{LINEAR}/{view}"] = {"code": codes}
            self._holders = _AtServer(server, client)
        return self._holders

    def assign(self) -> None:
        """Each site scores the clusters from its view, and is told the choice of all views together."""
        model = self._server.model
        assert isinstance(model, CCAClient)
        scores = self.gather(self._server, _SCORES, {"scores": model.found_clusters}, with_weights=True)["scores"]
        self.tell(self._server, scores.sum(1).softmax(1))


class _AtServer(Holders):
    def __init__(self, server: Server, client: Client) -> None:
        super().__init__(server, {})
        self._client = client

    def ask(self, query: Query) -> Sums:
        client, query = self._client, query.read(from_wire(query.message()[query.kind]))
        sums = query.add_up(client, query.batches(client))
        totals = {name: total.unpacked(sums[name]) for name, total in query.totals(client.model).items()}
        return Sums(totals, client.site.samples)

    def ask_view(self, view: int, query: Query) -> Sums:
        return self.ask(query)

    def ask_linking(self, query: Query) -> Sums:
        return self.ask(query)


@torch.no_grad()
def answer(client: Client) -> None:
    """The client's side. It sends nothing unless the sites have agreed that they hold different views."""
    model = client.model
    assert isinstance(model, CCAClient)
    if not model.is_vertical:
        return
    JoinedViews().on_request(client)
    if client.exchange == _CODES:
        samples = Samples(client)
        client.send("sample_codes", {"codes": samples.code(*samples.views)})
    elif client.exchange == _SCORES:
        client.send("sample_codes", {"scores": logits(client)}, exact=True)


def recall_clusters(client: Client) -> None:
    assert isinstance(client.model, CCAClient)
    if client.model.is_vertical:
        client.model.answers = client.results
