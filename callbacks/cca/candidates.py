"""Making candidate solutions, measuring them without labels, and letting the best of them vote."""

from dataclasses import dataclass, replace

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from callbacks.cca.directions import SharedDirections
from callbacks.cca.holders import Holders
from callbacks.cca.judging import Judge, Matches, Spread, Vote
from callbacks.cca.queries import Assign, Embed, Lloyd
from callbacks.cca.regression import Centroids, Midway, Regression
from callbacks.cca.search import Clustering, Search, cut, entropy, information
from callbacks.cca.site import KERNEL, LINEAR
from callbacks.cca.starts import JOINED, WIDE, Cells, Space, Start, group, merge
from fedcv import Tensors

_MOST_SPARE = 20  # clusters beyond the count, before they are merged
_HEIGHT = 1.5  # in root mean squares of the points' lengths
_LONELY, _UNUSED = 0.1, 0.01  # the gain of a view that shares nothing, and of one beside a view that is taken alone
_PATIENCE = 2.5  # in standard errors of the agreement: a candidate that is this far behind has 1/e of a vote
_LEAST_VOTE = 0.02
_PRECISE = 0.01
_FLOOR = 0.1  # added to the scatter in every direction, as a share of its mean


@dataclass
class Candidate:
    """A solution and its measures. Views that share nothing with the others are not in those.

    Attributes:
        number: Under this, the clients keep its clusters.
        table: How often one view chooses a cluster, by the cluster that the others choose [K, K].
        agreement: Cohen's κ of that table. Without one, it is 1.
        information: In nats, what one view's choice says about the others' choice.
        explained: The share of a view's variance that lies between the clusters.
        margin: How far the samples' own clusters score above the next best, over how far they score above the mean of
            the others. It is near 0 if the clusters come in pairs that are alike, and 1 if there are just two.
        separation: See ``Candidates.separate``.
        vote: What it counts in the vote, from 0 to 1.
    """

    start: Start
    solution: Clustering
    number: int
    table: Tensor
    agreement: float
    information: float
    explained: float
    margin: float
    separation: float | None = None
    vote: float = 0.0

    @property
    def merit(self) -> float:
        """Agreement alone would favour a few stray samples, or one column; variance alone would halve a large cluster.

        The margin tells such halves even where the views agree on them. Among two or three clusters it says little, so
        agreement counts for more. The merit is rounded, so that the order of sites in a sum does not decide a tie.
        """
        agreement = max(self.agreement, 0.01) ** max(0.5, 2 / self.solution.count)
        return float(f"{agreement * self.explained * self.margin:.3e}")


@dataclass
class _Anchors:
    """Their centres in the embedding that the clients keep [C, d], and their ``ClusterSums``."""

    centres: Tensor
    total: Tensors


class Candidates:
    """Makes candidates. Those with the same anchors are cheapest one after the other.

    Args:
        found: What ``Features`` and ``SharedDirections`` keep.
        sharing: For each view, whether it has anything in common with the others.
        scale: The count of clusters for which the anchors are cut and the directions regularised.

    Attributes:
        half: If it is set, only a random half of the samples is used, which this number seeds.
    """

    def __init__(self, holders: Holders, found: Tensors, sharing: list[bool], scale: int, steps: int) -> None:
        self._holders, self._found, self._views = holders, found, range(len(sharing))
        self._sharing = [view for view in self._views if sharing[view]] or list(self._views)
        self._scale, self._steps = scale, steps
        self.half: int | None = None
        self._search = Search(holders, found, len(sharing))
        forms = [form for form in (LINEAR, KERNEL) if f"sizes/{form}" in found]
        self._shared = {form: SharedDirections(found, form, len(sharing)) for form in forms}
        self._anchors: dict[tuple[Cells, int | None], _Anchors] = {}
        self._embedded: tuple[Cells, int | None] | None = None

    @property
    def linked(self) -> int:
        return self._shared[LINEAR].linked

    def make(self, start: Start, count: int, number: int = 0) -> Candidate:
        return self._judge(start, self.solve(start, count, number), number)

    def solve(self, start: Start, count: int, number: int = 0) -> Clustering:
        """Group the anchors, and refine those clusters."""
        anchors, regression = self._anchors_of(start.cells), self._regression(start)
        points = torch.stack(
            [
                anchors.total[f"sums/{view}"][:, : len(part)] @ part / self._divisor(start, anchors, view)
                for view, part in enumerate(self._directions(start.cells.form, start.space, count))
            ]
        ).sum(0)
        first = count + min(count, _MOST_SPARE) * (start.grouping == "merged")
        groups = group(points, anchors.total["members"].clamp(min=1), first, start.grouping)
        query = Assign(regression.kernel, first, regression.widths, anchors.centres, regression.inverses, groups)
        solution = Clustering(start.cells.form)
        self._search.refine(solution, regression, self._holders.ask(query), self._steps - (first > count))
        if first > count:
            groups = merge(self._judge(start, solution, number).table, count)
            solution = self._from_votes(start, count, [number], [1.0], groups[None], self._steps)
        return solution

    def vote(self, candidates: list[Candidate], number: int) -> Candidate:
        """Those that are nearly as good as the best vote on each sample, and the views learn the result.

        The less precisely agreement is measured, the more of them count. Where it is precise, the views and samples
        take further turns, which on few or noisy samples would undo the vote.
        """
        best = max(candidates, key=lambda one: one.merit)
        count, agreement = best.solution.count, max(best.agreement, 0)
        error = ((1.01 - agreement) / (agreement + 0.2) / max(1, self.linked)) ** 0.5
        for one in candidates:
            strength = (one.merit / best.merit) ** (1 / (_PATIENCE * error)) if best.merit else float(one is best)
            one.vote = round(strength, 2) * (strength > _LEAST_VOTE)
        others, groups = [one for one in candidates if one.vote and one is not best], [torch.arange(count)]
        if others:
            tables = self._holders.ask(Matches(count, best.number, [one.number for one in others]))
            matched = (linear_sum_assignment(tables[str(one.number)].T.numpy(), maximize=True) for one in others)
            groups += [torch.from_numpy(columns) for _, columns in matched]
        voters, strengths = [one.number for one in (best, *others)], [1.001, *(one.vote for one in others)]
        steps = 2 * self._steps if error < _PRECISE else 1
        solution = self._from_votes(best.start, count, voters, strengths, torch.stack(groups), steps)
        return self._judge(best.start, solution, number)

    def separate(self, candidate: Candidate) -> Candidate:
        """Measure how far apart the clusters of the last candidate are, in the linear directions that suit it.

        The separation is ½ log(|total scatter| / |scatter within clusters|) − entropy: by how many nats a sample is
        likelier under a Gaussian for each cluster than under one for all. Halving one Gaussian cloud gives −0.19, and
        no way to cut it gives more than 0. Two equal clouds three deviations apart give about 0.
        """
        spaces = [candidate.start.space] if candidate.start.centroids else [WIDE, JOINED]
        candidate.separation = max(self._separation(space, candidate.solution.count) for space in spaces)
        return candidate

    def _separation(self, space: Space, count: int) -> float:
        parts = self._directions(LINEAR, replace(space, power=0), count)
        width = parts[0].shape[1]
        total = self._holders.ask(Spread(count, width, dict(enumerate(parts)), self._placing(space)))
        moment, sums, counts = (total[name].double() for name in ("moment", "sums", "counts"))
        samples = float(counts.sum().clamp(min=1))
        scatter = moment - sums.sum(0).outer(sums.sum(0)) / samples
        within = moment - sums.T @ (sums / counts.clamp(min=1e-9)[:, None])
        floor = (_FLOOR * scatter.trace() / width + 1e-12) * torch.eye(width)
        gain = float((scatter + floor).slogdet().logabsdet - (within + floor).slogdet().logabsdet) / 2
        return round(gain - entropy(counts) - width * (count - 1) / (2 * samples), 3)

    def finish(self, candidate: Candidate) -> Clustering:
        """Its solution, with the clients back at its clusters, and with the sharpness of its scores."""
        start, count = candidate.start, candidate.solution.count
        steps = 2 * self._steps * start.centroids
        solution = self._from_votes(start, count, [candidate.number], [1.0], torch.arange(count)[None], steps)
        self._search.compare(solution)
        return solution

    def _from_votes(
        self, start: Start, count: int, voters: list[int], strengths: list[float], groups: Tensor, steps: int
    ) -> Clustering:
        regression, solution = self._regression(start), Clustering(start.cells.form)
        query = Vote(regression.kernel, count, regression.widths, regression.inverses, voters, strengths, groups)
        self._search.refine(solution, regression, self._holders.ask(query), steps)
        return solution

    def _judge(self, start: Start, solution: Clustering, number: int) -> Candidate:
        total = self._holders.ask(Judge(*self._search.scoring(solution), number))
        explained = 0.0
        for view in self._sharing:
            sums, counts = total[f"sums/{view}"], total[f"counts/{view}"]
            between = (sums.square().sum(1) / counts.clamp(min=1)).sum() / counts.sum().clamp(min=1)
            explained += float(between / self._found[f"variances/{LINEAR}/{view}"].sum()) / len(self._sharing)
        tables = [total[f"table/{view}"].double() for view in self._sharing]
        table, agreement, nats = torch.stack(tables).sum(0), 1.0, 0.0
        if table.any():
            by_chance = table.sum(0) @ table.sum(1) / table.sum()
            agreement = float((table.trace() - by_chance) / (table.sum() - by_chance).clamp(min=1e-9))
            nats = sum(map(information, tables)) / sum(bool(own.any()) for own in tables)
        over_next, over_mean = total["leads"].tolist()
        margin = (1 - 1 / solution.count) * max(over_next, 0) / max(over_mean, 1e-12)
        return Candidate(start, solution, number, table, agreement, nats, explained, margin)

    def _regression(self, start: Start) -> Regression:
        if not start.centroids:
            gains = [1.0 if view in self._sharing else _LONELY for view in self._views]
            return Midway(self._found, start.cells.form, len(gains), gains)
        gains = [1.0 if start.space.view in (None, view) else _UNUSED for view in self._views]
        return Centroids(self._found, LINEAR, len(gains), gains)

    def _directions(self, form: str, space: Space, count: int) -> list[Tensor]:
        if space.view is not None:
            return self._shared[form].of_view(space.view, space.width * count)
        return self._shared[form].leading(self._scale, space.width * count, space.regulariser, space.power)

    def _placing(self, space: Space) -> int | None:
        """The view that a sample needs to place an anchor, or ``None`` if it needs several."""
        return 0 if len(self._views) == 1 else space.view

    @staticmethod
    def _divisor(start: Start, anchors: _Anchors, view: int) -> Tensor | float:
        """Distances need each view's mean in an anchor. For angles, a view counts by how many samples have it."""
        return anchors.total[f"counts/{view}"].clamp(min=1)[:, None] if start.grouping == "distances" else 1.0

    def _anchors_of(self, cells: Cells) -> _Anchors:
        """They are cut once. It leaves the clients with the embedding in which their centres lie."""
        key = cells, self.half
        if key != self._embedded:
            parts, height = self._directions(cells.form, cells.space, self._scale), None
            if cells.space.regulariser is None:
                variances = (self._found[f"variances/{cells.form}/{view}"] for view in self._views)
                squares = sum((own[: len(part)] @ part**2).sum() for own, part in zip(variances, parts, strict=True))
                height = _HEIGHT * float(squares) ** 0.5
            directions, view = dict(enumerate(map(self._holders.rounded, parts))), self._placing(cells.space)
            query = Embed(cells.form == KERNEL, directions, self.half, cells.linked_only, view, height)
            samples, self._embedded = int(self._holders.ask(query)["count"]), key
            if key not in self._anchors:
                self._anchors[key] = self._cut(cells, parts[0].shape[1], samples, height is not None)
        return self._anchors[key]

    def _cut(self, cells: Cells, width: int, samples: int, lifted: bool) -> _Anchors:
        """Under a minimum count an anchor needs that many samples with some view, or its sums are withheld."""
        fewest = max(2, int(self._holders.minimum * (1.2 if cells.linked_only else 2)))
        count = max(self._scale, min(samples // fewest, max(96, 4 * self._scale)))
        centres = F.normalize(torch.randn(max(self._scale, count // 2), width), dim=1)
        if lifted:  # all angles are then small, and the wire's rounding of the centres would blur them
            centres = F.normalize(F.pad(centres, (0, 1), value=_HEIGHT), dim=1)
        sent = torch.clone if lifted else self._holders.rounded
        sums, _ = cut(lambda centres: self._holders.ask(Lloyd(sent(centres))), centres, count)
        centres = sent(F.normalize(sums, dim=1) if len(sums) else centres)
        plain = Regression(self._found, cells.form, len(self._views))
        total = self._holders.ask(Assign(plain.kernel, len(centres), plain.widths, centres, plain.inverses))
        known = torch.stack([total[f"counts/{view}"] for view in self._views]).any(0)
        known |= ~known.any()
        return _Anchors(centres[known], {name: rows[known] for name, rows in total.items()})
