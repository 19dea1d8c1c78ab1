"""Text files and tables, however an editor or a spreadsheet saved them."""

import codecs
import csv
import io
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, TextIO

from fedcv import limits
from fedcv.errors import FedCVError, listing, require, suggestion
from fedcv.storage.files import replacing

HEADER_WITHIN = 50
TABLE_SUFFIXES = (".csv", ".tsv")
NUMBER = re.compile(r"[+\u2212-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")
"""What looks like one, whichever its decimal mark."""

_FORMULA = r"'*[=+\-@\t\r]"
_encoding = ContextVar[str | None]("encoding", default=None)
_usual_encoding = ContextVar[str | None]("usual encoding", default=None)
_log = logging.getLogger("fedcv")


@contextmanager
def text_encoding(name: str | None, unless_utf8: bool = False) -> Iterator[None]:
    """Inside, manifests and tables without a byte order mark are read in this encoding, such as windows-1251."""
    try:
        "".encode(name or "utf-8")
    except LookupError:
        raise FedCVError(f"encoding: there is no {name}. Give one such as utf-8, windows-1251 or shift_jis.") from None
    setting = _usual_encoding if unless_utf8 else _encoding
    token = setting.set(name or setting.get())
    try:
        yield
    finally:
        setting.reset(token)


def read_text(path: Path) -> str:
    """A file's text, with any line ends. By default it is UTF-8, or what its byte order mark says, or Windows-1252."""
    from bs4 import UnicodeDammit

    try:
        limits.TEXT_BYTES.check(str(path), path.stat().st_size)
        raw, asked = path.read_bytes(), _encoding.get()
    except OSError as error:
        raise FedCVError(f"Cannot read {path}: {error.strerror}.") from error
    require(not raw.startswith(b"PK\x03\x04"), f"{path} is a workbook or an archive. Save it as CSV.")
    if not raw:
        return ""
    found = UnicodeDammit(raw, user_encodings=[asked] if asked else ["utf-8", _usual_encoding.get() or "windows-1252"])
    text, taken = found.unicode_markup or "", codecs.lookup(found.original_encoding or asked or "utf-8").name
    require(
        "\0" not in text and not found.contains_replacement_characters,
        f"{path} is not text in {asked or 'UTF-8 or Windows-1252'}. "
        "If it is text, set the option encoding, for instance to utf-16-le.",
    )
    if asked:
        require(
            found.detector.sniffed_encoding or taken == codecs.lookup(asked).name, f"{path} is not text in {asked}."
        )
    elif not taken.startswith("utf") and not _usual_encoding.get():
        _warn_once(
            f"{path.absolute()} is not UTF-8, so it was read as {found.original_encoding}. "
            "If its names look wrong, set the option encoding."
        )
    return re.sub(r"\r*\n|\r", "\n", text).rstrip("\x1a")


@cache
def _warn_once(text: str) -> None:
    _log.warning("%s", text)


class Grid:
    """The cells of a CSV, before anything is known of its header. Rows go by their line, and columns count from 0.

    Args:
        where: The file, for messages.
        names: Columns that the header must have, in lower case. They settle the delimiter.

    Attributes:
        top: The first rows that hold anything, as trimmed text.
        lengths: How many cells each of those has in the file, counting empty ones.
    """

    def __init__(self, where: object, text: str, delimiter: str | None = None, names: Collection[str] = ()) -> None:
        require(text.strip(), f"{where} is empty.")
        self.where, self._text = where, text
        rows = HEADER_WITHIN + len(text) - len(text.lstrip("\n"))
        self.delimiter = delimiter or _find_delimiter("\n".join(text.split("\n", rows)[:rows]), names)
        lengths = list(map(len, _outline(text, self.delimiter)))
        self._width = max(lengths)
        cells = as_text(self._parse(1, dtype=str, nrows=rows))
        self.top: dict[int, list[str]] = {
            n: c for n, c in zip(cells.index, cells.values.tolist(), strict=True) if any(c)
        }
        self.lengths = dict(zip(cells.index, lengths, strict=False))
        require(self.top, f"{where} is empty.")

    def body(self, line: int, text_columns: Collection[int] | None = None) -> Any:
        """The rows from that line on, as a frame. Those columns, or else all, stay text. Others may be numbers."""
        return self._parse(line, dtype=str if text_columns is None else dict.fromkeys(text_columns, str))

    def _parse(self, line: int, **options: Any) -> Any:
        import pandas as pd

        text, spaced = "".join(self._text.split("\n", line - 1)[line - 1 :]), self.delimiter == " "
        options |= {"header": None, "names": range(self._width), "index_col": False, "skip_blank_lines": False}
        options |= {"skipinitialspace": True, "keep_default_na": False, "na_values": [""], "low_memory": False}
        misquoted = "a quote is misplaced or never closed."
        try:
            frame = pd.read_csv(io.StringIO(text), sep=r"\s+" if spaced else self.delimiter, **options)
        except pd.errors.ParserError as error:
            opened = re.search(r"starting at row (\d+)", str(error))
            raise FedCVError(
                f"{self.where}{f', line {line + int(opened[1])}' if opened else ''}: {misquoted}"
            ) from error
        heights = [1] * len(frame)
        for row, cells in enumerate(frame.select_dtypes(exclude="number").values.tolist() if '"' in text else ()):
            for cell in (cell for cell in cells if isinstance(cell, str) and "\n" in cell):
                quoted = '"' + cell.replace('"', '""') + '"'  # otherwise two stray quotes have swallowed rows
                if quoted not in text:
                    raise FedCVError(f"{self.where}, line {line + sum(heights[:row])}: {misquoted}")
                heights[row] += cell.count("\n")
        return frame.set_axis(list(accumulate(heights, initial=line))[:-1])


def _outline(text: str, delimiter: str) -> Iterator[list[str]]:
    """Each row cut at the delimiter, with 0 for a quoted cell. It shows a table's shape, and pandas reads its cells."""
    if '"' in text:
        text = re.sub(rf'(^|[{delimiter}]) *"[^"]*(?:""[^"]*)*"', r"\g<1>0", text, flags=re.MULTILINE)
    return (row.split(None if delimiter == " " else delimiter) for row in text.split("\n"))


def _find_delimiter(top: str, names: Collection[str]) -> str:
    """The one that gives the header with these names, or else cuts most rows alike, and into the most numbers."""
    lines = [line for line in top.split("\n") if line.strip()]
    body = "\n".join([line for line in lines if not line.startswith("#")] or lines)

    def merit(delimiter: str) -> tuple[int, bool, int, int]:
        named = max(len({cell.strip(' "').casefold() for cell in line.split(delimiter)} & {*names}) for line in lines)
        rows = list(_outline(body, delimiter))
        width, count = Counter(map(len, reversed(rows))).most_common(1)[0]
        return named, width > 1, count, sum(bool(NUMBER.fullmatch(cell.strip())) for cell in rows[-1])

    best = max(",;\t|" if names else ";\t|,", key=merit)
    if names or merit(best)[1]:
        return best
    # Spaces also stand within the cells of a single column, such as "class 1".
    words = list(_outline(body, " "))
    named_rows = len({row[0] for row in words}) == len(words) > 2
    return " " if merit(" ")[1] and (named_rows or 2 * merit(" ")[3] > len(words[-1])) else ","


def as_text(cells: Any) -> Any:
    """A pandas frame or column as trimmed text, with nothing in its empty cells."""

    def text(cell: Any) -> str:
        cell = int(cell) if isinstance(cell, float) and cell.is_integer() else cell
        return unicodedata.normalize("NFC", str(cell).strip().strip("\ufeff\u200b"))

    plain = cells.to_numpy(object, na_value="", copy=True)
    plain.flat[:] = [text(cell) for cell in plain.flat]
    return type(cells)(plain, index=cells.index, dtype=object)


def read_table(
    path: Path,
    required: Collection[str],
    optional: Collection[str],
    text: str | None = None,
    others: bool = False,
) -> list[tuple[int, dict[str, str]]]:
    """The rows under the header that has the required columns, as (line number, cells by column).

    The delimiter is whichever gives such a header, and anything above it is a title. Column names ignore case, cells
    lose their outer spaces, and empty rows are skipped. Cells stay text, so ``01`` and ``NA`` are kept as written.
    ``text`` stands in for the file's, if that is not CSV. With ``others``, a row has all other columns too; one
    without a name of its own is "column N".
    """
    grid = Grid(path, read_text(path) if text is None else text, names=required)
    tops = {line: [cell.casefold() for cell in cells[: grid.lengths[line]]] for line, cells in grid.top.items()}
    start, header = max(tops.items(), key=lambda top: len(set(required) & set(top[1])))
    for name in (name for name in required if name not in header):
        hint = suggestion(name, header).replace("Did you mean", "Is it")
        raise FedCVError(
            f"{path} has no column {name}.{hint} It needs a header with {listing(required)}, and has {listing(header)}."
        )
    known = [*required, *optional]
    for name in known:
        require(header.count(name) <= 1, f"{path} has two columns named {name}.")
    for name in set(header) - set(known):
        for absent in set(optional) - set(header):
            require(name != f"{absent}s", f"{path} has a column {name}. Did you mean {absent}?")
    width = used_width(header)
    keys = [name if name and name not in header[:n] else f"column {n + 1}" for n, name in enumerate(header)]
    table, rows = [], as_text(grid.body(start))
    for line, cells in zip(rows.index.tolist(), rows.values.tolist(), strict=True):
        if not any(cells) or [cell.casefold() for cell in cells[: len(header)]] == header:
            continue
        if cells[0].startswith("#") and not any(cells[1:]):
            continue
        require(
            not any(cells[len(header) :]),
            f"{path}, line {line}: {used_width(cells)} cells under {width} columns. "
            "Quote a cell that holds the delimiter.",
        )
        named = zip(keys, cells, strict=False)
        table.append((line, {name: from_text_cell(cell) for name, cell in named if others or name in known}))
    return table


def used_width(cells: Sequence[object]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def read_number(text: str, where: str) -> float:
    """A number with a decimal point or a decimal comma."""
    require(
        not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text),
        f"{where}: {text} could be {text.replace(',', '')} or {text.replace(',', '.')}. Write one of those.",
    )
    require(re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", text), f"{where}: {text!r} is not a number.")
    return float(text.replace(",", "."))


def as_text_cell(text: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    return f"'{text}" if re.match(_FORMULA, text) else text


def from_text_cell(cell: str) -> str:
    """What ``as_text_cell`` was given."""
    return re.sub(f"^'(?={_FORMULA})", "", cell)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV, whole or not at all, in which text stays text."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        print_table(file, header, rows)


def print_table(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    for row in chain([header], rows):
        writer.writerow(as_text_cell(cell) if isinstance(cell, str) else cell for cell in row)


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts cam2 before cam10."""
    return [int(part) if i % 2 else part.casefold() for i, part in enumerate(re.split(r"(\d+)", name))], name


def spelling_key(name: str) -> str:
    """Equal for names that are likely one and the same: Walk and walk, or 1 and 1.0. But a and A may be two classes."""
    key = re.sub(r"^(\d+)\.0+$", r"\1", name)
    return key if len(key) == 1 else key.casefold()


def warn_of_twins(names: Iterable[str], what: str) -> None:
    """Of names that differ only in case, in the width of letters, in punctuation or spaces, or in leading zeros."""
    groups: dict[str, list[str]] = {}
    for name in sorted(set(names) - {""}, key=natural_key):
        plain = re.sub(r"(?<![\d.])0+(?=\d)", "", spelling_key(unicodedata.normalize("NFKC", name)))
        key = re.sub(r"(?<=\D)[\W_]+|[\W_]+(?=\D|$)", "", plain) or plain
        groups.setdefault(key, []).append(name)
    if twins := [" and ".join(map(repr, group)) for group in groups.values() if len(group) > 1]:
        _log.warning("These %ss nearly match, and count as different: %s.", what, listing(twins, 5))


def visible_entries(path: Path) -> list[Path]:
    """What a folder holds, or the file that ``path`` is, without hidden files and Excel's locks."""
    entries = sorted(path.iterdir(), key=lambda entry: natural_key(entry.name)) if path.is_dir() else [path]
    return [entry for entry in entries if not entry.name.startswith((".", "~$"))]


def find_tables(path: Path) -> list[Path]:
    """The CSV and TSV files among those."""
    return [file for file in visible_entries(path) if file.suffix.lower() in TABLE_SUFFIXES]
