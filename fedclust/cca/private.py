"""Clustering from a dozen noisy sums, where the default recipe takes hundreds of exact ones.

Each view of a sample becomes signed square roots at unit length, which needs no statistics. Subspace iteration finds
the directions that the views share, k-means starts there, and its last steps are in the views themselves.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from fedclust.cca.model import CCAClient, signed_root
from fedclust.data.batches import in_order
from fedclust.kmeans import fit_kmeans
from fedcv import Client, Server, Tensors
from fedcv.errors import require
from fedcv.privacy import DifferentialPrivacy, Release

_PREFIX = "private cca/"
_MEANS_SHARE, _PRODUCT_SHARES, _CELL_SHARES, _CLUSTER_SHARES = 0.05, (0.05, 0.08, 0.12, 0.2), (0.06, 0.09), (0.15, 0.2)
_SPARE_DIRECTIONS, _CELLS_A_CLUSTER, _RESTARTS = 2, 6, 20
_OWN_VIEW = 0.01  # its weight beside another view, in a product
_LEAST_KEPT = 0.01
_COUNT = 0.3  # the length of a sample's count, beside its values
_WHOLE = 1e6  # a contribution this much too long is clipped, so that all count alike

Rows = dict[int, tuple[Tensor, Tensor]]
"""By view, a batch's centred values [B, D], which are zeros where it is absent, and where it is present [B, 1]."""


class PrivateClustering:
    """The server's side. It spends all of the budget that is left."""

    def __init__(self, server: Server, privacy: DifferentialPrivacy) -> None:
        assert isinstance(server.model, CCAClient)
        self._server, self._privacy, self._model, self._given = server, privacy, server.model, Tensors()
        self._widths, self._count = self._model.widths, self._model.num_clusters
        chosen, kept = self._model.hparams["num_clusters"], self._model.hparams["components"]
        require(chosen != "auto", "A private run cannot afford to try counts of clusters: set model.num_clusters.")
        require(kept >= min(self._count, max(self._widths)), "model.components must be at least the count of clusters.")
        self._left = privacy.left(server)

    def run(self) -> None:
        require(self._left, "No client that answers has any privacy budget left.")
        release = self._ask("means", _MEANS_SHARE, 1)
        self._given |= {f"mean/{view}": _centres(release, view)[0] for view in range(len(self._widths))}
        for share in self._initialise():
            release = self._ask("clusters", share, self._count)
            for view in range(len(self._widths)):
                self._given[f"centres/{view}"] = _centres(release, view, self._given.get(f"directions/{view}"))
        self._put()

    def _initialise(self) -> tuple[float, ...]:
        """Find where Lloyd's steps start, and return their shares of the budget."""
        self._find_directions()
        self._start()
        return _CLUSTER_SHARES

    def _find_directions(self) -> None:
        rank = min(self._count + _SPARE_DIRECTIONS, sum(self._widths))
        products = torch.randn(sum(self._widths), rank)
        for share in (*_PRODUCT_SHARES, None):
            for view, part in enumerate(torch.linalg.qr(products).Q.split(self._widths)):
                self._given[f"directions/{view}"] = part
            if share:
                release = self._ask("products", share, rank)
                parts = (release.means[f"sums/{view}"] for view in range(len(self._widths)))
                products = torch.cat([_denoised(part, release.noise).T for part in parts])

    def _start(self) -> None:
        """Lloyd's steps on many small cells in the shared directions, and then k-means on the cells."""
        rank, count = self._given["directions/0"].shape[1], _CELLS_A_CLUSTER * self._count
        cells = F.normalize(torch.randn(count, rank), dim=1)
        for share in _CELL_SHARES:
            self._given["cells"] = cells
            sums = self._ask("cells", share, count).means["cells"]
            cells = F.normalize(sums, dim=1)
        members = F.one_hot(fit_kmeans(cells, self._count, _RESTARTS, sums.norm(dim=1) ** 2), self._count)
        self._given["cells"] = F.normalize(members.T.float() @ sums, dim=1)

    def _ask(self, question: str, share: float, rows: int) -> Release:
        shapes = _shapes(question, rows, self._widths, self._given)
        share *= min(self._left.values())
        return self._privacy.ask(self._server, _PREFIX + question, shapes, share, self._left, {"cca": self._given})

    def _put(self) -> None:
        """A view's score for a cluster is (x − mean) · centre − ‖centre‖² / 2."""
        tensors = {"centres": torch.eye(self._count), "sharpness": torch.tensor(10.0)}
        for view in range(len(self._widths)):
            own, centres = self._model.view_map(view), self._given[f"centres/{view}"]
            basis, readout = torch.linalg.qr(centres.T)
            found = {
                "roots": torch.tensor(True),
                "unit_rows": torch.tensor(True),
                "gain": torch.ones_like(own.gain),
                "basis": F.pad(basis, (0, own.components - basis.shape[1])),
                "readout": F.pad(readout, (0, 0, 0, len(own.readout) - len(readout))),
                "bias": -centres @ self._given[f"mean/{view}"] - centres.square().sum(1) / 2,
            }
            tensors |= {f"scalers.{view}.{name}": tensor for name, tensor in found.items()}
        self._server.put(tensors)


@torch.no_grad()
def answer_privately(client: Client, privacy: DifferentialPrivacy) -> None:
    """Answer the exchange, if it is one of ``PrivateClustering``'s."""
    if not client.exchange.startswith(_PREFIX):
        return
    assert isinstance(client.model, CCAClient)
    question, given = client.exchange.removeprefix(_PREFIX), {n: t.cpu() for n, t in client.received["cca"].items()}
    count = {"means": 1, "clusters": client.model.num_clusters}.get(question)
    count = count or (len(given["cells"]) if question == "cells" else given["directions/0"].shape[1])
    parts = (_ANSWERS[question](rows, given) for rows in _rows(client, given))
    privacy.answer(client, _shapes(question, count, client.model.widths, given), parts)


def _shapes(question: str, rows: int, widths: list[int], given: Tensors) -> dict[str, tuple[int, int]]:
    if question == "cells":
        return {"cells": (rows, given["cells"].shape[1])}
    return {f"sums/{view}": (rows, width + (question != "products")) for view, width in enumerate(widths)}


def _rows(client: Client, given: Tensors) -> Iterator[Rows]:
    for batch in in_order(client.site.train):
        rows = {}
        for view, values in batch.views.items():
            present, unit = (
                batch.present[:, view, None].float(),
                F.normalize(signed_root(values.to_dense().nan_to_num()), dim=1),
            )
            rows[view] = (unit - given.get(f"mean/{view}", 0)) * present, present
        yield rows


def _tallies(rows: Rows, members: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """Each cluster's sum of each view, with the count in a last column."""
    return {f"sums/{v}": (_WHOLE * members, torch.cat([x, _COUNT * has], 1)) for v, (x, has) in rows.items()}


def _means(rows: Rows, given: Tensors) -> dict[str, tuple[Tensor, Tensor]]:
    return _tallies(rows, torch.ones_like(next(iter(rows.values()))[1]))


def _products(rows: Rows, given: Tensors) -> dict[str, tuple[Tensor, Tensor]]:
    """Each view times the codes of the sample's other views. With no other view, its own code is all that is left."""
    codes = {view: values @ given[f"directions/{view}"] for view, (values, _) in rows.items()}
    total = torch.stack(list(codes.values())).sum(0)
    return {f"sums/{v}": (_WHOLE * (total - (1 - _OWN_VIEW) * codes[v]), values) for v, (values, _) in rows.items()}


def _code(rows: Rows, given: Tensors) -> Tensor:
    return F.normalize(torch.stack([x @ given[f"directions/{view}"] for view, (x, _) in rows.items()]).sum(0), dim=1)


def _cells(rows: Rows, given: Tensors) -> dict[str, tuple[Tensor, Tensor]]:
    code, cells = _code(rows, given), given["cells"]
    return {"cells": (F.one_hot((code @ cells.T).argmax(1), len(cells)), code)}


def _clusters(rows: Rows, given: Tensors) -> dict[str, tuple[Tensor, Tensor]]:
    if "centres/0" not in given:
        scores = _code(rows, given) @ given["cells"].T
    else:
        centres = {view: given[f"centres/{view}"] for view in rows}
        scores = torch.stack(
            [x @ centres[v].T - has * centres[v].square().sum(1) / 2 for v, (x, has) in rows.items()]
        ).sum(0)
    return _tallies(rows, F.one_hot(scores.argmax(1), scores.shape[1]))


def _centres(release: Release, view: int, directions: Tensor | None = None) -> Tensor:
    """The means [K, D]. What lies within the ``directions`` is kept whole."""
    sums, counts = release.means[f"sums/{view}"][:, :-1], release.means[f"sums/{view}"][:, -1:]
    basis = sums.T[:, :0] if directions is None else torch.linalg.qr(directions).Q
    within = sums @ basis @ basis.T
    sums = within + _denoised(sums - within, release.noise)
    return sums / (counts.clamp(min=2 * release.noise) / _COUNT)


def _denoised(rows: Tensor, noise: float) -> Tensor:
    """Each row without the share of its scatter that is noise. In a wide view, that can be nearly all."""
    return rows * (1 - noise**2 / rows.square().mean(1, keepdim=True).clamp(min=1e-30)).clamp(min=_LEAST_KEPT)


_ANSWERS: dict[str, Callable[[Rows, Tensors], dict[str, tuple[Tensor, Tensor]]]] = {
    answer.__name__[1:]: answer for answer in (_means, _products, _cells, _clusters)
}
