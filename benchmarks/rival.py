"""The workloads in pfl, with its data already on the device and no evaluation after the first round."""

import copy
import os
import time
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from workloads import RATE, Workload


def run_pfl(
    workload: Workload,
    rounds: int,
    device: str,
    precision: str = "32-true",
    fused: bool = False,
    compiled: bool = False,
) -> tuple[list[float], nn.Module]:
    """Each round's seconds, and the trained network."""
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
            self.network = copy.deepcopy(workload.network).to(device)
            if compiled:  # pfl's use_torch_compile wraps forward, which its training never calls
                self.network.compile()

        def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(self.network(inputs), labels)

        def metrics(self, inputs: Tensor, labels: Tensor) -> dict[str, Any]:
            return {"samples": Weighted(len(labels), 1)}

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Any]:
            torch.get_device_module(device).synchronize()
            times.append(time.perf_counter())
            return False, Metrics()

    network = Network()
    users = [Dataset([part.to(device) for part in data], str(i)) for i, data in enumerate(workload.clients)]
    data = FederatedDataset(users.__getitem__, get_user_sampler("minimize_reuse", list(range(len(users)))))
    optimizer = partial(torch.optim.SGD, fused=fused or None)
    amp = torch.bfloat16 if precision == "bf16-mixed" else None
    model = PyTorchModel(network, optimizer, optimizer(network.parameters(), lr=1.0), amp_dtype=amp)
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
