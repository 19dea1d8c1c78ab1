"""Choosing a device, and all that fedcv asks of CUDA itself: its memory, its generator, and graphs."""

import gc
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fedcv.errors import FedCVError

STACK_SHARE, STATE_SHARE, DATA_SHARE, GRAPH_SHARE = 1 / 2, 1 / 8, 1 / 8, 1 / 16
"""The most of a GPU's memory that stacked clients, clients' kept state, data and graphs' gradients may take."""
_MULTIPLIERS: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def choose_device(name: str, option: str) -> torch.device:
    """The device that an option names. auto is CUDA if there is one, or else the CPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, NotImplementedError) as error:
        raise FedCVError(f"{option} {name} cannot be used here: {str(error).splitlines()[0]}") from error


@contextmanager
def refusing_fp64_on_mps() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        if "MPS" not in str(error) or "float64" not in str(error):
            raise
        raise FedCVError("This run computes in FP64, which MPS lacks. Set trainer.accelerator to cpu.") from error


def fastest_precision(device: torch.device) -> Literal["32-true", "bf16-mixed"]:
    """BF16 where the hardware multiplies in it. Elsewhere it is emulated, and slower than FP32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if native else "32-true"


def rounds_products() -> bool:
    """Whether the user has let PyTorch multiply FP32 matrices in TF32 or BF16."""
    return any(backend.fp32_precision in ("tf32", "bf16") for backend in _MULTIPLIERS)


@contextmanager
def exact_products() -> Iterator[None]:
    """Inside, FP32 matrices are multiplied in FP32, whatever the user has chosen for training."""
    if not rounds_products():
        yield
        return
    chosen, overall = [backend.fp32_precision for backend in _MULTIPLIERS], "highest"
    with suppress(RuntimeError):  # which PyTorch raises if the choice was made for one backend
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(_MULTIPLIERS, chosen, strict=True):
            backend.fp32_precision = precision


def free_memory(device: torch.device) -> None:
    """Give a GPU back what nothing uses. Its allocator keeps that in blocks, which may not suit the next attempt."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def memory_of(device: torch.device) -> int:
    """The bytes that a CUDA device has, or 0 for any other. What is free now would differ from run to run."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


@cache
def memory_limit(device: torch.device) -> float:
    """The most bytes that tensors can have there: on a Linux host, its memory and swap, or its container's share."""
    limits = [memory_of(device) or math.inf]
    if device.type == "cpu":
        with suppress(OSError):
            sizes = re.findall(r"(?:Mem|Swap)Total: *(\d+)", Path("/proc/meminfo").read_text())
            limits.append(1024 * sum(map(int, sizes)))
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def cuda_generator(device: torch.device) -> torch.Generator:
    torch.cuda.init()
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


class Recording(NamedTuple):
    """A function's results, if it has run; and a way to get them again, or else the reason why there is none."""

    results: list[Tensor] | None
    replay: Callable[[list[Tensor]], list[Tensor]] | None
    obstacle: str | None


class GraphPool:
    """CUDA graphs that share their working memory. So one's results must be used before another is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._graphs: list[Any] = []

    def record(self, function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]) -> Recording:
        """Record a function's kernels, and run them. Each replay fills the same results anew.

        If it cannot be recorded, as when it waits for the device, nothing has run.
        """
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
        kept = [argument.clone() for argument in arguments]
        self._graphs.append(graph)  # the pool ends with its last graph, even one that failed
        mode, collects = torch.cuda.get_sync_debug_mode(), gc.isenabled()
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(stream), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    gc.disable()  # collecting an older graph would end the capture
                    torch.cuda.set_sync_debug_mode("error")  # refused by PyTorch, a wait does not spoil the stream
                    results = function(kept)
                finally:
                    torch.cuda.set_sync_debug_mode(mode)
                    if collects:
                        gc.enable()
                    graph.capture_end()
        except RuntimeError as error:
            return Recording(None, None, f"PyTorch says: {str(error).splitlines()[0]}")

        def replay(given: list[Tensor]) -> list[Tensor]:
            for place, argument in zip(kept, given, strict=True):
                place.copy_(argument)
            graph.replay()
            return results

        return Recording(replay(arguments), replay, None)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS takes a workspace for each stream and thread at its first use, which must not be in a graph's pool."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream), torch.enable_grad():
        square = torch.ones(16, 16, device=device, requires_grad=True)
        (square[0].addmm(square, square) @ square).sum().backward()
    return stream
