"""The processes of one run: how they pass trees of tensors to each other, and notice that one has gone.

Between processes, tensors pass through the CPU. So they travel by gloo, whichever backend Fabric has for the devices.
"""

import json
import os
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from torch import Tensor

from fedcv.errors import FedCVError
from fedcv.storage.tensors import from_outline, to_outline
from fedcv.system import console

_PATIENCE = timedelta(days=30)  # a process may rightly wait for hours, as in a phase that visits clients in turn
_SILENCE = timedelta(seconds=120)
_PULSE_SECONDS, _GRACE_SECONDS = 0.2, 3.0
_RUNNING, _FINISHED, _FAILED = range(3)
_RESUME = "Finished rounds are kept: resume with --ckpt_path last"


def launch(fabric: Fabric) -> None:
    """Start the other processes, or join them. Only the first one speaks to the user."""
    strategy: Any = fabric.strategy
    if not hasattr(strategy, "cluster_environment") or fabric._launched:
        return
    with _on_loopback(strategy):
        fabric.launch()
    # Fabric would kill every process, silently, when one of these fails. From here on Processes says why.
    getattr(strategy.launcher, "procs", []).clear()
    console.quiet = not fabric.is_global_zero


@contextmanager
def _on_loopback(strategy: Any) -> Iterator[None]:
    """PyTorch listens on every interface. A run that Fabric starts on one machine need not be open to the network."""
    environment = strategy.cluster_environment
    alone = isinstance(environment, LightningEnvironment) and strategy.num_nodes == 1 and sys.platform == "linux"
    store = None
    if alone and environment.main_address == "127.0.0.1" and not environment.creates_processes_externally:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        address = ("127.0.0.1", environment.main_port)
        listener = socket.create_server(address).detach()
        # While this store lives, PyTorch uses it for that port.
        store = dist.TCPStore(
            *address, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener
        )
    yield
    del store


class Processes:
    """This process's ties to the others, for one ``with``. If it ends in an error, the others stop too."""

    def __init__(self, fabric: Fabric) -> None:
        launch(fabric)
        self.rank, self.count, self.local_rank = fabric.global_rank, fabric.world_size, fabric.local_rank
        self._state, self._over = _RUNNING, threading.Event()

    def __enter__(self) -> "Processes":
        if self.count > 1:
            with self._reaching("Another process"):
                self._group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
                self._pulse: Any = dist.new_group(backend="gloo", timeout=_SILENCE)
            # Each client must believe itself alone. Else torchmetrics, for one, waits for the others' states.
            self._world, dist.group.WORLD = dist.group.WORLD, None
            self._watch = threading.Thread(target=self._keep_watch, name="fedcv-pulse", daemon=True)
            self._watch.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self.count > 1:
            self._state = _FAILED if failure else _FINISHED
            self._over.set()
            self._watch.join()
            dist.group.WORLD = self._world
            dist.destroy_process_group(self._group)
            dist.destroy_process_group(self._pulse)
            # This joins their threads. One that let go of a tensor while Python shuts down would abort the process.
            del self._group, self._pulse, self._world

    @contextmanager
    def first(self) -> Iterator[bool]:
        """Yield whether this is its machine's first process, and then wait for all."""
        yield self.local_rank == 0
        if self.count > 1:
            with self._reaching("Another process"):
                self._group.allreduce([torch.zeros(1)]).wait()

    def send(self, rank: int, tree: Any) -> None:
        """A tensor that is in the tree several times travels once, and those of one type as one flat buffer."""
        parts: dict[str, list[Tensor]] = defaultdict(list)
        keys: dict[int, tuple[str, int]] = {}

        def keep(tensor: Tensor) -> tuple[str, int]:
            if id(tensor) not in keys:
                keys[id(tensor)] = (kind := str(tensor.dtype).removeprefix("torch.")), len(parts[kind])
                parts[kind].append(tensor)
            return keys[id(tensor)]

        outline = to_outline(tree, keep)
        shapes = {kind: [tensor.shape for tensor in tensors] for kind, tensors in parts.items()}
        header = torch.frombuffer(bytearray(json.dumps([outline, shapes]).encode()), dtype=torch.uint8)
        flats = [torch.cat([t.reshape(-1).cpu() for t in tensors]).view(torch.uint8) for tensors in parts.values()]
        with self._reaching(f"Process {rank}"):
            for buffer in (torch.tensor([len(header)]), header, *flats):
                if len(buffer):
                    self._group.send([buffer], rank, 0).wait()

    def receive(self, rank: int) -> Any:
        def read(length: int, dtype: torch.dtype) -> Tensor:
            buffer = torch.empty(length, dtype=dtype)
            if length:
                with self._reaching(f"Process {rank}"):
                    self._group.recv([buffer.view(torch.uint8)], rank, 0).wait()
            return buffer

        outline, shapes = json.loads(read(int(read(1, torch.long)), torch.uint8).numpy().tobytes())
        parts = {}
        for kind, listed in shapes.items():
            sizes = [torch.Size(shape).numel() for shape in listed]
            pieces = read(sum(sizes), getattr(torch, kind)).split_with_sizes(sizes)
            parts[kind] = [piece.view(shape) for piece, shape in zip(pieces, listed, strict=True)]
        return from_outline(outline, lambda key: parts[key[0]][key[1]])

    @contextmanager
    def _reaching(self, whom: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise FedCVError(f"{whom} of this run has stopped, so process {self.rank} stops too. {_RESUME}.") from error

    def _keep_watch(self) -> None:
        """All processes exchange their states a few times a second, until all have finished or one has not."""
        trouble = ""
        while not trouble:
            states = torch.zeros(self.count)
            states[self.rank] = self._state
            try:
                self._pulse.allreduce([states]).wait()
            except RuntimeError:
                trouble = "Another process of this run has died, or cannot be reached"
                break
            if (states == _FINISHED).all():
                return
            if failed := (states == _FAILED).nonzero().flatten().tolist():
                trouble = f"Process {failed[0]} of this run has stopped"
            self._over.wait(_PULSE_SECONDS)
        # The main thread usually meets the loss itself. If it is busy or blocked, nothing else can end it.
        if not self._over.wait(_GRACE_SECONDS):
            print(f"error: {trouble}, so process {self.rank} stops too. {_RESUME}.", file=sys.stderr, flush=True)
            os._exit(1)
