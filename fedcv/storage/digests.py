"""Hashes by which caches, checkpoints and sites recognise things. They are stored, so they must never change."""

import hashlib
import json
from typing import Any

import numpy as np


def digest(content: Any) -> str:
    """A short hash of an array, or of JSON values."""
    raw = content.tobytes() if isinstance(content, np.ndarray) else json.dumps(content, sort_keys=True).encode()
    return hashlib.blake2b(raw, digest_size=12).hexdigest()
