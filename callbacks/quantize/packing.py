"""Tensors as bytes, at a few bits a value."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from fedcv import Tensors

_VALUES_AT_ONCE, _ON_A_GPU = 2**19, 2**24


class Packing:
    """A tensor's bytes are a BF16 scale for each group of values, then each value as a multiple of its scale.

    At 4 and 8 bits the largest value sets the scale. At 1 and 2 that would lose more than it sent, and a residual would
    grow without end. There the multiples are ±½ and ±1½, and the scale is the least-squares one.

    Small tensors are worked on together, each padded to whole groups, since Python's time would otherwise dominate.
    """

    def __init__(self, bits: int, group_size: int) -> None:
        self._bits, self._group = bits, group_size
        self._top = 2 ** (bits - 1) - (1 if bits > 2 else 0.5)
        self._shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
        self._multiples = ((torch.arange(256)[:, None] >> self._shifts) & (2**bits - 1)).float() - self._top

    def bytes_for(self, count: int) -> int:
        return sum(self._sizes(count)[:2])

    def pack(self, tensors: Mapping[str, Tensor]) -> Tensors:
        packed: Tensors = {}
        for counts in self._batches(tensors):
            flats = [_as_reals(tensors[name].detach()).float().flatten() for name in counts]
            pads = flats[0].new_zeros(len(counts), self._group)
            groups = torch.cat(
                [p for flat, pad in zip(flats, pads, strict=True) for p in (flat, pad[: -len(flat) % self._group])]
            )
            scales, multiples = self._round(groups.view(-1, self._group), list(counts.values()))
            codes = (multiples + self._top).to(torch.uint8).view(-1, len(self._shifts))
            sizes = [self._sizes(count) for count in counts.values()]
            heads = scales.view(torch.uint8).split_with_sizes([head for head, _, _ in sizes])
            joined = codes[:, 0].clone()
            for column in range(1, len(self._shifts)):
                joined |= codes[:, column] << column * self._bits
            bodies = joined.split_with_sizes([size for _, *body in sizes for size in body])[::2]
            packed |= dict(zip(counts, map(torch.cat, zip(heads, bodies, strict=True)), strict=True))
        return packed

    def unpack(self, packed: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> Tensors:
        """The tensors in ``packed``, with the shapes that ``like`` has. Wrong bytes raise ``ValueError``."""
        tensors: Tensors = {}
        for counts in self._batches({name: like[name] for name in packed}):
            heads: list[Tensor] = []
            bodies: list[Tensor] = []
            pad = torch.zeros(self._group, dtype=torch.uint8, device=packed[next(iter(counts))].device)
            for name, count in counts.items():
                head, body, spare = self._sizes(count)
                if packed[name].dtype != torch.uint8 or packed[name].shape != (head + body,):
                    raise ValueError(f"an update of shape {tuple(like[name].shape)} is not packed in {self._bits} bits")
                parts = packed[name].split_with_sizes((head, body))
                heads.append(parts[0])
                bodies += (parts[1], pad[:spare]) if spare else parts[1:]
            table = self._multiples.to(pad.device, non_blocking=True)
            values = table.index_select(0, torch.cat(bodies).int()).view(-1, self._group)
            values *= torch.cat(heads).view(torch.bfloat16)[:, None] if len(values) else 1
            pieces = values.flatten().split_with_sizes(
                [n for count in counts.values() for n in (count, -count % self._group)]
            )
            tensors |= {name: _shaped(piece, like[name]) for name, piece in zip(counts, pieces[::2], strict=True)}
        return tensors

    def _round(self, groups: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
        """Each group's scale, and its values as multiples of that. Padding gets the lowest multiple."""
        lengths = [np.minimum(np.arange(count, 0, -self._group), self._group) for count in counts]
        filled = torch.from_numpy(np.concatenate(lengths)[:, None]).to(groups.device, non_blocking=True)
        real = torch.arange(self._group, device=groups.device) < filled
        if self._bits > 2:
            scales = (groups.abs().amax(1) / self._top).bfloat16()
            multiples = (groups / scales[:, None]).nan_to_num(0).round().clamp(-self._top, self._top)
        else:
            spread = groups.norm(dim=1, keepdim=True) / filled.sqrt()
            multiples = ((groups / spread).nan_to_num(0).floor() + 0.5).clamp(-self._top, self._top) * real
            scales = ((groups * multiples).sum(1) / multiples.square().sum(1)).bfloat16()
        return scales, multiples.where(real, -self._top)

    def _sizes(self, count: int) -> tuple[int, int, int]:
        """The bytes of a tensor's scales, of its values, and of the padding that does not travel."""
        groups, body = math.ceil(count / self._group), math.ceil(count * self._bits / 8)
        return 2 * groups, body, groups * self._group * self._bits // 8 - body

    def _batches(self, tensors: Mapping[str, Tensor]) -> Iterator[dict[str, int]]:
        counts: dict[str, int] = {}
        total = 0
        for name, tensor in tensors.items():
            counts[name] = count_values(tensor)
            total += counts[name]
            if total >= (_VALUES_AT_ONCE if tensor.is_cpu else _ON_A_GPU):
                yield counts
                counts, total = {}, 0
        if counts:
            yield counts


def count_values(tensor: Tensor) -> int:
    """A complex number is two: its real and its imaginary part."""
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def _as_reals(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _shaped(values: Tensor, like: Tensor) -> Tensor:
    return (torch.complex(values[::2], values[1::2]) if like.is_complex() else values).view(like.shape)
