"""Columns of text as columns of 0 and 1, and which categories get one."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedclust.data.readers.dataset import View
from fedcv.data.tables import natural_key, spelling_key
from fedcv.errors import listing, require

DATE, OTHER = "date", "(other)"
HASHED = [f"(hash {number})" for number in range(16)]
"""In place of categories: each text counts in the column that its hash picks."""
EMPTY, UNKNOWN = -1, -2
_FEW, _MOST = 10, 50


def category_of(cell: str) -> str:
    return spelling_key(unicodedata.normalize("NFKC", cell).rstrip(".") or cell)


def common_categories(texts: np.ndarray, minimum: int) -> list[str]:
    """Those that at least ``minimum`` samples have, and ``OTHER`` if the rest are as many. Free text has none."""
    counts = Counter(texts[texts != ""].tolist())
    common = {name for name, count in counts.items() if count >= minimum}
    if not common or len(common) > _MOST or len(counts) > max(_FEW, counts.total() / 2):
        return []
    pooled = sum(count for name, count in counts.items() if name not in common)
    return sorted(common | ({OTHER} if pooled >= minimum else set()), key=natural_key)


def expanded(sources: list[str], kinds: Mapping[str, Any]) -> list[str]:
    """The names of the columns of numbers that these columns of a table become."""
    lists = {name: kind for name, kind in kinds.items() if kind != DATE}
    return [
        n for source in sources for n in ([f"{source}={v}" for v in lists[source]] if source in lists else [source])
    ]


def sources_of(columns: list[str], kinds: Mapping[str, Any]) -> list[str]:
    """The table's columns from which these columns of numbers came, and then those that gave none."""
    lists = {name: kind for name, kind in kinds.items() if kind != DATE}
    firsts = {f"{name}={kind[0]}": name for name, kind in lists.items() if kind}
    later = {f"{name}={value}" for name, kind in lists.items() for value in kind[1:]}
    return [firsts.get(c, c) for c in columns if c not in later] + [name for name, kind in lists.items() if not kind]


def places_of(texts: np.ndarray, categories: list[str]) -> np.ndarray:
    """Each sample's place among the categories [N], or ``EMPTY``, or ``UNKNOWN``."""
    known = {name.casefold(): place for place, name in enumerate(categories)} | {n: p for p, n in enumerate(categories)}
    names = set(texts.tolist())
    if categories == HASHED:
        places = {name: hashlib.blake2b(name.encode()).digest()[0] % len(HASHED) for name in names}
    else:
        places = {name: known.get(name, known.get(name.casefold(), known.get(OTHER, UNKNOWN))) for name in names}
    return np.array([places[name] if name else EMPTY for name in texts], int)


def one_hot(places: np.ndarray, count: int) -> np.ndarray:
    return np.where(places[:, None] == EMPTY, np.nan, places[:, None] == np.arange(count))


def encoded(view: View, sources: list[str], kinds: Mapping[str, Any]) -> View:
    """The view with just these of its table's columns, in this order, and with these categories."""
    own: dict[str, list[int]] = {}
    for place, name in enumerate(view.columns or ()):
        own.setdefault(name.casefold(), []).append(place)  # a name may be on several columns
    texts, parts = {name.casefold(): cells for name, cells in view.texts.items()}, []
    lacking = [name for name in sources if name.casefold() not in own and name.casefold() not in texts]
    require(not lacking, f"{view.name} lacks the column {listing(lacking)}.")
    kept = {}
    for name in sources:
        key, kind = name.casefold(), kinds.get(name)
        mixed = f"In {view.name}, {name} holds numbers for some samples and categories for others. Write it alike."
        if not isinstance(kind, list):
            require(key not in texts, mixed)
            require(own[key], f"{view.name} has too few columns named {name}.")
            parts.append(view.values[:, own[key].pop(0), None])
            continue
        require(key in texts or np.isnan(view.values[view.present, own[key][0]]).all(), mixed)
        kept[name] = texts.get(key, np.full(len(view.present), "", object))
        parts.append(one_hot(places_of(kept[name], kind), len(kind)))
    values = np.concatenate(parts, 1, dtype=np.float32)
    values[~view.present] = 0
    return replace(view, values=values, columns=expanded(sources, kinds), kinds=dict(kinds), texts=kept)
