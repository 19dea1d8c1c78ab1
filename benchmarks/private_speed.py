"""Seconds a round of DP-SGD in fedcv and in Opacus, on the Transformer workload and one thread.

    pip install -e '.[benchmarks,privacy]'
    python benchmarks/private_speed.py

It fails unless both give the same sum of clipped gradients for a client's samples. Opacus draws its noise from
PyTorch's generator, which is not secure, and runs in a plain loop over the clients.
"""

import argparse
import copy
import statistics
import time
import warnings
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from workloads import RATE, Workload, make, run_fedcv

import fedcv
from callbacks import SampleDP
from fedcv.system.allocator import keep_freed_memory

CLIP, MODES = 1.0, ("hooks", "ghost")


class Positions(nn.Module):
    """Opacus takes a module's own parameter from a second pass through all of it, so this one gets a layer."""

    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.table = nn.Embedding.from_pretrained(transformer.positions.detach().clone(), freeze=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table(torch.arange(x.shape[1]).repeat(len(x), 1))


class ForOpacus(nn.Module):
    """The workload's network, with every parameter in a layer for which Opacus has a rule."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        transformer, head = copy.deepcopy(network)
        self.layers = nn.Sequential(Positions(transformer), *transformer.blocks, transformer.norm)
        self.embedding, self.head = transformer.embedding, head

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(F.layer_norm(x, x.shape[1:], eps=1e-10))).mean(1))

    def in_order(self) -> list[Tensor]:
        positions, *others = self.layers.parameters()
        return [positions, *self.embedding.parameters(), *others, *self.head.parameters()]


class Opacus:
    def __init__(self, workload: Workload, mode: str, noise: float, batch_size: int) -> None:
        from opacus import PrivacyEngine

        self.network, self._clients, self._size = ForOpacus(workload.network), workload.clients, batch_size
        self._module, self._optimizer, *rest = PrivacyEngine().make_private(
            module=self.network,
            optimizer=torch.optim.SGD(self.network.parameters(), RATE),
            data_loader=torch.utils.data.DataLoader(range(len(workload.clients[0][0])), batch_size),
            noise_multiplier=noise,
            max_grad_norm=CLIP,
            grad_sample_mode=mode,
            poisson_sampling=False,
        )
        self._loss = rest[0] if mode == "ghost" else F.cross_entropy

    def step(self, inputs: Tensor, labels: Tensor) -> None:
        self._optimizer.zero_grad()
        self._loss(self._module(inputs), labels).backward()
        self._optimizer.step()

    def round(self) -> None:
        own = [parameter.detach() for parameter in self.network.parameters()]
        start, mean = [tensor.clone() for tensor in own], [torch.zeros_like(tensor) for tensor in own]
        for inputs, labels in self._clients:
            torch._foreach_copy_(own, start)
            for _ in range(len(inputs) // self._size):
                if (chosen := torch.rand(len(inputs)) < self._size / len(inputs)).any():
                    self.step(inputs[chosen], labels[chosen])
            torch._foreach_add_(mean, own, alpha=1 / len(self._clients))
        torch._foreach_copy_(own, mean)


class Clock(fedcv.Callback):
    def __init__(self) -> None:
        self.times = [time.process_time()]

    def on_round_end(self, server: fedcv.Server) -> None:
        self.times.append(time.process_time())


class WithoutNoise(fedcv.Callback):
    def step_gradients(self, client: fedcv.Client) -> fedcv.Tensors:
        return client.clipped_gradients(range(client.site.samples), CLIP)


def distance(workload: Workload, mode: str) -> float:
    """Between the two sums of one client's clipped gradients, over their length. A step of rate 1 shows fedcv's."""
    alone = Workload(workload.network, workload.clients[:1], count := len(workload.clients[0][0]))
    theirs = Opacus(alone, mode, 0.0, count)
    theirs.step(*alone.clients[0])
    expected = torch.cat([parameter.grad.flatten() * count for parameter in theirs.network.in_order()])
    _, moved = run_fedcv(alone, 1, callbacks=[WithoutNoise()], lr_scale=1 / RATE)
    before, after = (nn.utils.parameters_to_vector(net.parameters()).detach() for net in (workload.network, moved))
    return float((before - after - expected).norm() / expected.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5, help="The first is reported apart.")
    rounds = parser.parse_args().rounds
    warnings.filterwarnings("ignore", "Secure RNG|Full backward hook")
    torch.set_num_threads(1)
    keep_freed_memory()
    workload = make("transformer")
    print("| | CPU seconds a round | First round | Clipped gradients from fedcv's |\n|---|---|---|---|")

    def row(name: str, times: list[float], apart: str = "") -> None:
        first, *seconds = (end - start for start, end in pairwise(times))
        print(f"| {name} | {statistics.median(seconds):.2f} | {first:.2f} | {apart} |", flush=True)

    for mode in MODES:
        if not (apart := distance(workload, mode)) < 1e-4:
            raise SystemExit(f"Opacus ({mode}) and fedcv clip to different gradients: {apart:.1e}.")
        opacus, times = Opacus(workload, mode, 1.0, workload.batch_size), [time.process_time()]
        for _ in range(rounds):
            opacus.round()
            times.append(time.process_time())
        row(f"Opacus, {mode}", times, f"{apart:.0e}")
    run_fedcv(workload, rounds, callbacks=[SampleDP(clip=CLIP), clock := Clock()])
    row("fedcv", clock.times)


if __name__ == "__main__":
    main()
