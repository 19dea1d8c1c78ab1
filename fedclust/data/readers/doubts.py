"""Numbers that are no measurements: codes for a missing value, totals, and numbers that only name the rows."""

from collections.abc import Iterator
from itertools import count

import numpy as np

ENOUGH = 20  # rows, for a pattern in them not to be chance
_LARGE = [float(f"{'9' * n}{end}") for n in range(1, 9) for end in ("7", "8", "9", "9.9", "9.99")]
_LARGE += [float(digit * n) for digit in "78" for n in range(2, 6)]
_CODES = np.array([-1, -7, -8, -9, 9, -999.25, -32768, *_LARGE, *(-code for code in _LARGE)])


def find_codes(values: np.ndarray) -> Iterator[tuple[int, float]]:
    """The columns of ``values`` [N, D] in which a number such as -999 is unlike all others, each with that number.

    It is far beyond them, or the only negative one, or recurs where they do not.
    """
    yield from _fill_values(values)
    for code in _CODES[np.isin(_CODES, values)].tolist():
        hits = (values == code).sum(0)
        beside = [next(n for n in count(code, step) if n not in _CODES) for step in (-1, 1)]
        if abs(code) > 1 and hits.sum() <= np.isin(values, beside).sum():  # as in a table of counts
            continue
        if 10 * hits.sum() < (values / code > 1.2).any(0).sum() and hits.max() == 1:  # as among many heavy tails
            continue
        for column in np.flatnonzero(hits >= (1 if abs(code) > 100 or code < -10 else 3)).tolist():
            own = values[:, column]
            alike = np.isin(own, _CODES) & (own / code > 0.7)
            others, counts = np.unique(own[~alike & ~np.isnan(own)], return_counts=True)
            prices = len(others) > 2 and all(f"{other:g}".endswith("9") for other in others)
            if counts.sum() < 5 or len(others) < 2 or prices:
                continue
            low, high = others[0], others[-1]
            apart = max(own[alike].min() - high, low - own[alike].max()) > 1  # 99 is not, in a run from 94 up
            far = code != -1 and apart and max(code - high, low - code) >= high - low
            negative = code < 0 <= low and (code < -1 or len(others) > 10 or low >= 1)
            recurs = 2 * len(others) > counts.sum() >= ENOUGH and hits[column] >= 5 * counts.max()
            if far or negative or (recurs and (code < low or code > high or abs(code) > 100)):
                yield column, code


def _fill_values(values: np.ndarray) -> Iterator[tuple[int, float]]:
    """Any number that recurs and dwarfs its column, such as the largest that an instrument's type can hold."""
    sizes = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
    for column in np.flatnonzero(sizes.max(0, initial=0) > 1e4).tolist():
        distinct, counts = np.unique(sizes[:, column], return_counts=True)
        if len(distinct) > 10 and counts[-1] >= 3 and distinct[-1] > 1000 * distinct[-2]:
            yield column, float(values[sizes[:, column].argmax(), column])


def ends_in_totals(values: np.ndarray) -> bool:
    """Whether the last row of ``values`` [N, D] has the sums, or the means, of the rows above."""
    if len(values) < ENOUGH // 2:
        return False
    above = np.ma.masked_invalid(values[:-1])
    spread = above.std(0).filled(0)
    tested = (spread > 0) & np.isfinite(values[-1])
    close = (np.abs(total.filled(0) - values[-1]) < 0.01 * spread for total in (above.sum(0), above.mean(0)))
    return int(tested.sum()) > 2 and any(found[tested].all() for found in close)


def names_the_rows(values: np.ndarray, first: bool, numbered: bool) -> bool:
    """Whether a column gives each row a whole number of its own, and those count, or look like serial numbers.

    Prices and populations are long and distinct too. So long numbers must also be ``numbered`` by their column's name,
    be in the ``first`` column, begin alike, or be very long. In the first column, it is enough that they rise.
    """
    if len(values) < ENOUGH or not np.isfinite(values).all() or (values % 1).any() or values.min() < 0:
        return False
    low, high = int(values.min()), int(values.max())
    serial = len(str(low)) == len(str(high)) > 5 and bool((values % 10).any())
    serial &= numbered or first or high < 1.2 * low or low >= 1e7
    counts = high - low < 1.5 * len(values) or (first and bool((np.diff(values) > 0).all()))
    distinct = len(np.unique(values)) / len(values)  # a record that was entered twice repeats its serial number
    return bool((serial and distinct >= 0.95) or (counts and distinct == 1))


def is_same_grouping(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a column sorts the samples exactly as their labels do."""
    pairs = len(set(zip(values.tolist(), labels.tolist(), strict=True)))
    return (
        len(values) >= ENOUGH and 1 < pairs == len(set(values.tolist())) == len(set(labels.tolist())) <= len(values) / 2
    )
