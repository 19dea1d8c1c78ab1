"""Numbers that are no measurements: codes for a missing value, totals, and numbers that only name the rows."""

from collections.abc import Iterator

import numpy as np

ENOUGH = 20  # rows, for a pattern in them not to be chance
_LARGE = [float(f"{'9' * n}{end}") for n in range(1, 9) for end in ("7", "8", "9", "9.9", "9.99")]
_LARGE += [float(digit * n) for digit in "78" for n in range(2, 6)]
_CODES = np.array([-1, -7, -8, -9, 9, -999.25, -32768, *_LARGE, *(-code for code in _LARGE)])


def find_codes(values: np.ndarray) -> Iterator[tuple[int, float]]:
    """The columns of ``values`` [N, D] in which a number such as -999 is unlike all others, each with that number.

    It is far beyond them, or the only negative one, or recurs where they do not.
    """
    for code in (code for code in _CODES[np.isin(_CODES, values)].tolist()):
        hits = (values == code).sum(0)
        if abs(code) > 1 and hits.sum() <= np.isin(values, (code - 1, code + 1)).sum():  # as in a table of counts
            continue
        for column in np.flatnonzero(hits >= (1 if abs(code) > 100 or code < -10 else 3)).tolist():
            own = values[:, column]
            alike = np.isin(own, _CODES) & (own / code > 0.7)
            others, counts = np.unique(own[~alike & ~np.isnan(own)], return_counts=True)
            if counts.sum() < 5 or len(others) < 2:
                continue
            low, high = others[0], others[-1]
            far = code != -1 and max(code - high, low - code) >= high - low
            negative = code < 0 <= low and (code < -1 or len(others) > 10)
            recurs = 2 * len(others) > counts.sum() >= ENOUGH and hits[column] >= 5 * counts.max()
            if far or negative or (recurs and (code < low or code > high or abs(code) > 100)):
                yield column, code


def ends_in_totals(values: np.ndarray) -> bool:
    """Whether the last row of ``values`` [N, D] has the sums, or the means, of the rows above."""
    if len(values) < ENOUGH // 2:
        return False
    above = np.ma.masked_invalid(values[:-1])
    spread = above.std(0).filled(0)
    tested = (spread > 0) & np.isfinite(values[-1])
    close = (np.abs(total.filled(0) - values[-1]) < 0.01 * spread for total in (above.sum(0), above.mean(0)))
    return int(tested.sum()) > 2 and any(found[tested].all() for found in close)


def names_the_rows(values: np.ndarray, first: bool) -> bool:
    """Whether a column gives each row a whole number of its own that counts, or has six or more digits throughout.

    In the ``first`` column, it is enough that they rise.
    """
    if len(values) < ENOUGH or not np.isfinite(values).all() or (values % 1).any() or values.min() < 0:
        return False
    low, high = int(values.min()), int(values.max())
    alike = high - low < 1.5 * len(values) or len(str(low)) == len(str(high)) > 5
    return len(np.unique(values)) == len(values) and (alike or (first and bool((np.diff(values) > 0).all())))


def is_same_grouping(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a column sorts the samples exactly as their labels do."""
    pairs = len(set(zip(values.tolist(), labels.tolist(), strict=True)))
    return (
        len(values) >= ENOUGH and 1 < pairs == len(set(values.tolist())) == len(set(labels.tolist())) <= len(values) / 2
    )
