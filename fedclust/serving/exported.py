"""A clustering model as a function of tensors."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fedclust.data.batches import Batch
from fedcv.module import Exportable

if TYPE_CHECKING:
    from fedclust.models.client import ClusterClient


class _Function(nn.Module):
    def __init__(self, model: ClusterClient) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        *values, present = inputs
        views = {view: torch.where(present[:, view, None], own, 0) for view, own in enumerate(values)}
        unused = present[:, 0].long()
        return (self.model(Batch(unused, views, present, unused)).softmax(1),)


def exportable(model: ClusterClient) -> Exportable:
    model, views = copy.deepcopy(model).cpu().eval(), model.description["views"]
    _fix_choices(model)
    names = [f"view_{number}" for number in range(len(views))]
    inputs = {
        name: f"float32 [batch, {view['width']}]: the view {view['name']} as it was read, with NaN for an empty cell"
        for name, view in zip(names, views, strict=True)
    }
    inputs["present"] = f"bool [batch, {len(views)}]: which views each sample has, at least one. Others are ignored"
    about = {"task": "clustering", "classes": list(range(model.found_clusters)), "views": views, "inputs": inputs}
    coded = [view["name"] for view in views if view.get("kinds")]
    notices = [f"Turn the categories and dates of {name} into the columns that the metadata lists." for name in coded]

    def examples(count: int) -> dict[str, Tensor]:
        present = torch.rand(count, len(views)) < 0.5
        present[torch.arange(count), torch.randint(len(views), (count,))] = True
        values = {}
        for name, scaler in zip(names, model.scalers, strict=True):
            held = scaler.state_dict()
            scale = held["scale"] if "scale" in held else (1 / held["gain"]).nan_to_num(posinf=0)
            values[name] = held["mean"] + scale * torch.randn(count, len(scale))
        return values | {"present": present}

    return Exportable(_Function(model), examples, ["probabilities"], about, notices)


def _fix_choices(model: ClusterClient) -> None:
    """Make plain numbers of what the run has chosen, so that the exporter follows only the branches that are taken."""
    vars(model)["fixed_clusters"] = model.found_clusters
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if not buffer.ndim and not buffer.is_floating_point():
                delattr(module, name)
                setattr(module, name, buffer.item())
