"""The limit of the speed benchmark: the workloads as hand-stacked PyTorch, with no framework around them.

Nothing is metered, checked or logged, and the batches are cut once. On a GPU a whole round is one CUDA graph.
"""

import copy
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from workloads import RATE, Workload

Weights = dict[str, Tensor]
"""Each with the clients first. A matrix is [clients, inputs, outputs], so that its gradient needs no transposing."""


def linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    return torch.baddbmm(weights[f"{name}.bias"][:, None], x, weights[f"{name}.weight"])


def norm(weights: Weights, name: str, x: Tensor) -> Tensor:
    scale, shift = weights[f"{name}.weight"][:, None], weights[f"{name}.bias"][:, None]
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), scale)


def mlp(network: nn.Module, weights: Weights, x: Tensor) -> Tensor:
    return linear(weights, "2", linear(weights, "0", x).relu_())


def transformer(network: nn.Module, weights: Weights, x: Tensor) -> Tensor:
    clients, clips, tokens, _ = x.shape
    x = linear(weights, "0.embedding", F.layer_norm(x, x.shape[2:], eps=1e-10).flatten(1, 2))
    x = (x.unflatten(1, (clips, tokens)) + weights["0.positions"][:, None]).flatten(1, 2)
    for number, block in enumerate(network[0].blocks):
        name = f"0.blocks.{number}"
        mixed = linear(weights, f"{name}.qkv", norm(weights, f"{name}.attention_norm", x))
        query, key, value = mixed.view(clients * clips, tokens, 3, block.heads, -1).permute(2, 0, 3, 1, 4)
        attended = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value  # on 8 tokens, it beats fused kernels
        x = x + linear(weights, f"{name}.attention_out", attended.transpose(1, 2).reshape(x.shape))
        hidden = F.gelu(linear(weights, f"{name}.mlp_in", norm(weights, f"{name}.mlp_norm", x)))
        x = x + linear(weights, f"{name}.mlp_out", hidden)
    return linear(weights, "1", norm(weights, "0.norm", x).unflatten(1, (clips, tokens)).mean(2))


def run_bare(
    workload: Workload, rounds: int, device: str, precision: str = "32-true", stack: int | None = None
) -> tuple[list[float], nn.Module]:
    """Each round's seconds, and the trained network. ``stack`` clients train at once, or all."""
    network = copy.deepcopy(workload.network).to(device)
    forward = mlp if isinstance(network[0], nn.Linear) else transformer
    own = {name: parameter.detach() for name, parameter in network.named_parameters()}
    own |= {name: tensor.T for name, tensor in own.items() if name.endswith("weight") and tensor.ndim == 2}
    shared = {name: tensor.contiguous() for name, tensor in own.items()}
    inputs, labels = (torch.stack(part).to(device) for part in zip(*workload.clients, strict=True))
    stack = stack or len(inputs)
    stacks = [
        [
            (x.contiguous(), y.flatten())
            for x, y in zip(xs.split(workload.batch_size, 1), ys.split(workload.batch_size, 1), strict=True)
        ]
        for xs, ys in zip(inputs.split(stack), labels.split(stack), strict=True)
    ]
    weights = {name: tensor.new_empty(stack, *tensor.shape).requires_grad_() for name, tensor in shared.items()}
    leaves, sums = list(weights.values()), [torch.zeros_like(tensor) for tensor in shared.values()]

    def one_round() -> None:
        torch._foreach_zero_(sums)
        for batches in stacks:
            with torch.no_grad():
                torch._foreach_copy_(leaves, list(shared.values()))
            for x, y in batches:
                with torch.autocast(device, torch.bfloat16, precision == "bf16-mixed", cache_enabled=False):
                    loss = F.cross_entropy(forward(network, weights, x).flatten(0, 1), y) * stack
                gradients = torch.autograd.grad(loss, leaves)
                with torch.no_grad():
                    torch._foreach_add_(leaves, gradients, alpha=-RATE)
            torch._foreach_add_(sums, [leaf.detach().sum(0) for leaf in leaves], alpha=1 / len(inputs))
        torch._foreach_copy_(list(shared.values()), sums)

    seconds, run = [], one_round
    for number in range(rounds):
        started = time.perf_counter()
        run()
        if device == "cuda":
            run = run if number else _as_graph(one_round)
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    torch._foreach_copy_(list(own.values()), list(shared.values()))
    return seconds, network


def _as_graph(function: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay
