"""Seconds a round for pfl, a bare PyTorch loop and fedcv, on one thread. It fails unless all reach the same weights.

pip install -e '.[benchmarks]'
python benchmarks/speed.py small transformer
python benchmarks/speed.py --device cuda small transformer paper
"""

import argparse
import gc
import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from bare import run_bare
from rival import run_pfl
from torch import Tensor, nn
from workloads import NAMES, Workload, make, run_fedcv

from fedcv.system.allocator import keep_freed_memory

Run = Callable[[Workload, int, str, str], tuple[list[float], nn.Module]]
TOLERANCES = {"32-true": 1e-3, "bf16-mixed": 0.2}
"""The distance from the first simulator's weights, over the distance that those have moved."""


def settings(workload: Workload, device: str, compiled: bool) -> dict[str, dict[str, Run]]:
    """The ways to run each simulator. pfl and the bare loop are given their fastest, and fedcv only its default."""
    clients = len(workload.clients)
    stacks = [clients] if device == "cuda" else [clients, clients // 2, clients // 4]
    pfl: dict[str, Run] = {"default": run_pfl, "fused SGD": partial(run_pfl, fused=True)}
    if compiled:
        pfl["fused SGD, compiled"] = partial(run_pfl, fused=True, compiled=True)
    bare: dict[str, Run] = {f"stacks of {size}": partial(run_bare, stack=size) for size in stacks}
    return {"pfl": pfl, "bare": bare, "fedcv": {"default": run_fedcv}}


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    workload, on_gpu = make(name), options.device == "cuda"
    ways = settings(workload, options.device, options.compile_pfl)
    if options.without_pfl:
        del ways["pfl"]
    found: dict[tuple[str, str], dict[str, Any]] = {}
    turns = [(who, setting) for who in ways for setting in ways[who]]
    for _ in range(options.repeats):  # in turns, so that a busy moment slows all alike
        for who, setting in turns:
            print(f"{name}: {who}, {setting}", file=sys.stderr, flush=True)
            gc.collect()
            if on_gpu:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            seconds, network = ways[who][setting](workload, options.rounds, options.device, options.precision)
            entry = found.setdefault((who, setting), {"seconds": [], "first_round": seconds[0]})
            entry["seconds"] += seconds[1:]  # the first round warms up, and pfl evaluates in it
            entry["weights"] = _flat(network)
            entry["peak_mb"] = round(torch.cuda.max_memory_allocated() / 1e6) if on_gpu else None
            del network
    reference = found[turns[0]]["weights"]
    for (who, setting), entry in found.items():
        entry["distance"] = float((entry["weights"] - reference).norm() / (reference - _flat(workload.network)).norm())
        if not entry["distance"] < TOLERANCES[options.precision]:
            raise SystemExit(
                f"{name}: {who} ({setting}) and {turns[0][0]} reached different weights: {entry['distance']:.1e}."
            )
    medians = {key: statistics.median(entry["seconds"]) for key, entry in found.items()}
    best = {who: min(((who, setting) for setting in ways[who]), key=medians.__getitem__) for who in ways}
    return {
        **{who: medians[key] for who, key in best.items()},
        **{n: {who: found[key][n] for who, key in best.items()} for n in ("first_round", "peak_mb", "distance")},
        "settings": {who: {setting: medians[who, setting] for setting in ways[who]} for who in ways},
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "precision": options.precision,
    }


def _flat(network: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().cpu().flatten() for parameter in network.parameters()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"Any of {', '.join(NAMES)}. By default, paper only on a GPU.")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", default="32-true", choices=list(TOLERANCES))
    parser.add_argument("--rounds", type=int, default=4, help="In each run. The first is reported apart.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--compile_pfl", action="store_true", help="Also try pfl with torch.compile.")
    parser.add_argument("--without_pfl", action="store_true", help="Hold fedcv to the bare loop alone.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object, with median seconds a round.")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(NAMES):
        parser.error(f"there is no workload {min(unknown)}")
    if options.rounds < 2 or options.repeats < 1:
        parser.error("it takes at least two rounds and one repeat")
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: PyTorch finds no CUDA device.", file=sys.stderr)
        return
    torch.set_num_threads(1)
    keep_freed_memory()  # fedcv would, so all get it
    names = options.workloads or (NAMES if options.device == "cuda" else NAMES[:2])
    results = {name: measure(name, options) for name in names}
    if options.json:
        print(json.dumps(results))
        return
    print("| Workload | Simulator | Seconds a round | Over the bare loop's | First round | Peak MB | Weights apart |")
    print("|---|---|---|---|---|---|---|")
    for name, result in results.items():
        for who in result["settings"]:
            times = f"{result[who]:.4f} | {result[who] / result['bare']:.2f} | {result['first_round'][who]:.2f}"
            print(f"| {name} | {who} | {times} | {result['peak_mb'][who] or ''} | {result['distance'][who]:.0e} |")


if __name__ == "__main__":
    main()
