"""Sums and means that take one reply at a time, so that the server never holds all replies."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedcv.engine.message import BUFFERS, Message, Tensors, is_continuous
from fedcv.errors import FedCVError


class RunningMean:
    """The weighted mean of sets of named tensors, each over the sets that hold it.

    Floats are summed in ``dtype`` or their own, whichever is wider, and integers in FP64.
    """

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self._dtype = dtype
        self._sums: Tensors = {}
        self.weights: dict[str, float] = {}

    def add(self, tensors: Mapping[str, Tensor], weight: float = 1.0, weighted: bool = False) -> None:
        """With ``weighted``, they are a weighted sum already, of sets that have this weight together."""
        if sums := [self._sum_for(name, tensor, weight) for name, tensor in tensors.items()]:
            torch._foreach_add_(sums, list(tensors.values()), alpha=1 if weighted else weight)

    def result(self) -> Tensors:
        return {name: total / self.weights[name] for name, total in self._sums.items()}

    def _sum_for(self, name: str, like: Tensor, weight: float) -> Tensor:
        if name not in self._sums:
            dtype = torch.promote_types(self._dtype, like.dtype) if is_continuous(like) else torch.float64
            self._sums[name] = like.new_zeros(like.shape, dtype=dtype)
        self.weights[name] = self.weights.get(name, 0.0) + weight
        return self._sums[name]


class KindTotal:
    """One kind of the accepted replies: its weighted mean, and its plain sum.

    Args:
        like: What replies hold. A sum is FP64 if this is, and else FP32. Integers are summed exactly, in 64 bits.
        device: Where the sum of no replies is.
        mean_dtype: The narrowest type of the mean.
        with_sum: False spares the plain sum, where nobody can ask for it.
    """

    def __init__(
        self, like: Tensors, device: torch.device, mean_dtype: torch.dtype = torch.float32, with_sum: bool = True
    ) -> None:
        self._like, self._device, self._with_sum = like, device, with_sum
        self._weighted = RunningMean(mean_dtype)
        self._sums: Tensors = {}
        self._counts: Counter[str] = Counter()

    def add(self, tensors: Mapping[str, Tensor], weight: float) -> None:
        self._weighted.add(tensors, weight)
        self.add_plainly(tensors)

    def add_plainly(self, tensors: Mapping[str, Tensor]) -> None:
        """To the sum alone."""
        if self._with_sum and tensors:
            torch._foreach_add_([self._sum_for(name, t, 1) for name, t in tensors.items()], list(tensors.values()))

    def add_sums(self, weighted: Tensors, weight: float, plain: Tensors, count: int) -> None:
        """So many replies, which have been added up elsewhere."""
        self._weighted.add(weighted, weight, weighted=True)
        for name, tensor in plain.items():
            total = self._sum_for(name, tensor, count)
            total += tensor.to(total.dtype)

    def sum(self) -> Tensors:
        zeros = {name: self._zeros(like) for name, like in self._like.items() if name not in self._sums}
        return zeros | {name: total.clone() for name, total in self._sums.items()}

    def mean(self, weighted: bool = True) -> Tensors:
        if weighted:
            return self._weighted.result()
        return {name: total / self._counts[name] for name, total in self._sums.items()}

    def _sum_for(self, name: str, tensor: Tensor, count: int) -> Tensor:
        if name not in self._sums:
            self._sums[name] = self._zeros(self._like.get(name, tensor))
        self._counts[name] += count
        return self._sums[name]

    def _zeros(self, like: Tensor) -> Tensor:
        dtype = torch.promote_types(torch.float32, like.dtype) if is_continuous(like) else torch.int64
        return torch.zeros(like.shape, dtype=dtype, device=self._device)


@dataclass(frozen=True)
class Tally:
    """The totals that one exchange asks of a ``Summation``.

    Attributes:
        exchange: Its name.
        weights: Of the clients to ask, what each counts in a mean.
        sums: The kinds whose plain sum is wanted, with the names and shapes of their tensors.
        means: Those whose weighted mean is wanted.
        deliver: Runs the exchange itself, once. It takes, by client, kinds to add to the message; and a function of a
            client's id and reply, which gives what that must hold in place of these kinds, or the reason to drop it.
            It yields the accepted replies.
        whole: It is a query's. If a reply is missing, the summation may give no totals, and it is asked again.
        sealed: Its totals are for the clients alone, which read them with ``Summation.unseal``.
        missing: Where it gives no totals, the summation adds the clients that are the cause.
    """

    exchange: str
    weights: dict[int, float]
    sums: Message
    means: Message
    deliver: Callable[[Mapping[int, Message], Callable[[int, Message], Message | str]], Iterator[tuple[int, Message]]]
    whole: bool = False
    sealed: bool = False
    missing: set[int] = field(default_factory=set)


class GivenTotal(KindTotal):
    """One that a ``Summation`` has found, in FP64. It may have only the sum, or only the weighted mean."""

    def __init__(
        self, kind: str, like: Tensors, device: torch.device, sums: Tensors | None, means: Tensors | None, count: int
    ) -> None:
        super().__init__(like, device)
        self._kind, self._given, self._count = kind, {"sum": sums, "mean": means}, count

    def sum(self) -> Tensors:
        return {name: self._zeros(self._like[name]).copy_(total) for name, total in self._held("sum").items()}

    def mean(self, weighted: bool = True) -> Tensors:
        if not weighted:
            return {name: total / self._count for name, total in self.sum().items()}
        means = {}
        for name, mean in self._held("mean").items():
            like = self._like[name]
            narrow = like.is_floating_point() and like.dtype != torch.float64 and self._kind != BUFFERS
            means[name] = mean.to(self._device, torch.float32 if narrow else torch.float64, copy=True)
        return means

    def _held(self, form: str) -> Tensors:
        if (held := self._given[form]) is None:
            raise FedCVError(
                f"A callback asks for the {form} of {self._kind}, which was not added up that way. Under a secure sum, "
                "the callback that expects a kind, or the aggregator, must list it in means if it takes the weighted "
                "mean, leave it out if it takes the sum, or set means to None for both."
            )
        return held
