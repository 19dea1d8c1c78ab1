"""Seconds a round and peak memory, with and without a secure sum, on one thread. All sites share the process.

python benchmarks/secure.py
"""

import resource
import statistics
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn
from workloads import make, run_fedcv

from callbacks import SecureSum
from fedcv.video.models.transformer import VideoTransformer

CASES = ((64, 20), (84, 20), (84, 10), (84, 40))
"""Widths and numbers of sites. The first is the Transformer workload, and a width of 84 has a million parameters."""


def measure(width: int, sites: int, secure: bool) -> tuple[int, float, float]:
    """The parameters, the median seconds a round after the first, and the process's peak in MB."""
    torch.set_num_threads(1)
    workload = make("transformer", sites)
    workload.network = nn.Sequential(VideoTransformer(8, 48, width=width, depth=12, heads=4), nn.Linear(width, 10))
    # Stacked clients would hide what the server holds, so memory is read after rounds without them.
    run_fedcv(workload, 2, callbacks=[SecureSum()] * secure, stack_clients=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    seconds, network = run_fedcv(workload, 5, callbacks=[SecureSum()] * secure)
    return sum(parameter.numel() for parameter in network.parameters()), statistics.median(seconds[1:]), peak


def main() -> None:
    print("| Parameters | Sites | Plain, s | Secure, s | Plain, MB | Secure, MB |\n|---|---|---|---|---|---|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for width, sites in CASES:
            (count, *plain), (_, *secure) = (pool.submit(measure, width, sites, way).result() for way in (False, True))
            cells = f"{plain[0]:.2f} | {secure[0]:.2f} | {plain[1]:.0f} | {secure[1]:.0f}"
            print(f"| {count:,} | {sites} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
