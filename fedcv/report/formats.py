"""A table, and its forms as HTML, Markdown, CSV, LaTeX and plain text. In each, users' text stays text."""

import io
import re
from collections.abc import Container
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fedcv.data.tables import print_table
from fedcv.report.latex import floats
from fedcv.system.console import text_table

PERSONAL = "†"
_MARKS = {PERSONAL: "Scored with each client's own model. The other scores are the global model's."}
_LONGEST_UNWRAPPED = 30
TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass
class Cell:
    """``values`` are its numbers in a CSV, by what they add to the column's name. ``place`` is 1 for the best."""

    text: str = ""
    values: dict[str, float] = field(default_factory=dict)
    place: int = 0
    shade: float = 0.0
    mark: str = ""

    @property
    def shown(self) -> str:
        return self.text + self.mark


@dataclass
class Table:
    """Each row has a name, under the header's first entry, and then its cells.

    LaTeX omits the ``minor`` cells, and ``aside``, which is the note on those.
    """

    title: str
    header: list[str]
    rows: list[tuple[str, list[Cell]]]
    note: str = ""
    heat: bool = False
    minor: Container[int] = ()
    aside: str = ""

    def is_prose(self, column: int) -> bool:
        """Whether the page wraps the column's cells. The column of names is 0."""
        return column > 0 and any(len(cells[column - 1].text) > _LONGEST_UNWRAPPED for _, cells in self.rows)


def as_markdown(table: Table) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", escape(_one_line(text), quote=False))

    lines = [[plain(name) for name in table.header], ["---", *["--:"] * (len(table.header) - 1)]]
    for name, cells in table.rows:
        lines.append([plain(name), *(f"**{plain(c.shown)}**" if c.place == 1 else plain(c.shown) for c in cells)])
    return "\n".join(
        [
            f"### {plain(table.title)}\n",
            *(f"| {' | '.join(line)} |" for line in lines),
            "",
            plain(f"{table.note} {table.aside}".strip()),
            "",
        ]
    )


def as_latex(table: Table) -> str:
    kept = [column for column in range(len(table.header) - 1) if column not in table.minor]
    header = [table.header[0], *(table.header[column + 1] for column in kept)]
    rows = [[(name, False), *((cells[c].shown, cells[c].place == 1) for c in kept)] for name, cells in table.rows]
    return floats(f"{table.title}. {table.note}", header, rows)


def as_csv(table: Table) -> str:
    """Numbers are unrounded, and each has a column of its own."""
    header, rows = [table.header[0]], [[name] for name, _ in table.rows]
    for number, title in enumerate(table.header[1:]):
        cells = [cells[number] for _, cells in table.rows]
        for part in dict.fromkeys(part for cell in cells for part in cell.values) or [None]:
            header.append(f"{title} {part or ''}".strip())
            for row, cell in zip(rows, cells, strict=True):
                row.append(cell.text if part is None else cell.values.get(part, ""))  # type: ignore[arg-type]
        if any(cell.mark for cell in cells):
            header.append(f"{title} model")
            for row, cell in zip(rows, cells, strict=True):
                row.append("personal" if cell.mark else "global" * bool(cell.values))
    print_table(text := io.StringIO(), header, rows)
    return text.getvalue()


def as_text(table: Table) -> str:
    rows = ([_one_line(text) for text in (name, *(cell.shown for cell in cells))] for name, cells in table.rows)
    marks = dict.fromkeys(cell.mark for _, cells in table.rows for cell in cells if cell.mark)
    lines = [_one_line(table.title), text_table(list(map(_one_line, table.header)), rows)]
    return "\n".join([*lines, *(f"{mark} {_MARKS[mark]}" for mark in marks)])


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]+", " ", text)
