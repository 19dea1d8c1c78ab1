"""Seconds a round for fedcv, pfl and a plain loop, on one thread. It fails unless all reach the same weights.

pip install -e '.[benchmarks]'
python benchmarks/speed.py
"""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from workloads import RATE, Workload, make, run_fedcv

ROUNDS, REPEATS, TOLERANCE = 4, 3, 1e-4
Result = tuple[list[float], nn.Module]


def run_plain(workload: Workload, rounds: int, device: str) -> Result:
    shared, local = (copy.deepcopy(workload.network).to(device) for _ in range(2))
    seconds, samples = [], sum(len(labels) for _, labels in workload.clients)
    for _ in range(rounds):
        started, sums = time.perf_counter(), [torch.zeros_like(p) for p in shared.parameters()]
        for inputs, labels in workload.clients:
            local.load_state_dict(shared.state_dict())
            optimizer = torch.optim.SGD(local.parameters(), lr=RATE)
            for x, y in zip(inputs.split(workload.batch_size), labels.split(workload.batch_size), strict=True):
                optimizer.zero_grad()
                F.cross_entropy(local(x.to(device)), y.to(device)).backward()
                optimizer.step()
            for total, parameter in zip(sums, local.parameters(), strict=True):
                total.add_(parameter.detach(), alpha=len(labels) / samples)
        for total, parameter in zip(sums, shared.parameters(), strict=True):
            parameter.detach().copy_(total)
        sums[0].sum().item()  # waits for a GPU
        seconds.append(time.perf_counter() - started)
    return seconds, shared


def run_pfl(workload: Workload, rounds: int, device: str) -> Result:
    os.environ["PFL_PYTORCH_DEVICE"] = device
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics, Weighted
    from pfl.model.pytorch import PyTorchModel

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = copy.deepcopy(workload.network)

        def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(self.network(inputs), labels)

        def metrics(self, inputs: Tensor, labels: Tensor) -> dict[str, Any]:
            return {"samples": Weighted(len(labels), 1)}

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Any]:
            next(network.parameters()).sum().item()  # waits for a GPU
            times.append(time.perf_counter())
            return False, Metrics()

    network, users = Network(), [Dataset(data, str(number)) for number, data in enumerate(workload.clients)]
    data = FederatedDataset(users.__getitem__, get_user_sampler("minimize_reuse", list(range(len(users)))))
    model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0))
    times = [time.perf_counter()]
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, evaluation_frequency=10**9, train_cohort_size=len(users), val_cohort_size=0),
        SimulatedBackend(data, None, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=RATE, local_batch_size=workload.batch_size),
        NNEvalHyperParams(local_batch_size=None),
        [Clock()],
        send_metrics_to_platform=False,
    )
    return [end - start for start, end in pairwise(times)], network.network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    torch.set_num_threads(1)
    contenders: dict[str, Callable[[Workload, int, str], Result]] = {
        "pfl": run_pfl,
        "Plain loop": run_plain,
        "fedcv, one client at a time": partial(run_fedcv, stack_clients=1),
        "fedcv": run_fedcv,
    }
    print("| Workload | Simulator | Best seconds | Median seconds | pfl's best over this | Largest difference |")
    print("|---|---|---|---|---|---|")
    for name in ("small", "transformer"):
        workload, weights = make(name), {}
        seconds: dict[str, list[float]] = {who: [] for who in contenders}
        for _ in range(REPEATS):  # in turns, so that a busy moment slows all alike
            for who, run in contenders.items():
                times, network = run(workload, ROUNDS, device)
                seconds[who] += times[1:]  # the first round warms up, and pfl evaluates in it
                weights[who] = nn.utils.parameters_to_vector(network.parameters()).detach().cpu()
        for who, times in seconds.items():
            gap, ratio = float((weights[who] - weights["pfl"]).abs().max()), min(seconds["pfl"]) / min(times)
            print(f"| {name} | {who} | {min(times):.3f} | {statistics.median(times):.3f} | {ratio:.2f} | {gap:.0e} |")
            if not gap < TOLERANCE:
                raise SystemExit(f"{who} and pfl reached different weights.")


if __name__ == "__main__":
    main()
