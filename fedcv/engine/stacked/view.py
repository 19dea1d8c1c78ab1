"""Several clients as ``loss_terms`` sees one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fedcv.engine.client.interface import Client
from fedcv.engine.message import Tensors
from fedcv.engine.stacked.trees import Unstackable
from fedcv.engine.stacked.vectorise import Vectorised


class StackedClient(Client):
    """What a step reads of the clients is stacked when it first does so."""

    def __init__(self, clients: list[Client], batched: Tensors, mode: Vectorised, undo: list[Callable]) -> None:
        first = clients[0]

        def lift(trees: Sequence[Any]) -> Any:
            lifted, write_back = mode.lift(trees)
            undo.append(write_back)
            return lifted

        lazy = ("state", "scratch", "received", "global_weights", "start_weights")
        vars(self).update({name: _Lazy([getattr(client, name) for client in clients], lift) for name in lazy})
        vars(self).update(
            {name: getattr(first, name) for name in ("round", "exchange", "model", "plan", "steps", "frozen", "_loop")}
        )
        self.parameters, self.outputs = {name: batched[name] for name in first.parameters}, {}

    def recompute_gradients(self, *_: Any, **__: Any) -> Any:
        raise Unstackable("loss_terms makes a pass of its own")

    train_copy = recompute_gradients

    def __getattr__(self, name: str) -> Any:
        raise Unstackable(f"a step reads client.{name}")


class _Lazy(Mapping[str, Any]):
    def __init__(self, mappings: list[Mapping[str, Any]], lift: Callable[[Sequence[Any]], Any]) -> None:
        self._mappings, self._lift = mappings, lift
        self._lifted: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._lifted:
            self._lifted[key] = self._lift([mapping[key] for mapping in self._mappings])
        return self._lifted[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if value is not self._lifted.get(key):
            raise Unstackable("loss_terms replaces a value of the client's, instead of changing it in place")

    def __getattr__(self, name: str) -> Any:
        if name not in ("pop", "setdefault", "update", "clear", "copy", "popitem"):
            raise AttributeError(name)
        raise Unstackable(f"loss_terms calls {name} on a value of the client's")

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __contains__(self, key: object) -> bool:
        return key in self._mappings[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._mappings[0])

    def __len__(self) -> int:
        return len(self._mappings[0])
