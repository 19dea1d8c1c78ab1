"""Keeping what few samples have out of a model: rare categories and classes, and columns that single them out.

A column that differs from its commonest value in one sample makes that row of XᵀX the sample's whole record, and a
secure sum does not hide it, because the total has the same row.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedclust.data.readers.categories import (
    EMPTY,
    HASHED,
    OTHER,
    category_of,
    common_categories,
    encoded,
    one_hot,
    places_of,
    sources_of,
)
from fedclust.data.readers.dataset import MultiView, View
from fedcv.data.tables import natural_key, warn_of_twins
from fedcv.errors import listing


def pool_categories(
    data: MultiView, minimum: int, listed: Mapping[str, list[str]] | None = None, private: bool = False
) -> MultiView:
    """The data with columns for the categories that may be named: those ``listed`` for a column, or the common ones.

    Under differential privacy, even which are common is data, so text without a list is hashed.
    """
    views, notices = [], list(data.notices)
    for view in data.views:
        kinds = dict(view.kinds)
        for name, texts in view.texts.items():
            if given := (listed or {}).get(name.casefold()):
                kinds[name] = sorted(set(map(category_of, given)), key=natural_key)
            else:
                kinds[name] = HASHED if private else common_categories(texts, minimum)
            notices.append(f"in {view.name}, {name} {_fate(kinds[name], minimum)}")
        views.append(encoded(view, sources_of(view.columns or [], view.kinds), kinds) if view.texts else view)
    return replace(data, views=views, notices=notices)


def _fate(categories: list[str], minimum: int) -> str:
    if categories == HASHED:
        return f"holds text, which a private run hashes into {len(HASHED)} columns unless --data.categories lists it"
    if not categories:
        return f"is left out, because its texts are too many for categories, or fewer than {minimum} samples have each"
    pooled = f", and {OTHER} has those of fewer than {minimum} samples" * (OTHER in categories)
    return f"holds categories, and each of {listing(categories)} is a column of 0 and 1{pooled}"


def with_common_classes(data: MultiView, minimum: int) -> MultiView:
    """A class of fewer than ``minimum`` samples is not named, and its samples count as unlabelled."""
    counts = Counter(data.labels or ())
    common = [name for name in data.classes if counts[name] >= minimum]
    warn_of_twins(common, "label")
    notices = [f"classes of fewer than {minimum} samples are not named or scored"] * (common != data.classes)
    return replace(data, agreed_classes=common, notices=data.notices + notices)


def without_rare_values(data: MultiView, present: np.ndarray, minimum: int) -> MultiView:
    """Tables in which no column sets fewer than ``minimum`` samples apart.

    That must hold among the samples with the same views, by ``present`` [N, V], since products of two views are summed
    over just those that have both.
    """
    if data.reading is None or minimum < 2:
        return data
    patterns, pattern = np.unique(present, axis=0, return_inverse=True)
    views, notices = [], list(data.notices)
    for number, view in enumerate(data.views):
        groups = [np.flatnonzero(pattern.ravel() == held) for held in np.flatnonzero(patterns[:, number])]
        views.append(_blended(view, groups, minimum) if groups else view)
        changed = ~np.isclose(views[-1].values, view.values, 0, 0, equal_nan=True).all(0)
        if changed.any():
            notices.append(f"in {view.name}, training does not see values that set fewer than {minimum} samples apart")
    return replace(data, views=views, notices=notices)


def _blended(view: View, groups: list[np.ndarray], minimum: int) -> View:
    values, plain, held = view.values.copy(), np.ones(view.width, bool), np.concatenate(groups)
    for name, texts in view.texts.items():
        categories = view.kinds[name]
        places = places_of(texts, categories).clip(min=EMPTY)
        for rows in groups:
            places[rows] = _without_rare_places(places[rows], categories, minimum)
        columns = np.array([(view.columns or []).index(f"{name}={category}") for category in categories], int)
        values[np.ix_(held, columns)], plain[columns] = one_hot(places[held], len(categories)), False
    for rows in (*groups, held):
        values[np.ix_(rows, plain)] = _without_rare_numbers(values[np.ix_(rows, plain)], minimum)
    return replace(view, values=values)


def _without_rare_places(places: np.ndarray, categories: list[str], minimum: int) -> np.ndarray:
    """Rare categories join ``OTHER`` or the empty cells, if that makes enough, and otherwise the commonest category.

    A row of zeros would not do: it is 1 minus the sum of the other columns.
    """
    found, which, counts = np.unique(places, return_inverse=True, return_counts=True)
    rare = counts[which] < minimum
    pools = [categories.index(OTHER)] if OTHER in categories else []
    enough = [pool for pool in (*pools, EMPTY) if (rare | (places == pool)).sum() >= minimum]
    return np.where(rare, enough[0] if enough else EMPTY if rare.all() else found[counts.argmax()], places)


def _without_rare_numbers(values: np.ndarray, minimum: int) -> np.ndarray:
    """A column of ``values`` [N, D] that has one value in all but a few cells gets it in those too.

    First among its filled cells, and then among all, where being empty is a value like any other.
    """
    for counted in (~np.isnan(values), np.ones(values.shape, bool)):
        middle = np.take_along_axis(np.sort(values, 0), counted.sum(0, keepdims=True) // 2, 0)  # NaN sorts last
        odd = counted & ~np.isclose(values, middle, 0, 0, equal_nan=True)
        few = (odd.sum(0) < minimum) & (counted.sum(0) - odd.sum(0) >= odd.sum(0).clip(min=2))
        values = np.where(odd & few, middle, values)
    return values
