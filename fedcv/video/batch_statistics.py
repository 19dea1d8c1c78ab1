"""A camera's own BatchNorm statistics, which are to a backbone what a camera norm is to latents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedcv.engine.client.interface import Client
from fedcv.engine.message import Tensors

_MOST_PICTURES, _BATCH = 1024, 64


def statistics_of(model: nn.Module) -> Tensors:
    """The live means and variances of its BatchNorm layers."""
    return {name: held for name, held in model.named_buffers() if name.endswith((".running_mean", ".running_var"))}


@torch.no_grad()
def measure_statistics(backbone: nn.Module, clips: Sequence[np.ndarray]) -> Tensors:
    """Those of a fixed draw of the clips' frames, without augmentation. The backbone is left as it was.

    The draw is shuffled, since a batch of neighbours would show one person, and so too little variance.
    """
    frames, device = len(clips[0]), next(backbone.parameters()).device
    drawn = np.random.RandomState(0).permutation(len(clips) * frames)[:_MOST_PICTURES]
    drawn = np.resize(drawn, max(2, len(drawn)))  # BatchNorm needs two
    norms = [(layer, layer.momentum) for layer in backbone.modules() if isinstance(layer, _BatchNorm)]
    modes = [(layer, layer.training) for layer in backbone.modules()]
    buffers = [(held, held.clone()) for held in backbone.buffers()]
    try:
        backbone.eval()
        for layer, _ in norms:
            layer.reset_running_stats()
            layer.momentum, layer.training = None, True  # every batch counts alike
        for batch in np.array_split(drawn, -(-len(drawn) // _BATCH)):
            pictures = np.stack([clips[number // frames][number % frames] for number in batch])
            backbone(torch.from_numpy(pictures)[:, None].to(device))
        return {name: held.to("cpu", copy=True) for name, held in statistics_of(backbone).items()}
    finally:
        for layer, momentum in norms:
            layer.momentum = momentum
        for module, training in modes:
            module.training = training
        for held, before in buffers:
            held.copy_(before)


def measure_at(client: Client) -> Tensors:
    """Those of its model's backbone, on its camera's unlabelled clips."""
    model: Any = client.model
    loader: Any = client.site.unlabelled
    with client.autocast():
        return measure_statistics(model.backbone, loader.dataset.latents)


def merge_statistics(parts: Sequence[Tensors]) -> Tensors:
    """Those of a camera with several clients, which measure the same clips, and differ only if their weights do."""
    return {name: torch.stack([part[name] for part in parts]).mean(0) for name in parts[0]}
