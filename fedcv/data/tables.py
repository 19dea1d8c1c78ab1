"""Text files and tables, however an editor or a spreadsheet saved them."""

import codecs
import csv
import io
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TextIO

from fedcv import limits
from fedcv.errors import FedCVError, listing, require, suggestion
from fedcv.storage.files import replacing

_DELIMITERS = ",;\t|"
HEADER_WITHIN = 50
TABLE_SUFFIXES = (".csv", ".tsv")


_FORMULA = r"'*[=+\-@\t\r]"
_encoding = ContextVar[str | None]("encoding", default=None)
_log = logging.getLogger("fedcv")


@contextmanager
def text_encoding(name: str | None) -> Iterator[None]:
    """Inside, manifests and tables without a byte order mark are read in this encoding, such as windows-1251."""
    try:
        "".encode(name or "utf-8")
    except LookupError:
        raise FedCVError(f"encoding: there is no {name}. Give one such as utf-8, windows-1251 or shift_jis.") from None
    token = _encoding.set(name or _encoding.get())
    try:
        yield
    finally:
        _encoding.reset(token)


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
    found = UnicodeDammit(raw, user_encodings=[asked] if asked else ["utf-8", "windows-1252"])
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
    elif not taken.startswith("utf"):
        _warn_once(
            f"{path.absolute()} is not UTF-8, so it was read as {found.original_encoding}. "
            "If its names look wrong, set the option encoding."
        )
    return re.sub(r"\r*\n|\r", "\n", text).rstrip("\x1a")


@cache
def _warn_once(text: str) -> None:
    _log.warning("%s", text)


def read_table(
    path: Path, required: Collection[str], optional: Collection[str], text: str | None = None
) -> list[tuple[int, dict[str, str]]]:
    """The rows under the header that has the required columns, as (line number, cells by column).

    The delimiter is whichever gives such a header, and anything above it is a title. Column names ignore case, cells
    lose their outer spaces, and empty rows are skipped. Cells stay text, so ``01`` and ``NA`` are kept as written.
    ``text`` stands in for the file's, if that is not CSV.
    """
    rows, header = _find_header(path, read_text(path) if text is None else text, required)
    known = [*required, *optional]
    for name in known:
        require(header.count(name) <= 1, f"{path} has two columns named {name}.")
    for name in set(header) - set(known):
        for absent in set(optional) - set(header):
            require(name != f"{absent}s", f"{path} has a column {name}. Did you mean {absent}?")
    width = max(index for index, name in enumerate(header) if name) + 1
    table = []
    for line, cells in rows:
        if not any(cells) or [cell.casefold() for cell in cells] == header:
            continue
        if cells[0].startswith("#") and not any(cells[1:]):
            continue
        require(
            not any(cells[len(header) :]),
            f"{path}, line {line}: {len(cells)} cells under {width} columns. Quote a cell that holds the delimiter.",
        )
        named = dict(zip(header, cells, strict=False))
        table.append((line, {name: from_text_cell(named.get(name, "")) for name in known if name in header}))
    return table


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


def split_rows(path: Path, text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and trimmed cells. Unless ``strict``, a misplaced quote is let pass."""
    # Spaces between a closing quote and the delimiter are padding, which the csv module would refuse.
    text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 0
    try:
        for cells in reader:
            yield line + 1, [unicodedata.normalize("NFC", cell.strip().strip("\ufeff\u200b")) for cell in cells]
            line = reader.line_num
    except csv.Error as error:
        if strict:
            raise FedCVError(f"{path}, line {line + 1}: a quote is misplaced or never closed ({error}).") from error


def _find_header(path: Path, text: str, required: Collection[str]) -> tuple[Iterator[tuple[int, list[str]]], list[str]]:
    top = "\n".join(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN])
    nearest: list[str] = []
    for delimiter in _DELIMITERS:
        for line, cells in split_rows(path, top, delimiter, strict=False):
            header = [cell.casefold() for cell in cells]
            if set(required) <= set(header):
                below = text.split("\n", line)[line:]
                return split_rows(path, "\n" * line + "".join(below), delimiter, strict=True), header
            nearest = max(nearest, header, key=lambda names: (len(set(required) & set(names)), bool(names)))
    require(nearest, f"{path} is empty.")
    missing = next(name for name in required if name not in nearest)
    hint = suggestion(missing, nearest).replace("Did you mean", "Is it")
    raise FedCVError(
        f"{path} has no column {missing}.{hint} It needs a header with {listing(required)}, and has {listing(nearest)}."
    )
