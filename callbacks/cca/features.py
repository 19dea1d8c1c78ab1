"""Each view's scaling, and its principal components, plain and under the kernel."""

import torch
from torch import Tensor

from callbacks.cca.codes import Codes, Columns, FourierMoment, FourierSum, Products, Recode, Scaling
from callbacks.cca.holders import Holders
from callbacks.cca.site import KERNEL, LINEAR
from fedclust.cca import CCAClient
from fedcv import Query, Sums, Tensors
from fedcv.errors import require
from fedcv.stats import subspace
from fedcv.stats.moments import mean_and_deviation

_SPARSE = 0.1  # the share of values above 0, below which a view is taken as counts of words
_MIXED_UNITS = 10  # how far apart the columns' usual sizes may be within one unit
_LOUDEST = 3  # no column's deviation stays more than this many times the median one's
_WORDS_PENALTY = 10.0  # among words the weak components are noise, so a regression must lean on them less
_PASSES, _SPARE = 3, 10
_KERNEL_COMPONENTS = 400


class Features:
    """Finds the codes [N, m] that clients keep for each view and form. A code's columns are centred and uncorrelated.

    Args:
        found: By name, what the server keeps: each ``variances/FORM/VIEW`` [m], and the kernel's ``basis/VIEW`` [R, m]
            and ``offset/VIEW`` [m]. It is changed in place.
    """

    def __init__(self, holders: Holders, model: CCAClient, found: Tensors) -> None:
        self._holders, self._model, self._found = holders, model, found

    def scale(self, view: int) -> str:
        """Choose how a view's columns are scaled, and say how."""
        total = self._ask(view, Columns(self._model.widths[view], view))
        nonzero, values, squares = (total[name] for name in ("nonzero", "sum", "squares"))
        filled = total["count"] + total["sparse"]
        takes_roots = not total["negative"].any()
        mean, deviation, varies = mean_and_deviation(
            filled, *((total["roots"], values) if takes_roots else (values, squares))
        )
        cells = filled.where(filled > 0, filled.max()).sum()  # a minimum count withholds the emptiest columns
        mixed = "kinds" in self._model.description["views"][view]
        words = takes_roots and not mixed and bool(nonzero.sum() < _SPARSE * cells and (nonzero > 1).any())
        require(varies.any(), f"The view {self._name(view)} is the same in all samples. Leave it out with data.views.")
        sizes = (squares / nonzero.clamp(min=1)).sqrt()
        low, usual, high = sizes[varies].quantile(sizes.new_tensor([0.1, 0.5, 0.9]))
        if words:
            how = "roots, inverse document frequencies, and rows of length 1"
            gain = (((1 + filled) / (1 + nonzero)).log() + 1) * (nonzero > 1)
            gain *= (_LOUDEST * (usual / sizes).sqrt()).clamp(max=1)
        elif mixed or high > _MIXED_UNITS * low:
            how, gain = "roots of " * takes_roots + "columns, standardised, as their units differ", 1 / deviation
        else:
            how = "roots of " * takes_roots + "columns in one unit"
            gain = deviation.clamp(min=0.3 * float(deviation[varies].median())) ** (0 if takes_roots else -0.5)
            gain *= (_LOUDEST * (deviation * gain)[varies].median() / (deviation * gain)).clamp(max=1)
        self._found[f"penalty/{view}"] = torch.tensor(_WORDS_PENALTY if words else 1.0)
        flags = {"roots": torch.tensor(takes_roots), "unit_rows": torch.tensor(words)}
        self._put(view, **flags, mean=mean, gain=torch.where(varies | words, gain, 0))
        return how

    def reduce(self, view: int) -> None:
        """Principal components by subspace iteration, so that no D × D matrix is formed for a wide view."""
        own, width = self._model.view_map(view), self._model.widths[view]
        total = self._ask(view, Scaling(view, own.roots, own.unit_rows, own.mean, own.gain))
        mean, size = total["sum"] / total["count"], own.components + _SPARE

        def multiply(directions: Tensor) -> tuple[Tensor, Tensor]:
            sent = self._holders.rounded(directions)
            return sent.float(), self._ask(view, Products(view, sent, mean @ sent.float()))["products"]

        start, passes = (torch.eye(width), 1) if width <= size else (torch.randn(width, size), _PASSES)
        directions, products = subspace.iterate(multiply, start, passes)
        projected = directions.T @ products / total["count"]  # symmetric, but for the wire's rounding
        variances, vectors = subspace.eigenvectors(directions, (projected + projected.T) / 2, own.components)
        basis = self._holders.rounded(vectors / variances.clamp(min=0).sum().sqrt())
        self._put(view, basis=basis, offset=mean @ basis.float())
        self._keep(LINEAR, view, basis, own.offset)

    def leave_out(self, view: int, columns: list[int]) -> None:
        """Take columns out of a linear code that holds all of them, and find its principal components again."""
        own, variances = self._model.view_map(view), self._found[f"variances/{LINEAR}/{view}"]
        rest = torch.linalg.pinv(own.basis.cpu()).index_fill(1, torch.tensor(columns), 0)
        left, vectors = subspace.eigenvectors(torch.eye(len(rest)), rest.T @ (variances[:, None] * rest), len(rest))
        vectors = vectors.index_fill(0, torch.tensor(columns), 0) / left.sum().sqrt()
        total = self._ask(view, Recode(view, change := rest @ vectors))
        self._found[f"variances/{LINEAR}/{view}"] = total["squares"] / total["count"]
        self._put(view, basis=vectors, offset=own.offset.cpu() @ change)

    def kernelise(self, view: int) -> None:
        """Principal components of the Fourier features."""
        total = self._ask(view, FourierSum(view))
        mean, width = total["sum"] / total["count"], len(total["sum"])
        moment = self._ask(view, FourierMoment(view, mean))["moment"]
        size = min(_KERNEL_COMPONENTS, width, int(total["count"]) - 1)
        start = moment @ torch.randn(width, min(width, size + _SPARE))
        directions = subspace.iterate(lambda directions: (directions, moment @ directions), start, _PASSES)[0]
        vectors = subspace.eigenvectors(directions, directions.T @ moment @ directions, size)[1]
        self._found[f"basis/{view}"] = basis = self._holders.rounded(vectors)
        self._found[f"offset/{view}"] = offset = mean @ basis.float()
        self._keep(KERNEL, view, basis, offset)

    def put_readout(self, view: int, form: str, weights: Tensor, thresholds: Tensor) -> None:
        """Put a view's scores, code · weights [m, K] − thresholds [K], in the model, as weights on its features."""
        own = self._model.view_map(view)
        readout, bias, count = torch.zeros_like(own.readout), torch.zeros_like(own.bias), weights.shape[1]
        if form == LINEAR:
            readout[: own.components, :count] = weights
        else:
            readout[own.components :, :count] = self._found[f"basis/{view}"].float() @ weights
            bias[:count] = -self._found[f"offset/{view}"] @ weights
        bias[:count] -= thresholds
        self._put(view, readout=readout, bias=bias)

    def _keep(self, form: str, view: int, basis: Tensor, offset: Tensor) -> None:
        total = self._ask(view, Codes(view, form == KERNEL, basis, offset))
        self._found[f"variances/{form}/{view}"] = total["squares"] / total["count"]
        self._found[f"count/{view}"] = total["count"]

    def _ask(self, view: int, query: Query) -> Sums:
        total = self._holders.ask_view(view, query)
        require(
            "count" not in total or total["count"].any() or total.get("sparse", 0),
            f"Too few samples have the view {self._name(view)}, or differ in it. Leave it out with data.views.",
        )
        return total

    def _put(self, view: int, **tensors: Tensor) -> None:
        self._holders.server.put({f"scalers.{view}.{name}": tensor for name, tensor in tensors.items()})

    def _name(self, view: int) -> str:
        return self._model.description["views"][view]["name"]
