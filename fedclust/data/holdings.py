"""The same samples and views, laid out as a method needs them: by view, or in one place."""

import hashlib
from collections.abc import Iterable
from typing import Literal

import numpy as np

from fedclust.data.readers.dataset import MultiView
from fedclust.data.scenarios import Share

Holding = Literal["samples", "views", "groups' views", "pool"]
"""What a client has: samples of its own; one view of any samples; one view of a group's samples; or everything."""

BY_VIEW = ("views", "groups' views")
VERTICAL_ADVICE = (
    "Where sites hold different views of the same samples, use --config method/feddmvc, or fcuif or hfmvc. They send "
    "a code for each sample."
)


def keys_of(ids: Iterable[str]) -> np.ndarray:
    """A number [N] for each id, which is the same at every site."""
    digests = b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in ids)
    return np.frombuffer(digests, "<i8").copy()


def pooled(shares: list[Share], name: str) -> Share:
    rows, present = (np.concatenate([getattr(share, part) for share in shares]) for part in ("rows", "present"))
    return Share(name, np.sort(rows), present[rows.argsort()])


def by_view(data: MultiView, shares: list[Share]) -> list[Share]:
    """A share for each view of each. Its rows are in the order of their keys, whatever their order in a file."""
    keys, found = keys_of(data.ids), []
    for number, view in enumerate(data.views):
        for share in shares:
            if len(rows := share.rows[share.present[:, number]]):
                name = ", ".join(filter(None, (f"view {view.name}", share.name)))
                present = np.tile(np.arange(len(data.views)) == number, (len(rows), 1))
                found.append(Share(name, rows[keys[rows].argsort()], present))
    return found
