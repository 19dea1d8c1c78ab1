"""The Transformer that reads a clip's latents."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedcv import limits
from fedcv.errors import require, require_choice, require_positive, require_rate

Norm = Literal["layer", "rms", "batch", "group"]


class VideoTransformer(nn.Module):
    """Pre-norm blocks over a clip's tokens: latents [B, tokens, dimensions] to embeddings [B, width].

    Each clip's latents are first standardised as a whole, so the encoder's scale does not matter. Without
    ``tokens`` there are no positions, and a clip is a set of any size.
    The blocks hold about 12 · depth · width² parameters at MLP ratio 4: 37.8M at width 512 and depth 12.
    """

    def __init__(
        self,
        tokens: int | None,
        dimensions: int,
        width: int,
        depth: int,
        heads: int,
        mlp_ratio: float = 4.0,
        dropout: float = 0.0,
        norm: Norm = "layer",
    ) -> None:
        super().__init__()
        check_architecture(width, depth, heads, mlp_ratio, dropout, norm)
        make_norm = _NORMS[norm]
        self.embedding = nn.Linear(dimensions, width)
        self.positions = nn.Parameter(torch.randn(tokens, width) * 0.5) if tokens else 0.0
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(_Block(width, heads, round(width * mlp_ratio), make_norm) for _ in range(depth))
        self.norm = make_norm(width)
        self.hidden_axes = {"positions": (0, 1)} if tokens else {}

    def forward(self, latents: Tensor) -> Tensor:
        x = self.embedding(self.dropout(F.layer_norm(latents, latents.shape[1:], eps=1e-10))) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.norm(x).mean(1)


def check_architecture(width: int, depth: int, heads: int, mlp_ratio: float, dropout: float, norm: str) -> None:
    require_positive("model", width=width, depth=depth, heads=heads, mlp_ratio=mlp_ratio)
    require_rate("model", dropout=dropout)
    require_choice("model", "norm", norm, _NORMS)
    require(width % heads == 0, f"model: width ({width}) must be a multiple of heads ({heads}).")
    limits.BLOCKS.check("model.depth", depth)
    limits.PARAMETERS.check("model.width and model.depth", depth * (4 + 2 * mlp_ratio) * width**2)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, make_norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = make_norm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = make_norm(width)
        self.mlp_in = nn.Linear(width, hidden)
        self.mlp_out = nn.Linear(hidden, width)
        self.hidden_axes = {"qkv.weight": (3 * heads, 1), "qkv.bias": (3 * heads,), "attention_out.weight": (1, heads)}
        """For HeteroFL, which narrows each head."""

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.attention_out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x))))


class _TokenBatchNorm(nn.BatchNorm1d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, 1)).view_as(x)


class _TokenGroupNorm(nn.GroupNorm):
    def __init__(self, width: int) -> None:
        super().__init__(4 if width % 4 == 0 else 1, width)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


_NORMS: dict[str, Callable[[int], nn.Module]] = {
    "layer": nn.LayerNorm,
    "rms": nn.RMSNorm,
    "batch": _TokenBatchNorm,
    "group": _TokenGroupNorm,
}
