"""The queries that give each view its scaling and its codes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from callbacks.cca.queries import Parts, Step, Totals
from callbacks.cca.site import Samples
from fedclust.cca import CCAClient, signed_root
from fedcv import Client, Summands, Tensors, Total
from fedcv.stats.moments import Moments


class Columns(Moments):
    """A view's moments; and for each column how many cells are not zero and are negative, and Σ √x."""

    view: int

    def values(self, client: Client) -> Iterator[tuple[Tensor, Tensor]]:
        if (usable := self.usable(client)) is not None:
            client.state[f"cca/usable/{self.view}"] = {"columns": usable}
        return Samples(client).values(self.view)

    def functions(self, values: Tensor) -> Tensors:
        return super().functions(values) | {
            "nonzero": values != 0,
            "negative": values < 0,
            "roots": signed_root(values),
        }


class Scaling(Step):
    """Has a client keep a view's scaling, and sums the scaled columns. It leaves out those that hardly ever vary."""

    view: int
    roots: Tensor
    unit_rows: Tensor
    mean: Tensor
    gain: Tensor

    def totals(self, model: CCAClient) -> Totals:
        return {"sum": Total(self.gain.shape), "count": Total()}

    def summands(self, client: Client) -> Parts:
        gain, policy = self.gain, client.plan.policy
        if policy is not None and policy.fewest > 1:
            gain = gain * client.state[f"cca/usable/{self.view}"]["columns"]
        scaling = {"roots": self.roots, "unit_rows": self.unit_rows, "mean": self.mean, "gain": gain}
        client.state[f"cca/scaling/{self.view}"], samples = scaling, Samples(client)
        own = samples.view_map(self.view)
        for values, present in samples.values(self.view):
            yield _with_count("sum", own.centred(values), present)


class Products(Step):
    """Xᵀ (X Q − μᵀQ). Over all clients the bracket sums to zero, so the first X needs no centring."""

    view: int
    directions: Tensor
    offset: Tensor

    def totals(self, model: CCAClient) -> Totals:
        return {"products": Total(self.directions.shape, dtype=None)}

    def summands(self, client: Client) -> Parts:
        own = (samples := Samples(client)).view_map(self.view)
        for values, present in samples.values(self.view):
            centred = own.centred(values)
            yield {"products": Summands(centred, centred @ self.directions - self.offset, present)}


class Codes(Step):
    """Has a client keep a view's principal components, or those of its Fourier features, and sums their squares."""

    view: int
    kernel: bool
    basis: Tensor
    offset: Tensor

    def totals(self, model: CCAClient) -> Totals:
        return {"squares": Total(self.offset.shape), "count": Total()}

    def summands(self, client: Client) -> Parts:
        samples = Samples(client, self.kernel)
        if self.view not in samples.views:
            return
        if self.kernel:
            rows = (features for features, _ in samples.fourier(self.view))
        else:
            centred = samples.view_map(self.view).centred
            rows = (centred(values) for values, _ in samples.values(self.view))
        samples.keep_code(self.view, code := torch.cat([part @ self.basis - self.offset for part in rows]))
        yield _with_count("squares", code.square(), samples.present[:, self.view])


class Recode(Step):
    """Has a client multiply a view's linear code by a matrix, and sums the squares."""

    view: int
    change: Tensor

    def totals(self, model: CCAClient) -> Totals:
        return {"squares": Total(self.change.shape[1:]), "count": Total()}

    def summands(self, client: Client) -> Parts:
        if self.view in (samples := Samples(client)).views:
            samples.keep_code(self.view, code := samples.code(self.view) @ self.change)
            yield _with_count("squares", code.square(), samples.present[:, self.view])


class FourierSum(Step):
    view: int

    def totals(self, model: CCAClient) -> Totals:
        return {"sum": Total((model.hparams["random_features"],)), "count": Total()}

    def summands(self, client: Client) -> Parts:
        return (_with_count("sum", features, present) for features, present in Samples(client).fourier(self.view))


class FourierMoment(Step):
    view: int
    mean: Tensor

    def totals(self, model: CCAClient) -> Totals:
        return {"moment": Total((len(self.mean),) * 2, symmetric=True, dtype=None)}

    def summands(self, client: Client) -> Parts:
        for features, present in Samples(client).fourier(self.view):
            yield {"moment": Summands(centred := features - self.mean, centred, present)}


def _with_count(name: str, values: Tensor, counted: Tensor) -> dict[str, Summands]:
    return {name: Summands(values, group=counted), "count": Summands(counted, group=counted)}


QUERIES = (Columns, Scaling, Products, Codes, Recode, FourierSum, FourierMoment)
