"""The directions that the views share: regularised generalised CCA, and a test of whether there are any."""

from itertools import combinations

import torch
from torch import Tensor

from callbacks.cca.holders import Holders
from callbacks.cca.queries import Links
from callbacks.cca.site import KERNEL
from fedcv import Tensors

_SAMPLES_TO_TRUST = 150  # with this many linked samples, the regulariser equals the leading variances
_MOST_DIRECTIONS = 256
_TESTED_DIRECTIONS = 5
_NEGLIGIBLE = 1e-9
_SKEWED = 50  # χ² with ten degrees of freedom exceeds this less than once in a million


class SharedDirections:
    """Holds the sums Σ aᵀb between the leading columns of each two views' codes, for two halves of the samples.

    Args:
        found: What ``Features`` keeps. The sums are added to it.
    """

    def __init__(self, found: Tensors, form: str, views: int) -> None:
        self._found, self._form = found, form
        self._variances = [found[f"variances/{form}/{view}"] for view in range(views)]
        self._pairs = list(combinations(range(views), 2))
        self._solved: dict[tuple[int, float | None], tuple[Tensor, list[Tensor]]] = {}

    def measure(self, holders: Holders, clusters: int) -> None:
        sizes = [min(max(100, 3 * clusters // 2), len(variances)) for variances in self._variances]
        total, counts = holders.ask_linking(Links(self._form == KERNEL, sizes)), torch.zeros(2, len(sizes), len(sizes))
        for a, b in self._pairs:
            counts[:, a, b] = total.pop(f"count/{a}/{b}")
        total |= {"counts": counts, "linked": torch.stack([total.pop(f"linked/{view}") for view in range(len(sizes))])}
        self._found |= {f"links/{self._form}/{name}": tensor for name, tensor in total.items()}
        self._found[f"sizes/{self._form}"] = torch.tensor(sizes)
        self._solved = {}

    @property
    def linked(self) -> int:
        """How many samples the best linked two views share. With one view, how many have it."""
        return int(self._link("counts").sum(0).max()) if self._pairs else int(self._found["count/0"])

    def solve(self, count: int, wide: bool = False, halves: slice = slice(None)) -> list[Tensor]:
        """For each view, its part [m, d] of the leading directions, where d is ``count`` or as near as there is.

        Each code is whitened, with a regulariser that falls as more samples link the views. The directions are the
        eigenvectors of the covariances between views. One view alone has its principal components.

        With ``wide`` there are twice as many, each weighted by the root of its eigenvalue, and the regulariser is
        strong. That keeps a small cluster whose direction ranks below the structure within the large ones.
        """
        values, parts = self._eigenvectors(count, self._regulariser(0.3 if wide else 0.03), halves)
        return self._leading(values, parts, count * (1 + wide), 0.5 * wide)

    def leading(self, count: int, width: int, least_regulariser: float | None, power: float) -> list[Tensor]:
        """Like ``solve``, but ``width`` directions, each weighted by a power of its eigenvalue.

        Without a regulariser nothing is whitened, and they are the principal components of the joined views.
        """
        key = count, least_regulariser and self._regulariser(least_regulariser)
        if key not in self._solved:
            self._solved[key] = self._eigenvectors(*key)
        return self._leading(*self._solved[key], width, power)

    def of_view(self, view: int, width: int) -> list[Tensor]:
        """One view's leading principal components, with zeros for the other views."""
        width = min(width, len(self._variances[view]), _MOST_DIRECTIONS)
        return [torch.eye(width) if own == view else torch.zeros(1, width) for own in range(len(self._variances))]

    def _regulariser(self, least: float) -> float:
        return min(1.5, max(least, _SAMPLES_TO_TRUST / max(1, self.linked)))

    def _eigenvectors(
        self, count: int, regulariser: float | None, halves: slice = slice(None)
    ) -> tuple[Tensor, list[Tensor]]:
        """The eigenvalues, from the largest down, and each view's part of the directions."""
        sizes = self._found[f"sizes/{self._form}"].tolist()
        if not self._pairs:
            return torch.ones(sizes[0]), [torch.eye(sizes[0])]
        gains, blocks = [], [[torch.zeros(rows, columns) for columns in sizes] for rows in sizes]
        for view, (variances, size) in enumerate(zip(self._variances, sizes, strict=True)):
            if regulariser is None:
                gains.append(torch.ones(size))
                blocks[view][view] = variances[:size].diag()
            else:
                gains.append((variances[:size] + regulariser * variances[:count].mean()).rsqrt())
        for a, b in self._pairs:
            covariance = self._link(f"{a}/{b}")[halves].sum(0) / self._link("counts")[halves, a, b].sum().clamp(min=1)
            blocks[a][b] = gains[a][:, None] * covariance * gains[b]
            blocks[b][a] = blocks[a][b].T
        values, vectors = _eigh(torch.cat([torch.cat(row, 1) for row in blocks]))
        parts = vectors.flip(1)[:, :_MOST_DIRECTIONS].split(sizes)
        return values.flip(0), [gain[:, None] * part for gain, part in zip(gains, parts, strict=True)]

    @staticmethod
    def _leading(values: Tensor, parts: list[Tensor], width: int, power: float) -> list[Tensor]:
        width = min(width, _MOST_DIRECTIONS, max(1, int((values > 0).sum())))
        return [part[:, :width] * values[:width].clamp(min=1e-12) ** power for part in parts]

    def skewed(self, blur: int = 0) -> bool:
        """Whether, in some view, the samples that have other views too are clearly no random part of all.

        ``blur`` is the number of samples by which a minimum count's weights may have moved a sum.
        """
        for view, variances in enumerate(self._variances if self._pairs else ()):
            linked, samples = int(self._link("linked")[view]), int(self._found[f"count/{view}"])
            leading = variances[: 2 * _TESTED_DIRECTIONS].clamp(min=1e-3 * float(variances.max()))
            chi_squared = (self._link(f"sum/{view}")[: len(leading)] ** 2 / leading).sum()
            if 0 < linked < samples and chi_squared > _SKEWED * (linked * (1 - linked / samples) + 2 * blur):
                return True
        return False

    def evidence(self) -> list[float]:
        """For each view, its covariance with the others along directions found on other samples, in standard errors.

        It is near 0 for a view that has nothing in common with them, however much the directions have overfitted.
        """
        scores = torch.zeros(len(self._variances))
        for fitted, tested in ((0, 1), (1, 0)):
            parts = self.solve(_TESTED_DIRECTIONS, halves=slice(fitted, fitted + 1))
            spreads = [(own[: len(part)] @ part**2).sqrt() for own, part in zip(self._variances, parts, strict=True)]
            sums, errors = torch.zeros(2, len(parts), parts[0].shape[1])
            for a, b in self._pairs:
                sums[[a, b]] += (parts[a] * (self._link(f"{a}/{b}")[tested] @ parts[b])).sum(0)
                errors[[a, b]] += self._link("counts")[tested, a, b].sqrt() * spreads[a] * spreads[b]
            scores += sums.sum(1) / errors.norm(dim=1).clamp(min=1e-12) / 2
        return scores.tolist()

    def _link(self, name: str) -> Tensor:
        return self._found[f"links/{self._form}/{name}"]


def _eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A view with few useful columns leaves rows of zeros, which are left out: LAPACK can fail on many."""
    live = matrix.abs().amax(1) >= _NEGLIGIBLE * matrix.abs().max()
    if live.all():
        return torch.linalg.eigh(matrix)
    values, found = torch.linalg.eigh(matrix[live][:, live])
    return values, found.new_zeros(len(matrix), len(values)).index_put_((live,), found)
