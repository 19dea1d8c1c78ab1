"""What a run records for its report besides scores, as JSON values. A data module's ``details`` returns these."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_MOST_LINES, _MOST_POINTS, _COMPONENTS = 64, 400, 12


def heat_map(rows: tuple[str, Sequence[str]], columns: tuple[str, Sequence[str]], values: Tensor, note: str) -> Any:
    """Values [rows, columns]. Each side is what its lines are, and their names."""
    if max(values.shape) > _MOST_LINES:
        note += f" Only the first {_MOST_LINES} rows and columns of {len(rows[1])} by {len(columns[1])} are kept."
    kept = values[:_MOST_LINES, :_MOST_LINES]
    return {
        "corner": f"{rows[0]} \\ {columns[0]}",
        "rows": list(rows[1][:_MOST_LINES]),
        "columns": list(columns[1][:_MOST_LINES]),
        "values": (kept.double().round(decimals=4) if kept.is_floating_point() else kept).tolist(),
        "note": note,
    }


def count_pairs(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> Tensor:
    """How often each pair of numbers occurs. A pair with a negative one is left out."""
    cells = (rows * shape[1] + columns)[(rows >= 0) & (columns >= 0)]
    return cells.bincount(minlength=shape[0] * shape[1]).view(shape)


def scatter(embeddings: Tensor, colourings: dict[str, Sequence[str]], note: str) -> Any:
    """Some of the embeddings [N, d], on their first principal components, and ways to group them."""
    chosen = torch.randperm(len(embeddings), generator=torch.Generator().manual_seed(0))[:_MOST_POINTS]
    points = F.normalize(embeddings[chosen].float().nan_to_num(0, 0, 0), dim=1).double()
    points -= points.mean(0)
    spreads, axes = torch.linalg.eigh(points @ points.T)
    points = axes[:, -_COMPONENTS:] * spreads[-_COMPONENTS:].clamp(min=0).sqrt()
    return {
        "points": points.round(decimals=3).tolist(),
        "colourings": {name: [groups[row] for row in chosen.tolist()] for name, groups in colourings.items()},
        "note": note,
    }
