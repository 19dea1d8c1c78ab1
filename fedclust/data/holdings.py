"""The same samples and views, laid out as a method needs them: by view, or in one place."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import numpy as np

from fedclust.data.readers.dataset import MultiView
from fedclust.data.scenarios import Share
from fedcv.data.tables import natural_key

Holding = Literal["samples", "views", "groups' views", "pool"]
"""What a client has: samples of its own; one view of any samples; one view of a group's samples; or everything."""

BY_VIEW = ("views", "groups' views")
VERTICAL_ADVICE = (
    "Where sites hold different views of the same samples, use the default recipe, or --config method/feddmvc, fcuif "
    "or hfmvc. They send a code for each sample."
)


def keys_of(ids: Iterable[str]) -> np.ndarray:
    """A number [N] for each id, which is the same at every site."""
    digests = b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in ids)
    return np.frombuffer(digests, "<i8").copy()


def present_in(data: MultiView, shares: list[Share]) -> np.ndarray:
    """[samples, views], as the clients hold them."""
    present = np.zeros_like(data.present)
    for share in shares:
        present[share.rows] |= share.present
    return present


def laid_out(
    data: MultiView, shares: list[Share], holding: Holding, vertical: bool, site: str
) -> tuple[MultiView, list[Share]]:
    """The scenario has said which samples have which views. The method says where it needs them."""
    if holding not in BY_VIEW:
        return data, [pooled(shares, "all sites")] if holding == "pool" else shares
    order = sorted(range(len(data.views)), key=lambda view: natural_key(data.views[view].name))  # as real sites agree
    data = replace(data, views=[data.views[view] for view in order])
    groups = [replace(share, present=share.present[:, order]) for share in shares]
    return data, by_view(data, [pooled(groups, site)] if holding == "views" or vertical else groups)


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
