"""The synthetic workloads of the speed benchmarks: FedAvg with SGD for one local epoch, without scoring."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import fedcv
from fedcv.video.models.transformer import VideoTransformer

RATE = 0.05
NAMES = ("small", "transformer", "paper")


@dataclass
class Workload:
    network: nn.Module
    clients: list[tuple[Tensor, Tensor]]
    batch_size: int


def make(name: str, clients: int | None = None) -> Workload:
    torch.manual_seed(0)
    if name == "small":
        network = nn.Sequential(nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, 10))
        count, shape, batch_size = 100, (50, 96), 10
    elif name == "transformer":
        network = nn.Sequential(VideoTransformer(8, 48, width=64, depth=12, heads=4), nn.Linear(64, 10))
        count, shape, batch_size = 20, (24, 8, 48), 8
    else:
        network = nn.Sequential(VideoTransformer(8, 120, width=512, depth=12, heads=8), nn.Linear(512, 10))
        count, shape, batch_size = 20, (320, 8, 120), 32
    data = [(torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(clients or count)]
    return Workload(network, data, batch_size)


class Classifier(LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(network)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=RATE)


class Sites(fedcv.FederatedDataModule):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self._clients, self._batch_size = workload.clients, workload.batch_size

    def sites(self) -> list[fedcv.Site]:
        return [
            fedcv.Site(f"client {number}", DataLoader(TensorDataset(*data), self._batch_size), len(data[0]))
            for number, data in enumerate(self._clients)
        ]


def run_fedcv(
    workload: Workload, rounds: int, device: str = "cpu", precision: str = "32-true", **options: Any
) -> tuple[list[float], nn.Module]:
    """Each round's seconds, and the trained network."""
    model = Classifier(workload.network)
    options = {"wire": "fp32", "precision": precision, "enable_progress_bar": False, **options}
    trainer = fedcv.Trainer(rounds=rounds, accelerator=device, **options)
    trainer.fit(model, Sites(workload))
    return [row["seconds"] for row in trainer.history], model.network
