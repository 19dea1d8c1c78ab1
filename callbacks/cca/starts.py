"""The ways in which a candidate solution may start.

The samples are cut into small cells, the anchors. The server has each anchor's sum of each view's codes. So it can
place the anchors in any directions, and group them there in several ways, without another query.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from callbacks.cca.site import KERNEL, LINEAR
from fedcv.stats.kmeans import fit_kmeans

_NEIGHBOURS = 6
_MANY_CLUSTERS = 150


@dataclass(frozen=True)
class Space:
    """Directions in the codes.

    Attributes:
        width: How many there are for each cluster.
        regulariser: The least that generalised CCA has. Without one they are principal components: of the ``view``, or
            else of the joined views.
        power: Each is weighted by this power of its eigenvalue.
    """

    name: str
    width: int = 2
    regulariser: float | None = None
    power: float = 0.0
    view: int | None = None


NARROW, DAMPED = Space("narrow CCA", 1, 0.03), Space("damped CCA", 1, 1.0, 0.5)
WIDE, STRONG = Space("wide CCA", 2, 0.3, 0.5), Space("strong CCA", 2, 0.3, 1.0)
WIDEST, JOINED = Space("widest CCA", 4, 0.3, 1.0), Space("joined views")


@dataclass(frozen=True)
class Cells:
    """The anchors of the linked samples, or of all. Principal components are cut by distance, and CCA by angle."""

    form: str
    linked_only: bool
    space: Space = WIDE


@dataclass(frozen=True)
class Start:
    """How the anchors are grouped.

    Attributes:
        grouping: k-means on their ``angles`` or ``distances``; spectral clustering of their neighbourhood ``graph``;
            average ``linkage`` of their angles; or twice as many clusters by angle, which are refined and then
            ``merged``. k-means on angles suits clusters of like sizes, and linkage those of unlike sizes.
        centroids: The samples are then reassigned as in k-means, and not by regression.
    """

    cells: Cells
    space: Space
    grouping: Literal["angles", "distances", "graph", "linkage", "merged"] = "angles"
    centroids: bool = False

    @property
    def name(self) -> str:
        if self.centroids:
            return f"k-means on {self.space.name}"
        samples = "linked" if self.cells.linked_only else "all"
        return f"{self.cells.form} {self.space.name}, {self.grouping}, {samples} samples"


def shared_starts(forms: tuple[str, ...], count: int) -> list[Start]:
    """Those with the same anchors are next to each other. With many clusters there are few, as each costs more."""
    linked, everyone = ({form: Cells(form, only) for form in (LINEAR, KERNEL)} for only in (True, False))
    joined = Cells(LINEAR, True, JOINED)
    starts = [
        *(Start(linked[LINEAR], space) for space in (DAMPED, WIDE)),
        Start(linked[LINEAR], WIDE, "linkage"),
        Start(linked[LINEAR], STRONG, "merged"),
        Start(everyone[LINEAR], WIDE),
        *(Start(everyone[LINEAR], WIDEST, grouping) for grouping in ("linkage", "graph")),
        *(Start(joined, space, "distances") for space in (JOINED, STRONG)),
        *(Start(everyone[KERNEL], space) for space in (WIDEST, NARROW)),
        Start(everyone[KERNEL], WIDEST, "graph"),
        Start(everyone[KERNEL], STRONG, "distances"),
        Start(linked[KERNEL], DAMPED),
        Start(linked[KERNEL], WIDE, "linkage"),
        Start(linked[KERNEL], STRONG, "merged"),
    ]
    if count > _MANY_CLUSTERS:
        starts = [Start(cells, space) for cells in linked.values() for space in (NARROW, WIDE)]
    return [start for start in starts if start.cells.form in forms]


def counting_starts(forms: tuple[str, ...]) -> list[Start]:
    """The few with which each count of clusters is tried."""
    everyone = [Cells(form, False) for form in forms]
    by_k_means = [start for cells in everyone for start in (Start(cells, WIDE), Start(cells, STRONG, "distances"))]
    return [Start(everyone[0], WIDEST, "linkage"), *by_k_means]


def plain_starts(names: list[str]) -> list[Start]:
    """k-means on each view alone, and on the joined views."""
    spaces = [Space(f"{name} alone", view=view) for view, name in enumerate(names)] + [JOINED] * (len(names) > 1)
    return [Start(Cells(LINEAR, True, space), space, "distances", centroids=True) for space in spaces]


def group(points: Tensor, sizes: Tensor, count: int, grouping: str) -> Tensor:
    """Each anchor's cluster [C], from their places [C, d] and sizes [C]."""
    points = points if grouping == "distances" else F.normalize(points, dim=1)
    if grouping == "linkage":
        return _average_linkage(points, sizes, count)
    if grouping == "graph" and len(points) > count:
        points = _spectral(points, count)
    return fit_kmeans(points, count, max(1, min(10, 200 // count)), sizes)


def merge(table: Tensor, count: int) -> Tensor:
    """Each small cluster's group [C], from a table of how often the views confuse them [C, C].

    Each merger is the one that most raises the sum over groups of the share of choices that stay within the group.
    That share does not depend on a group's size, so a small cluster that no view mistakes is left alone.
    """
    table, groups = (table + table.T).double(), torch.arange(len(table))
    while len(table) > count:
        sizes, within = table.sum(1) + 1e-9, table.diagonal()
        gains = (within[:, None] + within + 2 * table) / (sizes[:, None] + sizes)
        gains = (gains - (within / sizes)[:, None] - within / sizes).fill_diagonal_(-torch.inf)
        kept, gone = sorted(divmod(int(gains.argmax()), len(table)))
        numbers = torch.arange(len(table))
        numbers = (numbers - (numbers > gone).long()).where(numbers != gone, kept)
        members = F.one_hot(numbers).double()
        table, groups = members.T @ table @ members, numbers[groups]
    return groups


def _average_linkage(points: Tensor, sizes: Tensor, count: int) -> Tensor:
    """Join the two groups whose samples have the highest mean cosine, until ``count`` are left.

    SciPy's linkage takes no sizes, and without them a few stray anchors end as a cluster.
    """
    cosines = (points @ points.T).double().fill_diagonal_(-torch.inf).numpy()
    weights, groups = sizes.numpy().astype(float), torch.arange(len(points))
    for _ in range(len(points) - count):
        kept, gone = pair = list(divmod(int(cosines.argmax()), len(points)))
        cosines[kept] = cosines[:, kept] = (weights[pair, None] * cosines[pair]).sum(0) / weights[pair].sum()
        cosines[gone] = cosines[:, gone] = -torch.inf
        weights[kept], groups[groups == gone] = weights[pair].sum(), kept
    return groups.unique(return_inverse=True)[1]


def _spectral(points: Tensor, count: int) -> Tensor:
    """The leading eigenvectors [C, count] of a graph in which each anchor reaches as far as its nearest few."""
    distances = torch.cdist(points, points).double()
    neighbours = min(len(points) - 1, max(2, min(_NEIGHBOURS, len(points) // count)))
    reach = distances.kthvalue(neighbours + 1, dim=1).values + 1e-6
    links = (-2 * distances**2 / (reach[:, None] * reach)).exp().fill_diagonal_(0)
    roots = (links.sum(1) + 1e-6).sqrt()
    return F.normalize(torch.linalg.eigh(links / roots[:, None] / roots).eigenvectors[:, -count:], dim=1)
