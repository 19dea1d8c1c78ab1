"""X25519, HKDF and AES from cryptography, and Shamir's sharing, as the secure sum uses them."""

import math
import secrets
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcv.privacy.libraries import library
from fedcv.privacy.rings import Narrow

SEED, KEY, PROOF = 16, 32, 128
BOX = 2 * SEED + 16
"""The bytes of a secret or a share of one, of a public key, of a signature, and of two encrypted shares."""

_PRIME = 2**128 - 159  # the largest that a share's bytes hold; a random seed is below it, but for a chance of 2⁻¹²⁰
_WORDS_AT_ONCE = 2**15  # so that a mask never leaves the processor's cache
_ZEROS = memoryview(bytes(8 * _WORDS_AT_ONCE))


def check_installed() -> None:
    library("cryptography")


class KeyPair:
    """It follows from a seed, so that sharing the seed shares the key."""

    def __init__(self, seed: bytes) -> None:
        self._private = _crypto("asymmetric.x25519").X25519PrivateKey.from_private_bytes(derive(seed, "key pair"))
        self.public: bytes = self._private.public_key().public_bytes_raw()

    def agree(self, theirs: bytes, purpose: str) -> bytes:
        public = _crypto("asymmetric.x25519").X25519PublicKey.from_public_bytes(theirs)
        return derive(self._private.exchange(public), purpose)


def derive(secret: bytes, purpose: str) -> bytes:
    return _crypto("kdf.hkdf").HKDF(_crypto("hashes").SHA256(), KEY, None, f"fedcv {purpose}".encode()).derive(secret)


def lock(key: bytes, content: bytes) -> bytes:
    """A key locks one box, so the nonce may be constant."""
    return _crypto("ciphers.aead").AESGCM(key).encrypt(bytes(12), content, None)


def unlock(key: bytes, box: bytes) -> bytes | None:
    try:
        return _crypto("ciphers.aead").AESGCM(key).decrypt(bytes(12), box, None)
    except library("cryptography.exceptions").InvalidTag:
        return None


def split(seed: bytes, threshold: int, count: int) -> list[bytes]:
    """The values at 1, 2, … of a random polynomial of degree threshold − 1, which has the seed at 0."""
    points, values = np.arange(1, count + 1, dtype=object), np.zeros(count, dtype=object)
    for coefficient in (*(secrets.randbelow(_PRIME) for _ in range(threshold - 1)), int.from_bytes(seed)):
        values = values * points + coefficient
    return [(value % _PRIME).to_bytes(SEED) for value in values]


def combine(shares: Mapping[int, bytes]) -> bytes:
    """The seed, from as many shares as the threshold, by their places in ``split``'s list."""
    terms = zip(_lagrange_weights(tuple(place + 1 for place in shares)), shares.values(), strict=True)
    return (sum(weight * int.from_bytes(share) for weight, share in terms) % _PRIME).to_bytes(SEED)


@lru_cache(1)
def _lagrange_weights(points: tuple[int, ...]) -> list[int]:
    """What a polynomial's values at these points count in its value at 0."""
    whole = math.prod(points)
    return [whole // x * pow(math.prod(y - x for y in points if y != x), -1, _PRIME) % _PRIME for x in points]


def add_masks(vectors: Iterable[tuple[Narrow, np.ndarray]], keys: Mapping[bytes, bool]) -> None:
    """Add each key's AES-CTR stream to the vectors, in place and one after the other; or subtract it, where true."""
    ciphers, buffer = _crypto("ciphers"), bytearray(len(_ZEROS) + 16)
    streams = [ciphers.Cipher(ciphers.algorithms.AES(key), ciphers.modes.CTR(bytes(16))).encryptor() for key in keys]
    for ring, vector in vectors:
        for start in range(0, len(vector), rows := _WORDS_AT_ONCE // ring.words):
            part = vector[start : start + rows]
            zeros, mask = _ZEROS[: part.nbytes], np.frombuffer(buffer, part.dtype, part.size).reshape(part.shape)
            for stream, subtract in zip(streams, keys.values(), strict=True):
                stream.update_into(zeros, buffer)
                ring.add(part, mask, subtract)


def key_stream(key: bytes, count: int) -> bytes:
    """So many bytes of a key's AES-CTR stream, which is ten times as fast as the operating system's generator."""
    ciphers = _crypto("ciphers")
    return ciphers.Cipher(ciphers.algorithms.AES(key), ciphers.modes.CTR(bytes(16))).encryptor().update(bytes(count))


def as_tensor(content: bytes | list[bytes]) -> Tensor:
    """Bytes as a vector, or equally long strings of them as rows."""
    if isinstance(content, list):
        return as_tensor(b"".join(content)).view(len(content), -1)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


@cache
def _crypto(name: str) -> Any:
    return library(f"cryptography.hazmat.primitives.{name}")
