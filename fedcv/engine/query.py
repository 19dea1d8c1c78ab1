"""Queries: the one way to ask the clients for sums over their samples.

A query says what each sample contributes, and the engine does the adding. So the engine knows which samples stand
behind each row of a total, and can hold that row to a site's minimum count, or clip each sample and add noise.
"""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, dataclass_transform

import torch
from torch import Tensor

from fedcv.engine.message import Message, Tensors, to_wire
from fedcv.errors import FedCVError, listing, require

if TYPE_CHECKING:
    from fedcv.engine.client.interface import Client

QUERY = "query"
"""The kind whose one name says which query a message holds."""


@dataclass(frozen=True)
class Total:
    """The form of one total.

    Attributes:
        shape: That of one sample's contribution.
        groups: If samples fall into so many groups, such as classes, the total has a row for each: [groups, *shape].
        pooled: Add those rows up. The total then holds the same samples, with the same weights, as one that has them.
        symmetric: It is a symmetric matrix, of which half travels.
        dtype: The type in which it travels. ``None`` is the wire's.
    """

    shape: Sequence[int] = ()
    groups: int | None = None
    pooled: bool = False
    symmetric: bool = False
    dtype: torch.dtype | None = torch.float32

    @property
    def has_rows(self) -> bool:
        return self.groups is not None and not self.pooled

    @property
    def _whole_shape(self) -> tuple[int, ...]:
        return (self.groups or 0, *self.shape) if self.has_rows else tuple(self.shape)

    def zeros(self, device: torch.device) -> Tensor:
        return torch.zeros(self._whole_shape, dtype=self.dtype or torch.float32, device=device)

    def like(self) -> Tensor:
        """A tensor without memory, in the shape that travels."""
        shape = (self.shape[0] * (self.shape[0] + 1) // 2,) if self.symmetric else self._whole_shape
        return torch.empty((), dtype=self.dtype or torch.float32).expand(shape)

    def packed(self, total: Tensor) -> Tensor:
        return torch.cat([row[number:] for number, row in enumerate(total)]) if self.symmetric else total

    def unpacked(self, sent: Tensor) -> Tensor:
        if not self.symmetric:
            return sent
        upper = sent.new_ones(*self.shape, dtype=torch.bool).triu_()
        matrix = sent.new_zeros(*self.shape).masked_scatter_(upper, sent)
        return torch.where(upper, matrix, matrix.T)


@dataclass(frozen=True)
class Summands:
    """What each sample of a batch contributes to one total. Where only ``values`` is needed, a tensor will do.

    Attributes:
        values: [B, *shape], dense or sparse.
        times: With this [B, C], and ``values`` [B, A], a sample contributes their outer product [A, C]. With [B, T, C]
            and [B, T, A], it contributes the sum of T such products.
        group: Each sample's group [B], where −1 leaves it out. For a total without groups, whether it counts. Do not
            multiply by a one-hot matrix instead: a minimum count could not then hide the difference of two totals.
        samples: If each of the B is itself a sum, how many samples it holds [B]. Such summands cannot be private.
    """

    values: Tensor
    times: Tensor | None = None
    group: Tensor | None = None
    samples: Tensor | None = None

    def groups(self) -> Tensor:
        """``group`` as numbers [B]."""
        if self.group is None:
            return torch.zeros(len(self.values), dtype=torch.long, device=self.values.device)
        return self.group.long() - 1 if self.group.dtype == torch.bool else self.group.long()

    def only(self, chosen: Tensor) -> "Summands":
        """The samples for which ``chosen`` [B] is true."""
        if chosen.all():
            return self
        rows = chosen.nonzero().flatten()
        parts = (part if part is None else part.index_select(0, rows) for part in vars(self).values())
        return Summands(*parts)  # type: ignore[arg-type]

    def scaled(self, factors: Tensor) -> "Summands":
        """With each sample's contribution times its factor [B]."""
        values = self.values if self.values.is_floating_point() else self.values.float()
        factors = factors.to(values.device, values.dtype).view(-1, *[1] * (values.ndim - 1))
        return Summands(values * factors, self.times, self.group, self.samples)

    def add_to(self, rows: Tensor, apart: bool) -> None:
        """Add them to the ``rows`` of their groups, or if those are not kept ``apart``, to the first.

        There is one row more than there are groups. It takes the samples that are left out.
        """
        if apart and self.times is None:
            rows.index_add_(0, self.groups() % len(rows), self.values.to_dense().to(rows.dtype))
        elif apart:
            for group in set((groups := self.groups()).tolist()) - {-1}:
                rows[group] += self.only(groups == group)._sum(rows.dtype)
        else:
            rows[0] += (self if self.group is None else self.only(self.groups() >= 0))._sum(rows.dtype)

    def _sum(self, dtype: torch.dtype) -> Tensor:
        values = self.values.to(dtype)
        if self.times is None:
            return values.sum(0).to_dense()
        times = self.times.to(dtype)
        return values.t() @ times if values.ndim == 2 else values.flatten(0, -2).T @ times.flatten(0, -2)


Batch = dict[str, Summands]


@dataclass_transform()
class Query:
    """A question that clients answer with sums over their samples. The server calls ``server.ask`` with one.

    A subclass is a dataclass, and its fields are sent to the clients as they are. They may be tensors, numbers, lists
    of numbers, ``None``, or dicts from integers to tensors. A site answers only what its callbacks list in ``queries``.
    """

    bound: ClassVar[float | None] = None
    """The length to which differential privacy clips one sample's contribution to all the totals together.

    Give one only if a sample's summands depend on no other sample. Without one, a private run refuses the query.
    """

    kind: ClassVar[str]
    """The name under which its traffic is metered, which is that of the class, as in class_sums."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        dataclass(eq=False)(cls)
        cls.kind = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__.strip("_")).lower()

    @property
    def exchange(self) -> str:
        """Its name in logs. The random numbers of both sides are seeded from it."""
        return self.kind

    def totals(self, model: Any) -> dict[str, Total]:
        """Both sides: the form of each total, by name."""
        return {}

    def summands(self, client: "Client") -> Iterable[Mapping[str, Tensor | Summands]]:
        """Client side: for each batch of the training samples, what they contribute to each total.

        Each total gets all of the client's samples, or none. To leave some out, use ``Summands.group``.
        Under a minimum count this runs twice, and only the second run's changes to ``client.state`` are kept.
        """
        raise NotImplementedError

    def batches(self, client: "Client") -> Iterator[Batch]:
        """``summands``, checked against ``totals``."""
        totals = self.totals(client.model)
        for batch in self.summands(client):
            parts = {name: Summands(part) if isinstance(part, Tensor) else part for name, part in batch.items()}
            for name, part in parts.items():
                shape = part.values.shape[1:] if part.times is None else (part.values.shape[-1], part.times.shape[-1])
                if name not in totals or tuple(shape) != tuple(totals[name].shape):
                    wanted = listing(f"{key} {tuple(total.shape)}" for key, total in totals.items())
                    raise FedCVError(
                        f"{type(self).__name__}.summands gives each sample's {name} the shape {tuple(shape)}, but its "
                        f"totals are {wanted}."
                    )
            yield parts

    def add_up(self, client: "Client", batches: Iterable[Batch], dtype: torch.dtype | None = None) -> Tensors:
        """A client's totals as they travel, or all in ``dtype``."""
        totals, rows = self.totals(client.model), {}
        for name, total in totals.items():
            shape = (total.groups or 0) * total.has_rows + 1, *total.shape
            rows[name] = torch.zeros(shape, dtype=dtype or total.dtype or torch.float32, device=client.model.device)
        for batch in batches:
            for name, part in batch.items():
                part.add_to(rows[name], totals[name].has_rows)
        return {
            name: total.packed(rows[name][:-1] if total.has_rows else rows[name][0]).to(
                dtype or total.dtype or client.plan.wire
            )
            for name, total in totals.items()
        }

    def message(self, parts: Container[int] | None = None) -> Message:
        """Its fields as tensors. Of those that are dicts, it holds only the keys in ``parts``."""
        sent: Tensors = {}
        for field in fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if isinstance(value, Tensor):
                sent[field.name] = value
            elif isinstance(value, dict):
                sent[f"{field.name}/"] = torch.empty(0)
                sent |= {f"{field.name}/{key}": part for key, part in value.items() if parts is None or key in parts}
            elif value is not None:
                sent[f"{field.name}="] = _as_tensor(value, f"{type(self).__name__}.{field.name}")
        return {QUERY: {self.kind: torch.empty(0)}, self.kind: to_wire(sent, None, copy=False)}

    @classmethod
    def read(cls, sent: Tensors) -> Self:
        values: dict[str, Any] = {field.name: None for field in fields(cls)}  # type: ignore[arg-type]
        for key, tensor in sorted(sent.items()):
            name, is_dict, part = key.partition("/")
            if not is_dict:
                values[name.removesuffix("=")] = tensor.tolist() if name.endswith("=") else tensor
            else:
                values[name] = values[name] | {int(part): tensor} if part else {}
        return cls(**values)


class Weighting(NamedTuple):
    """What a minimum count has made of a client's part in one total.

    Attributes:
        samples: Each sample's weight [N], which is near 1, or is 0 if its row is withheld.
        columns: For each value of a sample, and then of ``times``, whether enough samples have one that is not zero.
    """

    samples: Tensor
    columns: Tensor


class Sums(dict[str, Tensor]):
    """The totals of a query, by name.

    Attributes:
        samples: How many training samples the clients behind them hold.
        noise: The deviation of the noise in each value. It is 0 without differential privacy. If a dropout has used up
            the budget for this query, it is infinite, and the totals are zeros.
        share: The share of the whole privacy budget that it has cost.
    """

    def __init__(self, totals: Tensors, samples: int, noise: float = 0.0, share: float = 0.0) -> None:
        super().__init__(totals)
        self.samples, self.noise, self.share = samples, noise, share


def _as_tensor(value: Any, about: str) -> Tensor:
    numbers = value if isinstance(value, list | tuple) else [value]
    require(
        all(isinstance(number, int | float) for number in numbers),
        f"{about} is a {type(value).__name__}. A query's fields are tensors, numbers, or lists of numbers.",
    )
    return torch.tensor(value, dtype=torch.float64 if any(isinstance(number, float) for number in numbers) else None)
