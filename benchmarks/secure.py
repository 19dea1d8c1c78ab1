"""What a secure sum costs, in CPU seconds on one thread. All sites share the process.

python benchmarks/secure.py                # a round of FedAvg, and peak memory
python benchmarks/secure.py DATA/nixmas    # ridge with 6 to 60 clients, beside the time that its masks alone take
"""

import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fitting import fit
from torch import nn
from workloads import make, run_fedcv

from callbacks import SecureSum
from fedcv.privacy.primitives import KeyPair, add_masks
from fedcv.privacy.rings import Wide
from fedcv.video.models.transformer import VideoTransformer

CASES = ((64, 20), (84, 20), (84, 10), (84, 40))
"""Widths and numbers of sites. The first is the Transformer workload, and a width of 84 has a million parameters."""
CLIENTS = (6, 15, 30, 60)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started, result = time.process_time(), work()
    return time.process_time() - started, result


def measure(width: int, sites: int, secure: bool) -> tuple[int, float, float]:
    """The parameters, the seconds a round, and the process's peak in MB."""
    torch.set_num_threads(1)
    workload = make("transformer", sites)
    workload.network = nn.Sequential(VideoTransformer(8, 48, width=width, depth=12, heads=4), nn.Linear(width, 10))
    # Stacked clients would hide what the server holds, so memory is read after a round without them.
    run_fedcv(workload, 1, callbacks=[SecureSum()] * secure, stack_clients=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    seconds, (_, network) = timed(partial(run_fedcv, workload, 3, callbacks=[SecureSum()] * secure))
    return sum(parameter.numel() for parameter in network.parameters()), seconds / 3, peak


def training() -> None:
    print("| Parameters | Sites | Plain, s | Secure, s | Plain, MB | Secure, MB |\n|---|---|---|---|---|---|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for width, sites in CASES:
            (count, *plain), (_, *secure) = (pool.submit(measure, width, sites, way).result() for way in (False, True))
            cells = f"{plain[0]:.2f} | {secure[0]:.2f} | {plain[1]:.0f} | {secure[1]:.0f}"
            print(f"| {count:,} | {sites} | {cells} |", flush=True)


def masks_alone(clients: int, uploaded: int, rounds: int) -> None:
    """The work that the protocol asks of one client: for each other, a key a round, and a mask for every byte."""
    pair, others = KeyPair(bytes(16)), [KeyPair(number.to_bytes(16)).public for number in range(1, clients)]
    for _ in range(rounds):
        keys = {pair.agree(other, "mask"): number % 2 == 0 for number, other in enumerate(others)}
    add_masks([(Wide(), np.zeros((uploaded // 16, 2), np.uint64))], keys)


def ridge(data: Path) -> None:
    torch.set_num_threads(1)
    words = "--config nixmas --config method/ridge --data.num_clients"
    fit(f"{words} {CLIENTS[0]} --config method/secure_sum", data)  # it fills the cache, and imports what is needed
    print("| Clients | Plain, s | Secure, s | More for each client, ms | Its masks alone, ms |\n|---|---|---|---|---|")
    for clients in CLIENTS:
        plain, _ = timed(partial(fit, f"{words} {clients}", data))
        secure, summary = timed(partial(fit, f"{words} {clients} --config method/secure_sum", data))
        uploaded = int(sum(size for kind, size in summary["bytes_by_kind"].items() if kind.startswith("up/")))
        needed, _ = timed(partial(masks_alone, clients, uploaded, summary["rounds"]))
        each = f"{1e3 * (secure - plain) / clients:.0f} | {1e3 * needed:.0f}"
        print(f"| {clients} | {plain:.1f} | {secure:.1f} | {each} |", flush=True)


if __name__ == "__main__":
    ridge(Path(sys.argv[1])) if sys.argv[1:] else training()
