"""Checks for the author of a callback."""

import copy
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import safetensors.torch
import torch
from lightning.pytorch import LightningDataModule, LightningModule

from fedcv.engine.callback import Callback
from fedcv.engine.client.interface import Client
from fedcv.engine.client.snapshot import names_in
from fedcv.engine.link import Call, Link
from fedcv.engine.message import Message
from fedcv.engine.processes.worker import InProcessLink
from fedcv.engine.weights import model_tensors
from fedcv.run.modules import copy_of, parts_of
from fedcv.run.run import Run
from fedcv.run.trainer import Trainer
from fedcv.testing.toy import ToyData, ToyModel

__all__ = ["check_callback"]

_Messages = Iterable[tuple[int, Message]]


def check_callback(
    *callbacks: Callback,
    model: LightningModule | None = None,
    datamodule: LightningDataModule | None = None,
    **trainer_options: Any,
) -> None:
    """Check that callbacks resume exactly, ignore the order of clients, and share only messages, none of them dropped.

    It trains a small federation several times, each under one change that a correct callback cannot notice, and
    compares weights, scores and traffic bit for bit. It does not check that the algorithm is the intended one.

    Args:
        callbacks: The callbacks, which run together. They are copied, not changed.
        model: By default a small classifier with blocks, BatchNorm, LayerNorm, dropout and ``embed``.
        datamodule: By default five unequal clients of random data, and one site that only scores.
        trainer_options: For the ``Trainer``. By default four rounds, with four clients in five taking part.

    Raises:
        AssertionError: Lists every check that failed, with its usual cause.
    """
    options = {"rounds": 4, "participation": 0.8, "seed": 0, "accelerator": "cpu", **trainer_options}
    options |= {"enable_progress_bar": False, "keep_checkpoints": options["rounds"]}
    module, data = ToyModel() if model is None else model, ToyData() if datamodule is None else datamodule
    statics: list[dict[str, Any]] = []
    faults: list[str] = []

    def outcome(link: type[_Plain], folder: Path | None = None, resume: Path | None = None) -> dict[str, Any]:
        class Checked(Trainer):
            def _connect(self, local: InProcessLink) -> Link:
                return link(local, self.callbacks, lambda: statics.append(_static_state(callbacks)))

            @contextmanager
            def _run(self, *arguments: Any, **named: Any) -> Iterator[Run]:
                with super()._run(*arguments, **named) as run:
                    yield run
                faults.append(run.federation.rounds.transport.last_fault)

        trainer, trained = (
            Checked(callbacks=copy.deepcopy(list(callbacks)), run_dir=folder, **options),
            copy_of(module),
        )
        summary = trainer.fit(trained, data, resume)
        found = {**model_tensors(trained), **summary["metrics"], "the traffic": summary["bytes_per_client"]}
        return {name: _freeze(value) for name, value in found.items()}

    with tempfile.TemporaryDirectory(prefix="fedcv-check-") as folder:
        try:
            expected = outcome(_Plain, Path(folder))
        except Exception as error:
            outcome(_OneObject)  # if this fails too, it is an ordinary bug, and its own traceback says most
            raise AssertionError(f"It runs only if its halves are one object ({error!r}). {_SEND}") from error
        trials: dict[str, Callable[[], dict[str, Any]]] = {
            "It does not repeat: {}. Draw random numbers from the global generators.": lambda: outcome(_Plain),
            f"It depends on the order of clients: {{}}. {_KEEP}": lambda: outcome(_Reversed),
            f"Its client half remembers outside client.state: {{}}. {_KEEP}": lambda: outcome(_Forgetful),
            f"One half reads what the other stores on self, not a message: {{}}. {_SEND}": lambda: outcome(_OneObject),
        }
        failures = [text.format(found) for text, trial in trials.items() if (found := _difference(expected, trial))]
        failures += [f"The server drops replies, the last because {faults[0]}. {_EXPECT}"] if faults[0] else []
        for checkpoint in sorted(Path(folder, "checkpoints").iterdir())[:-1]:
            if found := _difference(expected, lambda path=checkpoint: outcome(_Plain, resume=path)):  # type: ignore[misc]
                failures.append(f"It does not resume exactly: {found}. Name the server half's state in `saved`.")
                break
    if changed := sorted({name for state in statics for name in state if state[name] != statics[0].get(name)}):
        failures.append(f"It keeps state in {', '.join(changed)}, which both halves share without a message. {_SEND}")
    if failures:
        names = " + ".join(type(callback).__name__ for callback in callbacks)
        raise AssertionError("\n- ".join([f"{names} failed check_callback:", *failures]))


_KEEP = "Keep a client's values in client.state or client.scratch."
_EXPECT = "Send finite tensors with the names and shapes that the server expects."
_SEND = "Use server.send and client.send."


class _Plain:
    """Passes messages on as bytes, as a network would."""

    def __init__(self, local: InProcessLink, server_halves: list[Callback], observe: Callable[[], None]) -> None:
        self._local, self._observe = local, observe
        self.settle, local.worker.loop.entropy = local.settle, _known_entropy

    def deliver(self, call: Call, messages: _Messages) -> Iterator[tuple[int, Message]]:
        for site_id, message in messages:
            yield site_id, self._visit(call, site_id, message)

    def _visit(self, call: Call, site_id: int, message: Message) -> Message:
        self._observe()
        ((_, reply),) = self._local.deliver(call, [(site_id, _through_bytes(message))])
        self._observe()
        return _through_bytes(reply)


class _Reversed(_Plain):
    """Clients work last to first."""

    def deliver(self, call: Call, messages: _Messages) -> Iterator[tuple[int, Message]]:
        yield from reversed(list(super().deliver(call, reversed(list(messages)))))


class _Forgetful(_Plain):
    """Every visit meets newly set-up callbacks, as in a process that has just started."""

    def __init__(self, local: InProcessLink, server_halves: list[Callback], observe: Callable[[], None]) -> None:
        super().__init__(local, server_halves, observe)
        self._fresh = [self._copy(vars(callback)) for callback in local.worker.resident.callbacks]

    def _visit(self, call: Call, site_id: int, message: Message) -> Message:
        for callback, fresh in zip(self._local.worker.resident.callbacks, self._fresh, strict=True):
            callback.__dict__ = self._copy(fresh)
        return super()._visit(call, site_id, message)

    def _copy(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """References to the resident model, taken in ``setup``, stay references to it."""
        return copy.deepcopy(attributes, parts_of(self._local.worker.resident.model))


class _OneObject(_Plain):
    """Each half can see what the other has stored on ``self`` since ``setup``."""

    def __init__(self, local: InProcessLink, server_halves: list[Callback], observe: Callable[[], None]) -> None:
        super().__init__(local, server_halves, observe)
        self._pairs = list(zip(local.worker.resident.callbacks, server_halves, strict=True))

    def _visit(self, call: Call, site_id: int, message: Message) -> Message:
        if call.round > 0:  # both halves are set up
            for client_half, server_half in self._pairs:
                layers = {name: value for name, value in vars(client_half).items() if _is_part_of_a_model(value)}
                vars(client_half).update(vars(server_half), **layers)
        reply = super()._visit(call, site_id, message)
        for client_half, server_half in self._pairs if call.round > 0 else ():
            vars(server_half).update({n: v for n, v in vars(client_half).items() if not _is_part_of_a_model(v)})
        return reply


def _known_entropy(client: Client, count: int) -> bytes:
    """Secret draws must repeat here, or no two runs could be compared."""
    return hashlib.shake_128(repr((client.round, client.exchange, client.id)).encode()).digest(count)


def _is_part_of_a_model(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_is_part_of_a_model, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.nn.Module | torch.nn.Parameter)


def _through_bytes(message: Message) -> Message:
    copies = {}
    for kind, tensors in message.items():
        loaded = safetensors.torch.load(safetensors.torch.save({n: t.cpu().contiguous() for n, t in tensors.items()}))
        copies[kind] = {name: loaded[name] for name in tensors}
    return copies


def _difference(expected: dict[str, Any], trial: Callable[[], dict[str, Any]]) -> str | None:
    try:
        found = trial()
    except Exception as error:
        return f"it raised {error!r}"
    return next((f"{name} differs" for name in expected if found.get(name) != expected[name]), None)


def _freeze(value: Any) -> Any:
    """A copy of a value's contents that compares exactly. Other objects count by identity."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, Mapping):
        return {key: _freeze(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_freeze(item) for item in value]
    return repr(value) if isinstance(value, int | float | str | set) else id(value)


def _static_state(callbacks: Iterable[Callback]) -> dict[str, Any]:
    """The class attributes of these callbacks, and the module globals that their methods name."""
    state: dict[str, Any] = {}
    for owner in {cls for callback in callbacks for cls in type(callback).__mro__[:-1]}:
        for name, value in vars(owner).items():
            if isinstance(value, FunctionType):
                scope = value.__globals__
                state |= {used: _freeze(scope[used]) for used in names_in(value.__code__) if used in scope}
            elif not name.startswith("__"):
                state[f"{owner.__name__}.{name}"] = _freeze(value)
    return state
