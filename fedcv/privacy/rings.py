"""Real numbers in fixed point, as integers modulo a power of two. Masks are added to them, and wrap around."""

from typing import ClassVar

import numpy as np
import torch


class Narrow:
    """One word [N, 1]. Values below ``limit`` take 31 bits, and the last is room for the sum's rounding."""

    words: ClassVar[int] = 1
    word: ClassVar[type] = np.uint32
    travels_as: ClassVar[torch.dtype] = torch.int32

    def __init__(self, limit: float) -> None:
        self.limit = limit

    def encode(self, values: np.ndarray) -> np.ndarray:
        return np.rint(values * (2**30 / self.limit)).astype(np.int32).view(np.uint32)[:, None]

    def decode(self, vector: np.ndarray) -> np.ndarray:
        return vector[:, 0].view(np.int32) * (self.limit / 2**30)

    def add(self, vector: np.ndarray, other: np.ndarray, subtract: bool = False) -> None:
        (np.subtract if subtract else np.add)(vector, other, out=vector)


class Wide(Narrow):
    """Two words [N, 2] of 64 bits: the fraction, and the whole part. Apart, their sums would say more than the sum."""

    words, word, travels_as = 2, np.uint64, torch.int64

    def __init__(self) -> None:
        super().__init__(2.0**62)

    def encode(self, values: np.ndarray) -> np.ndarray:
        fraction, whole = np.modf(np.abs(values))
        return self._negated(np.stack([fraction * 2.0**64, whole], 1).astype(np.uint64), values < 0)

    def decode(self, vector: np.ndarray) -> np.ndarray:
        negative = vector[:, 1] >= 2**63
        fraction, whole = self._negated(vector, negative).T
        return np.where(negative, -1.0, 1.0) * (whole + fraction / 2.0**64)

    def add(self, vector: np.ndarray, other: np.ndarray, subtract: bool = False) -> None:
        if subtract:
            vector[:, 1] -= vector[:, 0] < other[:, 0]
            vector -= other
        else:
            vector += other
            vector[:, 1] += vector[:, 0] < other[:, 0]

    def _negated(self, vector: np.ndarray, where: np.ndarray) -> np.ndarray:
        opposite = np.zeros_like(vector)
        self.add(opposite, vector, subtract=True)
        return np.where(where[:, None], opposite, vector)


class Vast(Wide):
    """Five words [N, 5]: the fraction, and a whole part with room for the square of nearly any FP32 number."""

    words = 5

    def __init__(self) -> None:
        self.limit, self._units = 2.0**254, 2.0 ** (64 * np.arange(-1, self.words - 1))

    def encode(self, values: np.ndarray) -> np.ndarray:
        return self._negated(np.fmod(np.abs(values)[:, None] / self._units, 2.0**64).astype(np.uint64), values < 0)

    def decode(self, vector: np.ndarray) -> np.ndarray:
        negative = vector[:, -1] >= 2**63
        return np.where(negative, -1.0, 1.0) * (self._negated(vector, negative) @ self._units)

    def add(self, vector: np.ndarray, other: np.ndarray, subtract: bool = False) -> None:
        carry = np.full(len(vector), subtract)
        for own, added in zip(vector.T, (~other if subtract else other).T, strict=True):
            own += added + carry
            carry = (own < added) | (carry & (own == added))
