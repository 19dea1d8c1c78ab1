"""The mean and deviation of a view's columns, in any unit, from noisy sums.

No bound on the values is known. So it counts the octaves of their distances from the mean so far, takes a mean that is
clipped to that size, and repeats. Each pass is as much more precise as the last mean was.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedclust.cca import CCAClient
from fedclust.data.batches import in_order
from fedclust.data.readers.categories import sources_of
from fedcv import Client, Query, Server, Summands, Total

_SHARE, _PASSES = 0.03, 2
_COLUMNS, _MOST_COLUMNS, _SAMPLES_A_ROOT = (
    200,
    1000,
    60,
)  # the noise in a column's mean grows with the root of their count
_MIXED_UNITS = 10
_CELLS_AT_ONCE = 2**15
_OCTAVES, _LEAST_OCTAVE = 80, -30
_REACH = 2.0  # of a clipped mean, in deviations
_COUNT = 0.5  # what a filled cell adds to its count, beside a distance of at most 1
_SIGNIFICANT, _ENOUGH_LEGIBLE = 4.0, 0.75
_RADIUS = 1.2  # the length at which a row is clipped, over the usual one

ByView = dict[int, Tensor]


class _Columns(Query):
    """``columns`` has the places of each view's numbers, and ``means`` their means so far."""

    bound = 1.0
    columns: ByView
    means: Tensor

    def distances(self, client: Client) -> Iterator[Tensor]:
        """[B, D] from the means. It is NaN for an empty cell, or an absent view."""
        for batch in in_order(client.site.train):
            parts = [torch.full((len(batch.present), len(places)), math.nan) for places in self.columns.values()]
            for part, (view, places) in zip(parts, self.columns.items(), strict=True):
                if view in batch.views:
                    present = batch.present[:, view]
                    part[present] = batch.views[view].to_dense()[present][:, places.cpu()]
            yield from (torch.cat(parts, 1).to(self.means.device) - self.means).split(
                _CELLS_AT_ONCE // len(self.means) + 1
            )


class NoisyOctaves(_Columns):
    def totals(self, model: CCAClient) -> dict[str, Total]:
        return {"counts": Total((len(self.means), _OCTAVES))}

    def summands(self, client: Client) -> Iterator[dict[str, Summands]]:
        for rows in map(torch.nan_to_num, self.distances(client)):
            octaves = (rows.abs().log2().round() - _LEAST_OCTAVE).clamp(0, _OCTAVES - 1).long()
            yield {"counts": Summands(F.one_hot(octaves, _OCTAVES) * (rows != 0)[..., None] / len(self.means) ** 0.5)}


class NoisyShift(_Columns):
    """The sum of the clipped distances, and the count of the cells that are filled."""

    reach: Tensor

    def totals(self, model: CCAClient) -> dict[str, Total]:
        return {"sum": Total((2, len(self.means)))}

    def summands(self, client: Client) -> Iterator[dict[str, Summands]]:
        for rows in self.distances(client):
            parts = (rows / self.reach).nan_to_num().clamp(-1, 1), _COUNT * ~rows.isnan()
            yield {"sum": Summands(torch.stack(parts, 1) / ((1 + _COUNT**2) * len(self.means)) ** 0.5)}


def standardise(server: Server, views: list[dict[str, Any]]) -> tuple[ByView, ByView, float]:
    """The means and gains of the views that need them, if the noise lets it find them; and the share that it took.

    Every table does, and so does a narrow matrix whose columns differ tenfold in size. A row (x − mean) · gain is then
    a little shorter than 1. A column of categories counts as one of numbers does.
    """
    names = [view["columns"] or list(map(str, range(view["width"]))) for view in views]
    sources = [set(sources_of(own, view.get("kinds", {}))) for own, view in zip(names, views, strict=True)]
    numbers = [torch.tensor([name in held for name in own]) for own, held in zip(names, sources, strict=True)]
    widest = min(max(_COLUMNS, (sum(server.samples.values()) / _SAMPLES_A_ROOT) ** 2), _MOST_COLUMNS)
    most = [widest if view["columns"] else _COLUMNS for view in views]
    columns = {v: flags.nonzero().flatten() for v, flags in enumerate(numbers) if 0 < flags.sum() <= most[v]}
    if not columns:
        return {}, {}, 0.0
    sizes = list(map(len, columns.values()))
    first = dict(
        zip(columns, _deviation(server, NoisyOctaves(columns, torch.zeros(sum(sizes)))).split(sizes), strict=True)
    )
    if not (columns := {v: places for v, places in columns.items() if _is_chosen(first[v], bool(views[v]["columns"]))}):
        return {}, {}, _SHARE
    sizes, deviation = list(map(len, columns.values())), torch.cat([first[view] for view in columns])
    mean, legible, deviation = torch.zeros_like(deviation), deviation > 0, deviation.where(deviation > 0, 1)
    for _ in range(_PASSES):
        sums = server.ask(NoisyShift(columns, mean, _REACH * deviation), share=_SHARE)
        shift, filled = sums["sum"]
        mean = mean + _REACH * deviation * (_COUNT * shift / filled.clamp(min=_SIGNIFICANT * sums.noise)).clamp(-1, 1)
        found = _deviation(server, NoisyOctaves(columns, mean))
        deviation = found.where(found > 0, deviation)
    means, gains = {}, {}
    for view, own, gain in zip(columns, mean.split(sizes), (legible / deviation).split(sizes), strict=True):
        means[view] = torch.zeros(len(numbers[view])).masked_scatter(numbers[view], own)
        gains[view] = torch.ones(len(numbers[view])).masked_scatter(numbers[view], gain)
        gains[view] /= _RADIUS * len(sources[view]) ** 0.5
    return means, gains, _SHARE * (1 + 2 * _PASSES)


def _is_chosen(sizes: Tensor, is_table: bool) -> bool:
    """From its columns' root mean squares [D], which are 0 where the noise hides them."""
    if (sizes > 0).float().mean() < _ENOUGH_LEGIBLE:
        return False
    return is_table or bool(sizes.max() > _MIXED_UNITS * sizes[sizes > 0].quantile(0.25))


def _deviation(server: Server, query: NoisyOctaves) -> Tensor:
    """Each column's root mean square [D], over the octaves that stand out of the noise. It is 0 if none does."""
    sums = server.ask(query, share=_SHARE)
    window = torch.tensor([[[1.0, 2, 1]]]) / 6**0.5
    stands_out = F.conv1d(sums["counts"][:, None], window, padding=1)[:, 0] > _SIGNIFICANT * sums.noise
    counts = (sums["counts"].clamp(min=0) * stands_out).double()
    squares = 4.0 ** (torch.arange(_OCTAVES, dtype=torch.float64) + _LEAST_OCTAVE)
    return (counts @ squares / counts.sum(1).clamp(min=1e-30)).sqrt().float()
