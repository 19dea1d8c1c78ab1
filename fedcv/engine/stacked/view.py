"""Several clients as ``loss_terms`` sees one."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any

from torch import Tensor

from fedcv.engine.client.interface import Client
from fedcv.engine.client.state import Draft
from fedcv.engine.message import Tensors
from fedcv.engine.plan import Phase
from fedcv.engine.stacked.inputs import Inputs, Members, Source
from fedcv.engine.stacked.trees import Unstackable, form, leaves, signature, zip_trees
from fedcv.engine.stacked.vectorise import Vectorised

_REPLACES = "loss_terms replaces a value of the client's, instead of changing it in place"


Reads = dict[tuple[str, str | None], None]
"""What steps have read of a client, in order: an attribute, and one of its keys or None for their list."""


def answers(client: Client, reads: Reads) -> Hashable:
    """Equal for clients that a step with these reads cannot tell apart without their tensors' values."""
    found: list[Hashable] = []
    for attribute, key in reads:
        held = getattr(client, attribute)
        if key is None or key not in held:
            found.append(key or tuple(held))
        else:
            found.append(signature((held.stored | held.opened)[key] if isinstance(held, Draft) else held[key]))
    return tuple(found)


class StackedClient(Client):
    """What a step reads of the clients is stacked when it first does so, and noted in ``reads``."""

    def __init__(self, inputs: Inputs, batched: Tensors, mode: Vectorised, reads: Reads) -> None:
        self._inputs, self._mode, self._first = inputs, mode, inputs.members.clients[0]
        self._batched, self._reads, self.outputs = batched, reads, {}
        self._lifted: list[tuple[Any, list[Any]]] = []
        first, lazy = self._first, ("state", "scratch", "received", "global_weights", "start_weights")
        vars(self).update({n: _Lazy(getattr(first, n), partial(self._lift, n), partial(self._note, n)) for n in lazy})
        vars(self).update({name: getattr(first, name) for name in ("exchange", "model", "plan", "_loop")})

    @property
    def parameters(self) -> Tensors:  # type: ignore[override]
        self._note("parameters")
        return {name: self._batched[name] for name in self._first.parameters}

    @property
    def frozen(self) -> Set[str]:  # type: ignore[override]
        self._note("frozen")
        return self._first.frozen

    @property
    def phase(self) -> Phase:
        return self._first.phase

    @property
    def round(self) -> int:  # type: ignore[override]
        self._inputs.obstacle = "a step reads client.round"
        return self._first.round

    @property
    def steps(self) -> int:  # type: ignore[override]
        self._inputs.obstacle = "a step reads client.steps"
        return self._first.steps

    def recompute_gradients(self, *_: Any, **__: Any) -> Any:
        raise Unstackable("loss_terms makes a pass of its own")

    train_copy = recompute_gradients

    def check_kept(self) -> None:
        for tree, before in self._lifted:
            after = list(leaves(tree))
            if len(after) != len(before) or any(a is not b for a, b in zip(after, before, strict=True)):
                raise Unstackable(_REPLACES)

    def __getattr__(self, name: str) -> Any:
        raise Unstackable(f"a step reads client.{name}")

    def _note(self, attribute: str, key: str | None = None) -> None:
        self._reads[attribute, key] = None

    def _lift(self, attribute: str, key: str) -> Any:
        self._note(attribute, key)
        with self._mode.suspended():
            batched = iter(self._mode.take(Source((attribute, key), partial(_tensors_of, attribute, key))))
            lifted = zip_trees([getattr(self._first, attribute)[key]], lambda _: next(batched))
        self._lifted.append((lifted, list(leaves(lifted))))
        return lifted


def _tensors_of(attribute: str, key: str, members: Members) -> list[Sequence[Tensor]]:
    found: list[Sequence[Tensor]] = []
    zip_trees([getattr(client, attribute)[key] for client in members.clients], found.append)
    if any(part.requires_grad for parts in found for part in parts):
        raise Unstackable("loss_terms reads a value of the client's that needs a gradient")
    if any(len(set(map(form, parts))) > 1 for parts in found):
        raise Unstackable("loss_terms reads a tensor whose shape differs between clients")
    return found


class _Lazy(Mapping[str, Any]):
    def __init__(self, first: Mapping[str, Any], lift: Callable[[str], Any], note: Callable[..., None]) -> None:
        self._first, self._lift, self._note = first, lift, note
        self._lifted: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._lifted:
            self._lifted[key] = self._lift(key)
        return self._lifted[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if value is not self._lifted.get(key):
            raise Unstackable(_REPLACES)

    def __getattr__(self, name: str) -> Any:
        if name not in ("pop", "setdefault", "update", "clear", "copy", "popitem"):
            raise AttributeError(name)
        raise Unstackable(f"loss_terms calls {name} on a value of the client's")

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __contains__(self, key: object) -> bool:
        self._note(key)
        return key in self._first

    def __iter__(self) -> Iterator[str]:
        self._note()
        return iter(self._first)

    def __len__(self) -> int:
        self._note()
        return len(self._first)


class UnkeptOutputs(dict[str, Any]):
    """``client.outputs`` in ``on_gradients``. The step's were all clients' together."""

    def _refuse(self, *_: Any) -> Any:
        raise Unstackable("on_gradients reads client.outputs")

    __getitem__ = __contains__ = __iter__ = __len__ = get = keys = values = items = _refuse
