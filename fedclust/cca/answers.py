"""A client's side of the recipe. It keeps each sample's codes and cluster, and sends only sums over its samples."""

from collections.abc import Callable, Iterator
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional as F

from fedclust.cca.model import CCAClient, ViewMap, signed_root
from fedclust.cca.sums import KERNEL, LINEAR, PREFIX
from fedclust.data.batches import in_order
from fedclust.data.scenarios import MIN_GROUP
from fedclust.metrics import silhouette
from fedcv import Client, Tensors
from fedcv.data.matrices import upper_half

SHARPNESSES = 2 ** torch.arange(-3, 6.1, 0.25)
"""The factors that are tried between the scores and the logits."""

_ROWS_AT_ONCE = 4096
_ROUNDED = ("products", "fourier_moment", "links", "assign", "reassign", "lloyd")


@torch.no_grad()
def answer(client: Client) -> None:
    """Answer the exchange, if it is one of the recipe's. Those about codes start with their form."""
    if not client.exchange.startswith(PREFIX):
        return
    question = client.exchange.removeprefix(PREFIX)
    form, _, rest = question.partition("_")
    name = rest if form in (LINEAR, KERNEL) and rest != "components" else question
    assert isinstance(client.model, CCAClient)
    with torch.autocast(client.model.device.type, enabled=False):
        sums = _ANSWERS[name](_Site(client, client.model, form), client.received.get("cca", {}))
    client.send(question, sums, exact=name not in _ROUNDED)


class _Site:
    """One client's samples, in a fixed order."""

    def __init__(self, client: Client, model: CCAClient, form: str) -> None:
        self.client, self.model, self.form = client, model, form

    @property
    def present(self) -> Tensor:
        return self.client.read_state("cca")["present"]

    @property
    def views(self) -> list[int]:
        return self.present.any(0).nonzero().flatten().tolist()

    def code(self, view: int, form: str | None = None) -> Tensor:
        """[N, m], with zeros for a sample that lacks the view."""
        return self.client.read_state(f"cca/{form or self.form}/{view}")["code"].float()

    def values(self, view: int) -> Iterator[Tensor]:
        """Batches of the samples that have a view."""
        for batch in in_order(self.client.site.train):
            if len(rows := batch.present[:, view].nonzero().flatten()):
                values = batch.views[view]
                values = values if len(rows) == len(values) else values.index_select(0, rows)
                yield (values.coalesce() if values.is_sparse else values).to(self.model.device)

    def view_map(self, view: int) -> ViewMap:
        own = self.model.view_map(view)
        own.load_state_dict(self.client.read_state(f"cca/scaling/{view}"), strict=False)
        return own

    def fourier(self, view: int) -> Iterator[Tensor]:
        components = self.client.read_state(f"cca/{LINEAR}/{view}")["code"][self.present[:, view]]
        return map(self.model.view_map(view).fourier, components.split(_ROWS_AT_ONCE))

    def keep(self, form: str, view: int, rows: Tensor, dtype: torch.dtype) -> Tensors:
        code = rows.new_zeros(len(self.present), rows.shape[1], dtype=dtype)
        code[self.present[:, view]] = rows.to(dtype)
        self.client.state[f"cca/{form}/{view}"] = {"code": code}
        return {"squares": rows.square().sum(0), "count": torch.tensor(len(rows))}

    def cluster_sums(self, clusters: Tensor, used: Tensor, like: Tensor) -> Tensors:
        """Zeros stand for the views that the client lacks. ``like`` [V] has the widths of the codes."""
        count = int(self.client.state["cca/search"]["count"])
        sums = {
            f"sums/{view}": torch.zeros(count, width, device=used.device) for view, width in enumerate(like.tolist())
        }
        for view in self.views:
            sums[f"sums/{view}"].index_add_(0, clusters, self.code(view) * used[:, None])
        members = used.new_zeros(count, len(like), dtype=torch.int32)
        linked = used & (self.present.sum(1) > 1)
        sums["members"] = torch.stack([clusters[rows].bincount(minlength=count) for rows in (used, linked)]).int()
        return sums | {"counts": members.index_add_(0, clusters, (self.present & used[:, None]).int()).T}

    def left_out_scores(self, given: Tensors) -> dict[int, Tensor]:
        """By view, each sample's scores [N, K] from the regression without it: (ŷ − h y) / (1 − h), at leverage h."""
        kept, scores = self.client.state["cca/search"], {}
        for view in self.views:
            shares, leverage = given[f"shares/{view}"], (kept["leverages"][:, view] * kept["used"])[:, None]
            targets = (F.one_hot(kept["clusters"], len(shares)) - shares) / shares.sqrt()
            scores[view] = (self.code(view) @ given[f"weights/{view}"] - leverage * targets) / (1 - leverage)
        return scores


def _views(site: _Site, given: Tensors) -> Tensors:
    """A view that only one or two samples have here counts as absent, or its sums would be those samples."""
    present = torch.cat([batch.present for batch in in_order(site.client.site.train)]).to(site.model.device)
    present = present & (present.sum(0) >= MIN_GROUP)
    site.client.state["cca"] = {"present": present, "weights": torch.ones(len(present), device=present.device)}
    return {"held": present.any(0)}


def _columns(site: _Site, given: Tensors) -> Tensors:
    """For each column: how many cells are filled, not zero and negative; and Σ √x, Σ x and Σ x²."""
    view = int(given["view"])
    total = torch.zeros(6, site.model.widths[view], dtype=torch.float64, device=site.model.device)
    for values in site.values(view):
        stored = (values.values() if values.is_sparse else values).double()
        empty, stored = stored.isnan(), stored.nan_to_num()
        total[0] += len(values)
        parts = (-empty.double(), stored != 0, stored < 0, signed_root(stored), stored, stored**2)
        for row, part in zip(total, parts, strict=True):
            row.index_add_(0, values.indices()[1], part.double()) if values.is_sparse else row.add_(part.sum(0))
    return {"columns": total}


def _scaling(site: _Site, given: Tensors) -> Tensors:
    view = int(given.pop("view"))
    site.client.state[f"cca/scaling/{view}"] = given
    own = site.view_map(view)
    sums = [own.centred(values).sum(0).to_dense() for values in site.values(view)]
    return {"sum": torch.stack(sums).sum(0), "count": site.present[:, view].sum()}


def _products(site: _Site, given: Tensors) -> Tensors:
    """Xᵀ (X Q − μᵀQ). Over all clients the bracket sums to zero, so the first X needs no centring."""
    view, total = int(given["view"]), torch.zeros_like(given["directions"])
    for values in map(site.view_map(view).centred, site.values(view)):
        total += values.t() @ (values @ given["directions"] - given["offset"])
    return {"products": total}


def _components(site: _Site, given: Tensors) -> Tensors:
    view = int(given.pop("view"))
    own = site.view_map(view)
    own.load_state_dict(given, strict=False)
    return site.keep(LINEAR, view, torch.cat([own.principal(values) for values in site.values(view)]), torch.float32)


def _fourier_sum(site: _Site, given: Tensors) -> Tensors:
    view = int(given["view"])
    return {
        "sum": torch.stack([rows.sum(0) for rows in site.fourier(view)]).sum(0),
        "count": site.present[:, view].sum(),
    }


def _fourier_moment(site: _Site, given: Tensors) -> Tensors:
    total = given["mean"].new_zeros(len(given["mean"]), len(given["mean"]))
    for rows in site.fourier(int(given["view"])):
        total.addmm_((rows - given["mean"]).T, rows - given["mean"])
    return {"upper": upper_half(total)}


def _kernel_components(site: _Site, given: Tensors) -> Tensors:
    rows = torch.cat([rows @ given["basis"] - given["offset"] for rows in site.fourier(int(given["view"]))])
    return site.keep(KERNEL, int(given["view"]), rows, torch.float16)


def _links(site: _Site, given: Tensors) -> Tensors:
    """Σ aᵀb for each two views, over the even samples and over the odd ones."""
    sizes, present = given["sizes"].tolist(), site.present
    roots = site.client.read_state("cca")["weights"].sqrt()[:, None]
    codes = {view: site.code(view)[:, : sizes[view]] * roots for view in site.views}
    sums = {"counts": torch.stack([present[half::2].double().T @ present[half::2].double() for half in (0, 1)]).long()}
    sums["counts"].diagonal(dim1=1, dim2=2).zero_()
    linked = present & (present.sum(1, keepdim=True) > 1)
    sums["linked"] = linked.sum(0)
    for view, size in enumerate(sizes):
        sums[f"sum/{view}"] = codes[view][linked[:, view]].sum(0) if view in codes else roots.new_zeros(size)
    for a, b in combinations(range(len(sizes)), 2):
        sums[f"{a}/{b}"] = torch.zeros(2, sizes[a], sizes[b], device=present.device)
        for half in (0, 1) if a in codes and b in codes else ():
            sums[f"{a}/{b}"][half] = codes[a][half::2].T @ codes[b][half::2]
    return sums


def _embed(site: _Site, given: Tensors) -> Tensors:
    present, directions = site.present, {view: given[f"directions/{view}"] for view in site.views}
    parts = [site.code(view)[:, : len(part)] @ part for view, part in directions.items()]
    taken = present.any(1)
    if (half := int(given["half"])) >= 0:
        draws = torch.Generator().manual_seed(2 * (site.client.id * 1000 + half) + 1)
        taken &= (torch.rand(len(taken), generator=draws) < 0.5).to(taken.device)
    placing = taken & (present.sum(1) > 1) if given["linked_only"] else taken
    embeddings = F.normalize(torch.stack(parts).sum(0), dim=1)
    site.client.state["cca/embedding"] = {"values": embeddings, "taken": taken, "placing": placing}
    return {"count": placing.sum()}


def _lloyd(site: _Site, given: Tensors) -> Tensors:
    kept, centres = site.client.read_state("cca/embedding"), given["centres"]
    embeddings = kept["values"][kept["placing"]]
    sums, clusters, apart = torch.zeros_like(centres), [], centres.new_zeros(())
    for rows in embeddings.split(_ROWS_AT_ONCE):
        clusters.append((rows @ centres.T).argmax(1))
        sums.index_add_(0, clusters[-1], rows)
        apart += silhouette(rows, centres).sum() if len(centres) > 1 else 0
    every, linked = torch.cat(clusters), site.present[kept["placing"]].sum(1) > 1
    counts = {
        name: own.bincount(minlength=len(centres)).int() for name, own in (("counts", every), ("linked", every[linked]))
    }
    return {"sums": sums, "silhouette": apart, **counts}


def _weigh(site: _Site, given: Tensors) -> Tensors:
    cells = (site.client.read_state("cca/embedding")["values"] @ given["centres"].T).argmax(1)
    site.client.state["cca"]["weights"] = given["weights"][cells]
    return {}


def _assign(site: _Site, given: Tensors) -> Tensors:
    """The first regression learns from the samples that placed the centres, or also from the rest as one cluster."""
    kept, leverages = site.client.read_state("cca/embedding"), torch.zeros_like(site.present, dtype=torch.float32)
    for view in site.views:
        leverages[:, view] = (site.code(view).square() @ given[f"inverse/{view}"]).clamp(max=0.95)
    clusters = (kept["values"] @ given["centres"].T).argmax(1)
    used, count = kept["placing"], len(given["centres"])
    if given["one_unlinked"]:
        clusters, used, count = clusters.where(used, count), kept["taken"], count + 1
    own = {"clusters": clusters, "used": used, "leverages": leverages, "widths": given["widths"]}
    site.client.state["cca/search"] = own | {"count": torch.tensor(count)}
    return site.cluster_sums(clusters, used, given["widths"])


def _reassign(site: _Site, given: Tensors) -> Tensors:
    """A third of the samples sit out each step but the last. If all moved at once, pairs would swap for ever."""
    kept, left = site.client.state["cca/search"], int(given["steps_left"])
    best = torch.stack(list(site.left_out_scores(given).values())).sum(0).argmax(1)
    waits = kept["used"] & (torch.arange(len(best), device=best.device) % 3 == left % 3) & (left > 0)
    kept["clusters"] = torch.where(waits, kept["clusters"], best)
    kept["used"] = site.client.read_state("cca/embedding")["taken"]
    return site.cluster_sums(kept["clusters"], kept["used"], kept["widths"])


def _compare(site: _Site, given: Tensors) -> Tensors:
    """For each view, a table of its own choice by the other views' choice, and the cross-entropy between them."""
    scores, present = site.left_out_scores(given), site.present
    weights = site.client.read_state("cca")["weights"]
    whole = torch.stack(list(scores.values())).sum(0)
    count, losses = whole.shape[1], whole.new_zeros(len(SHARPNESSES))
    tables = torch.zeros(present.shape[1], count * count, device=whole.device)
    for view, own in scores.items():
        linked = present[:, view] & (present.sum(1) > 1)
        others, own = (whole - own)[linked].argmax(1), own[linked]
        tables[view] = (own.argmax(1) * count + others).bincount(weights[linked], count * count)
        for number, factor in enumerate(SHARPNESSES.tolist()):
            losses[number] += F.cross_entropy(factor * own, others, reduction="sum", label_smoothing=1e-3)
    return {"tables": tables.view(-1, count, count), "losses": losses}


def _overlap(site: _Site, given: Tensors) -> Tensors:
    """A table of one solution's clusters by another's."""
    scores = torch.stack([site.code(view) @ given[f"weights/{view}"] for view in site.views]).sum(0)
    (one, other), count = scores[:, site.present.any(1)].argmax(2), scores.shape[2]
    return {"table": (one * count + other).bincount(minlength=count * count).view(count, count).int()}


_ANSWERS: dict[str, Callable[[_Site, Tensors], Tensors]] = {
    function.__name__[1:]: function
    for function in (
        *(_views, _columns, _scaling, _products, _components, _fourier_sum, _fourier_moment, _kernel_components),
        *(_links, _embed, _lloyd, _weigh, _assign, _reassign, _compare, _overlap),
    )
}
