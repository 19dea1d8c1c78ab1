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

from callbacks import Scaffold


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(workload: str, clients: int | None, rounds: int, scaffold: bool = False, options: Any = None) -> None:
    callbacks = [Scaffold()] if scaffold else []
    seconds, _ = run_fedcv(make(workload, clients), rounds, callbacks=callbacks, state_memory_mb=0, **options or {})
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(json.dumps({"seconds": seconds[1:], "peak": peak_mb()}))


def case(*arguments: Any) -> dict[str, Any]:
    command, environment = [sys.executable, __file__, json.dumps(arguments)], {**os.environ, "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def row(title: str, *runs: dict[str, Any]) -> None:
    best, peak = min(min(run["seconds"]) for run in runs), max(run["peak"] for run in runs)
    print(f"| {title} | {best:.3f} | {median(*runs):.3f} | {peak:.0f} |", flush=True)


def median(*runs: dict[str, Any]) -> float:
    return statistics.median(seconds for run in runs for seconds in run["seconds"])


def clients() -> None:
    for method, scaffold in (("FedAvg", False), ("SCAFFOLD, state on disk", True)):
        for count in (100, 1000):
            row(f"Small, {method}, {count:,} clients", case("small", count, 8, scaffold))
    row("Small, FedAvg, 100 clients, 200 rounds in place of 8", case("small", 100, 200))


def processes() -> None:
    """In turns, so that a busy moment slows both alike."""
    runs = [case("transformer", None, 12, False, {"devices": devices}) for _ in range(3) for devices in (1, 2)]
    one, two = runs[::2], runs[1::2]
    row("Transformer, one process", *one)
    row(f"Transformer, two processes: {median(*one) / median(*two):.2f} times as fast", *two)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        measure(*json.loads(sys.argv[1]))
    else:
        print("| Case | Best seconds | Median seconds | Peak MB |\n|---|---|---|---|")
        for part in sys.argv[1:] or ("clients", "processes"):
            {"clients": clients, "processes": processes}[part]()
