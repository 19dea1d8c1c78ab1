"""X25519, HKDF and AES from cryptography, and Shamir's sharing from pycryptodome, as the secure sum uses them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcv.privacy.libraries import library
from fedcv.privacy.rings import Narrow

SEED, KEY, PROOF = 16, 32, 128
BOX = 2 * SEED + 16
"""The bytes of a secret or a share of one, of a public key, of a signature, and of two encrypted shares."""

_WORDS_AT_ONCE = 2**15  # so that a mask never leaves the processor's cache
_ZEROS = memoryview(bytes(8 * _WORDS_AT_ONCE))


def check_installed() -> None:
    _crypto("hashes")
    _shamir()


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
    return [share for _, share in _shamir().split(threshold, count, seed)]


def combine(shares: Mapping[int, bytes]) -> bytes:
    """The seed, from as many shares as the threshold, by their places in ``split``'s list."""
    return _shamir().combine([(place + 1, share) for place, share in shares.items()])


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


def as_tensor(content: bytes | list[bytes]) -> Tensor:
    """Bytes as a vector, or equally long strings of them as rows."""
    if isinstance(content, list):
        return as_tensor(b"".join(content)).view(len(content), -1)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def _crypto(name: str) -> Any:
    return library(f"cryptography.hazmat.primitives.{name}")


def _shamir() -> Any:
    return library("Crypto.Protocol.SecretSharing").Shamir
