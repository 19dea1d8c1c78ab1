"""How time and memory grow with clients, rounds and processes. Each case runs by itself, on one thread a process.

python benchmarks/scaling.py
python benchmarks/scaling.py processes    # only one process against two
"""

import json
import os
import resource
import statistics
import subprocess
import sys
from typing import Any

from workloads import make, run_fedcv

import fedcv
from callbacks import Scaffold


class Memory(fedcv.Callback):
    """Notes the peak so far, in MB, after each round."""

    def __init__(self) -> None:
        self.peaks: list[float] = []

    def on_round_end(self, server: fedcv.Server) -> None:
        unit = 1 if sys.platform == "darwin" else 1024
        self.peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6)


def measure(workload: str, clients: int | None, rounds: int, scaffold: bool = False, options: Any = None) -> None:
    callbacks = [memory := Memory(), *([Scaffold()] if scaffold else [])]
    seconds, _ = run_fedcv(make(workload, clients), rounds, callbacks=callbacks, state_memory_mb=0, **options or {})
    if memory.peaks:  # only the first process has the server
        print(json.dumps({"best": min(seconds[1:]), "median": statistics.median(seconds[1:]), "peaks": memory.peaks}))


def case(*arguments: Any) -> dict[str, Any]:
    command, environment = [sys.executable, __file__, json.dumps(arguments)], {**os.environ, "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def row(title: str, found: dict[str, Any], peak: str = "") -> None:
    peak = peak or f"{found['peaks'][-1]:.0f}"
    print(f"| {title} | {found['best']:.3f} | {found['median']:.3f} | {peak} |", flush=True)


def clients() -> None:
    for method, scaffold in (("FedAvg", False), ("SCAFFOLD, state on disk", True)):
        for count in (100, 1000):
            row(f"Small, {method}, {count:,} clients", case("small", count, 8, scaffold))
    found = case("small", 100, 200)
    row("Small, FedAvg, 200 rounds", found, f"{found['peaks'][9]:.0f} at round 10, {found['peaks'][-1]:.0f} at 200")


def processes() -> None:
    one, two = (case("transformer", None, 12, False, {"devices": devices}) for devices in (1, 2))
    row("Transformer, one process", one)
    row(f"Transformer, two processes: {one['median'] / two['median']:.2f} times as fast", two)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        measure(*json.loads(sys.argv[1]))
    else:
        print("| Case | Best seconds | Median seconds | Peak MB |\n|---|---|---|---|")
        for part in sys.argv[1:] or ("clients", "processes"):
            {"clients": clients, "processes": processes}[part]()
