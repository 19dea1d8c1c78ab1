"""Columns that are in two views. Through such a column the views would agree perfectly, whatever it means."""

from collections.abc import Iterator
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional as F

from callbacks.cca.holders import Holders
from callbacks.cca.queries import Parts, Step, Totals
from callbacks.cca.site import Samples
from fedclust.cca import CCAClient
from fedcv import Client, Summands, Total

_SAME, _NAMESAKES, _PARTIAL = 0.995, 0.85, 0.7
_FEWEST = 20  # among fewer samples, two columns of 0 and 1 can be alike by chance
_RIDGE = 1e-3


class JointMoment(Step):
    """The second moment of two views' linear codes and a 1, over the samples that have both."""

    views: list[int]

    def totals(self, model: CCAClient) -> Totals:
        width = 1 + sum(model.view_map(view).components for view in self.views)
        return {"moment": Total((width, width), symmetric=True)}

    def summands(self, client: Client) -> Parts:
        if set(self.views) <= set((samples := Samples(client)).views):
            rows = F.pad(torch.cat([samples.code(view) for view in self.views], 1), (0, 1), value=1)
            yield {"moment": Summands(rows, rows, samples.present[:, self.views].all(1))}


def find_copies(holders: Holders, model: CCAClient) -> dict[int, dict[int, tuple[int, int]]]:
    """By view and column, the earlier view and column that it repeats.

    Only views whose code holds all their columns are searched: in a wider one, a single column has little weight. A
    view that consists mostly of copies is another measurement of the same things, and keeps them.
    """
    narrow = [view for view, width in enumerate(model.widths) if width == model.view_map(view).components]
    copies: dict[int, dict[int, tuple[int, int]]] = {}
    for a, b in combinations(narrow, 2):
        for first, second in _alike(holders, model, a, b):
            copies.setdefault(b, {}).setdefault(second, (a, first))
    return {view: found for view, found in copies.items() if _minority(model, view, list(found))}


def column_names(model: CCAClient, view: int) -> list[str]:
    return model.description["views"][view]["columns"] or [f"column {n + 1}" for n in range(model.widths[view])]


def _alike(holders: Holders, model: CCAClient, a: int, b: int) -> Iterator[tuple[int, int]]:
    """Columns that are all but proportional; and namesakes that are alike beyond what the other columns explain."""
    moment = holders.ask_linking(JointMoment([a, b]))["moment"].double().cpu()
    if (samples := moment[-1, -1]) < _FEWEST:
        return
    mean = moment[-1, :-1] / samples
    back = torch.block_diag(*(torch.linalg.pinv(model.view_map(view).basis.double().cpu()) for view in (a, b)))
    covariance = back.T @ (moment[:-1, :-1] / samples - mean.outer(mean)) @ back
    variances, split = covariance.diagonal(), model.widths[a]
    varies = torch.cat([own > 1e-4 * own.max() for own in variances.tensor_split([split])])
    correlations = _normalised(covariance * varies.outer(varies))
    partial = -_normalised(torch.linalg.inv(correlations + _RIDGE * torch.eye(len(variances))))[:split, split:]
    names, named = [column_names(model, view) for view in (a, b)], bool(model.description["views"][a]["columns"])
    between = correlations[:split, split:].abs()
    for first, second in (between > _NAMESAKES).nonzero().tolist():
        name = names[0][first].casefold()
        namesakes = named and name == names[1][second].casefold()
        if between[first, second] > _SAME or (namesakes and ("=" in name or partial[first, second] > _PARTIAL)):
            yield first, second


def _minority(model: CCAClient, view: int, columns: list[int]) -> bool:
    """The columns of a text's categories count as one."""
    sources = [name.partition("=")[0] for name in column_names(model, view)]
    varying = model.view_map(view).gain.nonzero().flatten().tolist()
    return len({sources[n] for n in columns}) <= len({sources[n] for n in varying if n not in columns})


def _normalised(matrix: Tensor) -> Tensor:
    roots = matrix.diagonal().clamp(min=1e-30).sqrt()
    return matrix / roots.outer(roots)
