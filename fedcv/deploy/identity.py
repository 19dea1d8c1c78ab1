"""How a real site signs for the other sites."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from fedcv.engine.client.interface import Identity

_TAG = 8


@dataclass(frozen=True)
class Unverified:
    """The identity of a site on a plain connection, where anyone may pose as a site. It only tells sites apart."""

    name: str

    def meet(self, certificates: Iterable[str]) -> None:
        pass

    def lack_of_peers(self) -> None:
        pass

    def sign(self, content: bytes) -> bytes:
        return hashlib.sha256(self.name.encode()).digest()[:_TAG]

    def verify(self, proof: bytes, content: bytes) -> bytes | None:
        return proof[:_TAG]


@dataclass(frozen=True)
class InRun:
    """Signatures that no other run accepts."""

    identity: Identity
    run: str

    def sign(self, content: bytes) -> bytes:
        return self.identity.sign(self._bound(content))

    def verify(self, proof: bytes, content: bytes) -> bytes | None:
        return self.identity.verify(proof, self._bound(content))

    def _bound(self, content: bytes) -> bytes:
        return f"run {self.run}: ".encode() + content
