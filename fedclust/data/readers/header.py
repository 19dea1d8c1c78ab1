"""The top of a table: titles and comments, then perhaps a header, and rows of units or questions under it."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fedclust.data.readers.names import is_like_id, is_number, is_value, role_of
from fedclust.data.readers.sources import ParquetGrid
from fedcv.data.tables import NUMBER, Grid, used_width
from fedcv.errors import require


@dataclass
class Header:
    """What stands above the samples.

    Attributes:
        names: The columns' names, if the table has any.
        start: The line on which the samples start.
        first: The first sample's cells.
        notes: The lines between the names and the samples.
        numbered: If the names only number the columns, as pandas and R do, the lengths of their counting runs.
    """

    names: list[str] | None
    start: int
    first: list[str]
    notes: list[int]
    numbered: list[int]


def find_header(grid: Grid, skipped: Collection[int], chosen: Collection[str], only_text: bool = False) -> Header:
    """``chosen`` has names, in lower case, that only a header would have. ``only_text`` is for a table of labels."""
    top = {line: cells for line, cells in grid.top.items() if line not in skipped}
    require(top, f"{grid.where} has no rows but those that are skipped.")
    if isinstance(grid, ParquetGrid):
        require(len(top) > 1, f"{grid.where} has a header and no rows.")
        first, second = list(top.values())[:2]
        return Header(first, 2, second, [], _numbered(first, second))

    def is_named(cells: list[str]) -> bool:
        return any(role_of(cell) or cell.casefold() in chosen for cell in cells)

    comments = []
    while len(top) > 1 and (cells := top[min(top)])[0].startswith("#") and not is_value(cells[0]):
        if all(row[0].startswith("#") for row in top.values()):  # ids such as #1
            break
        comments.append(top.pop(min(top)))
    width = Counter(map(used_width, reversed(top.values()))).most_common(1)[0][0]
    length = Counter(grid.lengths[line] for line in reversed(top)).most_common(1)[0][0]
    lines, rows = list(top), list(top.values())
    sample = max(rows[1:] or rows, key=lambda cells: sum(map(is_number, cells)))

    def is_header(cells: list[str]) -> bool:
        """A first row of numbers with one bad cell must not pass for one, or a sample would silently be lost."""
        above = [cell for cell, below in zip(cells, sample, strict=False) if cell and NUMBER.fullmatch(below)]
        return is_named(cells) or 2 * sum(not is_value(cell) for cell in above) > len(above)

    def is_full(cells: list[str]) -> bool:
        return sum(map(bool, cells)) + (not cells[0]) >= width

    def lacks_a_corner(place: int) -> bool:
        """R writes no cell above the names of the rows."""
        cells, below = rows[place][: length - 1], rows[min(place + 1, len(rows) - 1)][0]
        named_rows = not is_value(below) or (below.isdecimal() and not any(map(is_value, cells)))
        return grid.lengths[lines[place]] == length - 1 and length == width and all(cells) and named_rows

    place = next((place for place, cells in enumerate(rows) if is_full(cells)), 0)
    if place and not is_header(rows[place]) and lacks_a_corner(place - 1):
        place -= 1
        rows[place] = ["", *rows[place][:-1]]
    else:
        while place and not is_header(rows[place]) and (any(rows[place - 1][1:]) or is_value(rows[place - 1][0])):
            place -= 1  # not a title, but a row with empty cells
    for lower, cells in enumerate(rows[place + 1 : place + 2], place + 1):  # names under those of their groups
        if is_full(cells) and is_named(cells) and not is_named(rows[place]) and not any(map(is_number, cells)):
            place = lower

    first, second = rows[place], rows[min(place + 1, len(rows) - 1)]
    width = max(used_width(first), used_width(second))
    numbered = _numbered(first[:width], second[:width])
    all_text = not only_text and not any(map(NUMBER.fullmatch, first + sample)) and not all(map(is_value, first))
    names: list[str] | None
    if numbered or is_header(first) or all_text or (not first[0] and not is_value(second[0])):
        names, place = first[:width], place + 1
    else:
        names = _in_comment(comments[-1], width, grid.delimiter) if comments else None
    require(place < len(rows), f"{grid.where} has a header and no rows.")

    under = place
    numeric = [c for c in range(width) if 2 * sum(is_number(row[c]) for row in rows[place:]) >= len(rows) - place]
    while names and place < len(rows) - 1 and _describes(rows[place], numeric):
        place += 1
    return Header(names, lines[place], rows[place][:width], lines[under:place], numbered)


def _describes(cells: list[str], numeric: list[int]) -> bool:
    """Whether it is a row of units or questions: where the samples have numbers, it has various words."""
    texts = {cells[column] for column in numeric if not is_value(cells[column])}
    various = len(texts) > 1 or role_of(cells[0]) == "id" or not (cells[0] or 0 in numeric)
    return (
        various
        and not any(is_number(cells[column]) for column in numeric)
        and not all(t[0].isdigit() for t in texts or "a")
    )


def _in_comment(cells: list[str], width: int, delimiter: str) -> list[str] | None:
    """The header that NumPy and QIIME write as the last comment."""
    names = cells[1:] if cells[0] == "#" and delimiter == " " else [cells[0].lstrip("# ") or "#", *cells[1:]]
    return (
        names[:width]
        if used_width(names) == width and (is_like_id(names[0]) or not any(map(is_number, names)))
        else None
    )


def _numbered(first: list[str], second: list[str]) -> list[int]:
    counted = first[not first[0] :]  # pandas leaves its index unnamed
    if not all(cell.isdecimal() for cell in counted) or len(first) <= 2 - (not first[0]):
        return []
    numbers = list(map(int, counted))
    starts = [place for place, number in enumerate(numbers) if number == numbers[0]]
    runs = np.diff([*starts, len(numbers)]).tolist()
    counts = numbers[0] < 2 and numbers == [numbers[0] + step for length in runs for step in range(length)]
    sure = runs[0] > 5 or (runs[0] > 2 and any("." in cell for cell in second))  # a row of small counts is a sample
    return runs if counts and (sure or (len(runs) == 1 and not numbers[0])) else []
