"""Clustering from a dozen noisy sums, where the default recipe takes hundreds of exact ones.

Each view of a sample becomes signed square roots at unit length, which needs no statistics; but columns in mixed units
are standardised. Subspace iteration finds the directions that the views share, k-means starts there, and its last steps
are in the views themselves.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from callbacks.cca.private_scaling import ByView, NoisyOctaves, NoisyShift, standardise
from fedclust.cca import CCAClient, signed_root
from fedclust.data.batches import in_order
from fedclust.data.readers.categories import sources_of
from fedcv import Client, Query, Server, Summands, Sums, Total
from fedcv.errors import require
from fedcv.stats import kmeans, subspace

_MEANS_SHARE, _PRODUCT_SHARES, _CELL_SHARES, _CLUSTER_SHARES = 0.05, (0.05, 0.08, 0.12, 0.2), (0.06, 0.09), (0.15, 0.2)
_SPARE_DIRECTIONS, _CELLS_A_CLUSTER, _RESTARTS = 2, 6, 20
_OWN_VIEW = 0.01  # its weight beside another view, in a product
_LEAST_KEPT = 0.01
_COUNT = 0.3  # the length of a sample's count, beside its values
_WHOLE = 1e6  # a contribution this much too long is clipped, so that all count alike

Rows = dict[int, tuple[Tensor, Tensor]]
"""By view, a batch's centred values [B, D], which are zeros where it is absent, and where it is present [B, 1]."""


class _Noisy(Query):
    """``means`` has each view's mean, once that is known. ``origins`` and ``gains`` standardise the tables."""

    bound = 1.0
    origins: ByView
    gains: ByView
    means: ByView

    def rows(self, client: Client) -> Iterator[Rows]:
        for batch in in_order(client.site.train):
            rows = {}
            for view, values in batch.views.items():
                present = batch.present[:, view, None].float().to(client.model.device)
                values = values.to(present.device).to_dense()
                if view in self.gains:
                    unit = F.normalize(((values - self.origins[view]) * self.gains[view]).nan_to_num(), dim=1, eps=1)
                else:
                    unit = F.normalize(signed_root(values.nan_to_num()), dim=1)
                rows[view] = (unit - self.means.get(view, 0)) * present, present
            yield rows


class NoisyProducts(_Noisy):
    """Each view times the codes of the sample's other views. With no other view, its own code is all that is left."""

    directions: ByView

    def totals(self, model: CCAClient) -> dict[str, Total]:
        return {str(view): Total(part.T.shape) for view, part in self.directions.items()}

    def summands(self, client: Client) -> Iterator[dict[str, Summands]]:
        for rows in self.rows(client):
            codes = {view: values @ self.directions[view] for view, (values, _) in rows.items()}
            total = torch.stack(list(codes.values())).sum(0)
            yield {str(v): Summands(_WHOLE * (total - (1 - _OWN_VIEW) * codes[v]), x) for v, (x, _) in rows.items()}


class NoisyCells(_Noisy, kmeans.Lloyd):
    directions: ByView

    def points(self, client: Client) -> Iterator[tuple[Tensor, None]]:
        return ((_code(rows, self.directions), None) for rows in self.rows(client))


class NoisyClusters(_Noisy):
    """Each cluster's sum of each view, with the count in a last column.

    A sample goes to the nearest of the ``centres`` in its views. Before there are any, it goes to the nearest of the
    ``cells`` in the shared ``directions``; and before there are those, all samples are one cluster.
    """

    count: int
    centres: ByView
    directions: ByView
    cells: Tensor | None

    def totals(self, model: CCAClient) -> dict[str, Total]:
        return {str(view): Total((width + 1,), self.count) for view, width in enumerate(model.widths)}

    def summands(self, client: Client) -> Iterator[dict[str, Summands]]:
        for rows in self.rows(client):
            clusters = self._scores(rows).argmax(1)
            yield {
                str(v): Summands(_WHOLE * torch.cat([x, _COUNT * has], 1), group=clusters)
                for v, (x, has) in rows.items()
            }

    def _scores(self, rows: Rows) -> Tensor:
        if centres := self.centres:
            scores = [x @ centres[v].T - has * centres[v].square().sum(1) / 2 for v, (x, has) in rows.items()]
            return torch.stack(scores).sum(0)
        return next(iter(rows.values()))[1] if self.cells is None else _code(rows, self.directions) @ self.cells.T


QUERIES = (NoisyOctaves, NoisyShift, NoisyProducts, NoisyCells, NoisyClusters)


class PrivateClustering:
    """The server's side. It spends all of the budget that is left."""

    def __init__(self, server: Server) -> None:
        assert isinstance(server.model, CCAClient)
        self._server, self._model = server, server.model
        self._widths, self._count = self._model.widths, self._model.num_clusters
        chosen, kept = self._model.hparams["num_clusters"], self._model.hparams["components"]
        require(chosen != "auto", "A private run cannot afford to try counts of clusters: set model.num_clusters.")
        require(kept >= min(self._count, max(self._widths)), "model.components must be at least the count of clusters.")
        self._means, self._directions, self._centres = ByView(), ByView(), ByView()
        self._cells: Tensor | None = None

    def run(self) -> dict[str, str]:
        """Solve, and say by view how it was scaled."""
        self._origins, self._gains, spent = standardise(self._server, self._model.description["views"])
        self._left = 1 - spent
        sums = self._ask(NoisyClusters, _MEANS_SHARE, count=1, centres={}, directions={}, cells=None)
        self._means = {view: _centres(sums, view)[0] for view in range(len(self._widths))}
        for share in self._initialise():
            found = {"centres": self._centres, "directions": self._directions, "cells": self._cells}
            if (sums := self._ask(NoisyClusters, share, count=self._count, **found)).noise < math.inf:
                self._centres = {view: _centres(sums, view, self._directions.get(view)) for view in self._means}
        require(self._centres, "Dropouts have used up the privacy budget before any cluster was found.")
        self._put()
        return {
            view["name"]: _scaling(view, v in self._gains) for v, view in enumerate(self._model.description["views"])
        }

    def _ask(self, kind: type[_Noisy], share: float, **fields: Any) -> Sums:
        query = kind(origins=self._origins, gains=self._gains, means=self._means, **fields)
        return self._server.ask(query, share=share * self._left)

    def _initialise(self) -> tuple[float, ...]:
        """Find where Lloyd's steps start, and return their shares of the budget."""
        self._find_directions()
        self._start()
        return _CLUSTER_SHARES

    def _find_directions(self) -> None:
        rank, shares = min(self._count + _SPARE_DIRECTIONS, sum(self._widths)), iter(_PRODUCT_SHARES)

        def multiply(directions: Tensor) -> tuple[Tensor, Tensor]:
            sums = self._ask(NoisyProducts, next(shares), directions=dict(enumerate(directions.split(self._widths))))
            return directions, torch.cat([_denoised(part, sums.noise).T for part in sums.values()])

        products = subspace.iterate(multiply, torch.randn(sum(self._widths), rank), len(_PRODUCT_SHARES))[1]
        self._directions = dict(enumerate(torch.linalg.qr(products).Q.split(self._widths)))

    def _start(self) -> None:
        """Lloyd's steps on many small cells in the shared directions, and then k-means on the cells."""
        cells = F.normalize(torch.randn(_CELLS_A_CLUSTER * self._count, self._directions[0].shape[1]), dim=1)
        for share in _CELL_SHARES:
            total = self._ask(NoisyCells, share, centres=cells, directions=self._directions)
            cells, sums = kmeans.moved(cells, total), total["sums"] / total.samples
        merged = kmeans.merge_cells(sums, cells, sums.norm(dim=1) ** 2, self._count, _RESTARTS)
        self._cells = F.normalize(merged["sums"], dim=1)

    def _put(self) -> None:
        """A view's score for a cluster is (x − mean) · centre − ‖centre‖² / 2."""
        tensors = {"centres": torch.eye(self._count), "sharpness": torch.tensor(10.0)}
        for view, centres in self._centres.items():
            own = self._model.view_map(view)
            basis, readout = torch.linalg.qr(centres.T)
            found = {
                "roots": torch.tensor(view not in self._gains),
                "unit_rows": torch.tensor(view not in self._gains),
                "mean": self._origins.get(view, torch.zeros_like(own.mean)),
                "gain": self._gains.get(view, torch.ones_like(own.gain)),
                "basis": F.pad(basis, (0, own.components - basis.shape[1])),
                "readout": F.pad(readout, (0, 0, 0, len(own.readout) - len(readout))),
                "bias": -centres @ self._means[view] - centres.square().sum(1) / 2,
            }
            tensors |= {f"scalers.{view}.{name}": tensor for name, tensor in found.items()}
        self._server.put(tensors)


def _scaling(view: dict[str, Any], standardised: bool) -> str:
    if standardised:
        return "columns, standardised from noisy sums"
    numbers = set(view["columns"] or ()) & set(sources_of(view["columns"] or [], view.get("kinds", {})))
    advice = ". The budget is too small to standardise its columns, so give them one unit if they differ"
    return "roots, and rows of length 1" + advice * bool(numbers)


def _code(rows: Rows, directions: ByView) -> Tensor:
    return F.normalize(torch.stack([x @ directions[view] for view, (x, _) in rows.items()]).sum(0), dim=1)


def _centres(total: Sums, view: int, directions: Tensor | None = None) -> Tensor:
    """The means [K, D]. What lies within the ``directions`` is kept whole."""
    sums, counts = total[str(view)][:, :-1], total[str(view)][:, -1:]
    basis = sums.T[:, :0] if directions is None else torch.linalg.qr(directions).Q
    within = sums @ basis @ basis.T
    sums = within + _denoised(sums - within, total.noise)
    return sums / (counts.clamp(min=2 * total.noise) / _COUNT)


def _denoised(rows: Tensor, noise: float) -> Tensor:
    """Each row without the share of its scatter that is noise. In a wide view, that can be nearly all."""
    return rows * (1 - noise**2 / rows.square().mean(1, keepdim=True).clamp(min=1e-30)).clamp(min=_LEAST_KEPT)
