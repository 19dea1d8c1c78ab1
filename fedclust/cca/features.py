"""Each view's scaling, and its principal components, plain and under the kernel."""

import torch
from torch import Tensor

from fedclust.cca.model import CCAClient
from fedclust.cca.sums import KERNEL, LINEAR, Sums
from fedcv import Tensors
from fedcv.data.matrices import symmetric
from fedcv.errors import require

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

    def __init__(self, sums: Sums, model: CCAClient, found: Tensors) -> None:
        self._sums, self._model, self._found = sums, model, found

    def scale(self, view: int) -> str:
        """Choose how a view's columns are scaled, and say how."""
        like = {"columns": torch.empty(6, self._model.widths[view], dtype=torch.float64)}
        total = self._ask("columns", view, like)["columns"]
        filled, nonzero, negative, roots, values, squares = total
        require(filled.any(), f"No client has three samples with the view {self._name(view)}.")
        takes_roots, count = not negative.any(), filled.clamp(min=1)
        mean, second = (roots / count, values / count) if takes_roots else (values / count, squares / count)
        deviation = (second - mean**2).clamp(min=0).sqrt()
        varies = deviation > 1e-6 * mean.abs()
        mixed = "kinds" in self._model.description["views"][view]
        words = takes_roots and not mixed and bool(nonzero.sum() < _SPARSE * filled.sum() and (nonzero > 1).any())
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
        scaling = {name: getattr(own, name) for name in ("roots", "unit_rows", "mean", "gain")}
        total = self._ask("scaling", view, {"sum": (width,), "count": torch.tensor(0)}, **scaling)
        count = int(total["count"])
        mean, size = total["sum"] / count, own.components + _SPARE
        spanning = torch.eye(width) if width <= size else torch.randn(width, size)
        for _ in range(1 if width <= size else _PASSES):
            directions = self._sums.rounded(torch.linalg.qr(spanning)[0])
            given = {"directions": directions, "offset": mean @ directions.float()}
            spanning = self._ask("products", view, {"products": directions.shape}, **given)["products"]
        projected = directions.float().T @ spanning / count
        variances, rotation = (
            part.flip(-1)[..., : own.components] for part in torch.linalg.eigh(projected + projected.T)
        )
        basis = self._sums.rounded(directions.float() @ rotation / (variances.clamp(min=0).sum() / 2).sqrt())
        self._put(view, basis=basis, offset=mean @ basis.float())
        self._keep("components", LINEAR, view, own.components, basis=basis, offset=own.offset)

    def kernelise(self, view: int) -> None:
        """Principal components of the Fourier features."""
        width = self._model.hparams["random_features"]
        total = self._ask("fourier_sum", view, {"sum": (width,), "count": torch.tensor(0)})
        mean, count = total["sum"] / total["count"], int(total["count"])
        half = self._ask("fourier_moment", view, {"upper": (width * (width + 1) // 2,)}, mean=mean)["upper"]
        size, moment = min(_KERNEL_COMPONENTS, width, count - 1), symmetric(half, width)
        spanning = torch.randn(width, min(width, size + _SPARE))
        for _ in range(_PASSES):
            spanning = torch.linalg.qr(moment @ spanning)[0]
        rotation = torch.linalg.eigh(spanning.T @ moment @ spanning)[1].flip(1)[:, :size]
        self._found[f"basis/{view}"] = basis = self._sums.rounded(spanning @ rotation)
        self._found[f"offset/{view}"] = offset = mean @ basis.float()
        self._keep("kernel_components", KERNEL, view, size, basis=basis, offset=offset)

    def put_readout(self, view: int, form: str, weights: Tensor) -> None:
        """Put weights on a view's code [m, K] in the model, as weights on its features."""
        own = self._model.view_map(view)
        readout, bias, count = torch.zeros_like(own.readout), torch.zeros_like(own.bias), weights.shape[1]
        if form == LINEAR:
            readout[: own.components, :count] = weights
        else:
            readout[own.components :, :count] = self._found[f"basis/{view}"].float() @ weights
            bias[:count] = -self._found[f"offset/{view}"] @ weights
        self._put(view, readout=readout, bias=bias)

    def _keep(self, question: str, form: str, view: int, size: int, **given: Tensor) -> None:
        total = self._ask(question, view, {"squares": (size,), "count": torch.tensor(0)}, **given)
        self._found[f"variances/{form}/{view}"] = total["squares"] / total["count"]
        self._found[f"count/{view}"] = total["count"]

    def _ask(self, question: str, view: int, like: dict, **given: Tensor) -> Tensors:
        clients = self._sums.having(view)
        total = self._sums.ask(question, like, given | {"view": torch.tensor(view)}, clients=clients)
        require(self._sums.having(view), f"No client that answers has three samples with the view {self._name(view)}.")
        return total

    def _put(self, view: int, **tensors: Tensor) -> None:
        self._sums.server.put({f"scalers.{view}.{name}": tensor for name, tensor in tensors.items()})

    def _name(self, view: int) -> str:
        return self._model.description["views"][view]["name"]
