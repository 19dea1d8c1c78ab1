"""Server optimisers: FedOpt (Reddi et al., ICLR 2021) and FedAvgM (Hsu, Qi and Brown, 2019).

Δ is the clients' weighted mean change. Buffers never pass through these, and a tensor's moments rest while it is gated.
"""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv import Callback, Server, Stage, Tensors
from fedcv.errors import require_positive, require_rate


class ServerOptimizer(Callback):
    """Turns Δ into the step that the global model takes. Moments start at 0."""

    saved = ("first", "second")
    single_replies = ()
    any_device = True
    order = Stage.SERVER_OPTIMIZER  # after any callback that changes how Δ is formed

    def conflict(self, other: Callback) -> str | None:
        return "the server has one optimiser" if isinstance(other, ServerOptimizer) else None

    def setup(self, model: LightningModule) -> None:
        self.first: Tensors = {}
        self.second: Tensors = {}

    def on_server_update(self, server: Server, update: Tensors) -> None:
        for name, change in update.items():
            if change.is_complex():  # its two parts adapt apart, as under PyTorch's optimisers
                update[name] = torch.view_as_complex(self._step(name, torch.view_as_real(change)))
            else:
                update[name] = self._step(name, change)

    def _step(self, name: str, change: Tensor) -> Tensor:
        raise NotImplementedError


class FedAvgM(ServerOptimizer):
    """u = β u + Δ, and x += η u. With no momentum and a rate of 1 it is FedAvg.

    Args:
        lr: The server's rate η.
        momentum: β.
    """

    def __init__(self, lr: float = 1.0, momentum: float = 0.9) -> None:
        require_positive("FedAvgM", lr=lr)
        require_rate("FedAvgM", momentum=momentum)
        self.lr, self.momentum = lr, momentum

    def _step(self, name: str, change: Tensor) -> Tensor:
        self.first[name] = self.momentum * self.first.get(name, 0) + change
        return self.lr * self.first[name]


class FedAdam(ServerOptimizer):
    """m = β₁ m + (1 − β₁) Δ, v = β₂ v + (1 − β₂) Δ², and x += η m / (√v + τ). As published, with no bias correction.

    Args:
        lr: The server's rate η.
        beta1: The decay of m.
        beta2: The decay of v.
        epsilon: τ. The smaller it is, the more the step adapts.
    """

    def __init__(self, lr: float = 0.01, beta1: float = 0.9, beta2: float = 0.99, epsilon: float = 1e-3) -> None:
        require_positive(type(self).__name__, lr=lr, epsilon=epsilon)
        require_rate(type(self).__name__, beta1=beta1, beta2=beta2)
        self.lr, self.beta1, self.beta2, self.epsilon = lr, beta1, beta2, epsilon

    def _step(self, name: str, change: Tensor) -> Tensor:
        self.first[name] = self.beta1 * self.first.get(name, 0) + (1 - self.beta1) * change
        self.second[name] = self._second_moment(self.second.get(name, torch.zeros(())), change.square())
        return self.lr * self.first[name] / (self.second[name].sqrt() + self.epsilon)

    def _second_moment(self, old: Tensor, square: Tensor) -> Tensor:
        return self.beta2 * old + (1 - self.beta2) * square


class FedYogi(FedAdam):
    """FedAdam with v −= (1 − β₂) Δ² sign(v − Δ²)."""

    def _second_moment(self, old: Tensor, square: Tensor) -> Tensor:
        return old - (1 - self.beta2) * square * (old - square).sign()


class FedAdagrad(FedAdam):
    """v += Δ², and x += η Δ / (√v + τ).

    Args:
        lr: The server's rate η.
        epsilon: τ.
    """

    def __init__(self, lr: float = 0.01, epsilon: float = 1e-3) -> None:
        super().__init__(lr, beta1=0.0, epsilon=epsilon)

    def _second_moment(self, old: Tensor, square: Tensor) -> Tensor:
        return old + square
