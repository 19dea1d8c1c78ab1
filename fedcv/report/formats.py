"""A table, and its forms as HTML, Markdown, CSV, LaTeX and plain text. In each, users' text stays text."""

import io
import re
from dataclasses import dataclass, field
from html import escape

from fedcv.data.tables import print_table

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ these would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "−": "$-$",
    "²": r"\textsuperscript{2}",
}


@dataclass
class Cell:
    """``values`` are its numbers in a CSV, by what they add to the column's name. ``place`` is 1 for the best."""

    text: str = ""
    values: dict[str, float] = field(default_factory=dict)
    place: int = 0
    shade: float = 0.0


@dataclass
class Table:
    """Each row has a name, under the header's first entry, and then its cells."""

    title: str
    header: list[str]
    rows: list[tuple[str, list[Cell]]]
    note: str = ""
    heat: bool = False


def as_html(table: Table) -> str:
    def cell(one: Cell) -> str:
        text = {1: "<strong>{}</strong>", 2: "<u>{}</u>"}.get(one.place, "{}").format(escape(one.text))
        shade = f' style="background:rgb(0 114 178/{0.6 * one.shade:.2f})"' if one.shade else ""
        return f"<td{shade}>{text}</td>"

    upright = table.heat and len(table.header) > 5 and max(map(len, table.header[1:])) > 3
    head = "".join(f'<th scope="col"><span>{escape(name)}</span></th>' for name in table.header)
    body = "\n".join(f'<tr><th scope="row">{escape(n)}</th>{"".join(map(cell, cells))}</tr>' for n, cells in table.rows)
    return (
        f'<section><h3>{escape(table.title)}</h3><div class="scroll" tabindex="0">'
        f'<table class="{"heat" * table.heat}{" upright" * upright}"><thead><tr>{head}</tr></thead>\n'
        f"<tbody>{body}</tbody></table></div><p>{escape(table.note)}</p></section>"
    )


def as_markdown(table: Table) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", escape(_one_line(text), quote=False))

    lines = [[plain(name) for name in table.header], ["---", *["--:"] * (len(table.header) - 1)]]
    for name, cells in table.rows:
        lines.append([plain(name), *({1: "**{}**", 2: "*{}*"}.get(c.place, "{}").format(plain(c.text)) for c in cells)])
    return "\n".join(
        [f"### {plain(table.title)}\n", *(f"| {' | '.join(line)} |" for line in lines), "", plain(table.note), ""]
    )


def as_latex(table: Table) -> str:
    def plain(text: str) -> str:
        return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(character, character) for character in _one_line(text)))

    marks = {1: "\\textbf{{{}}}", 2: "\\underline{{{}}}"}
    rows = [[plain(n), *(marks.get(c.place, "{}").format(plain(c.text)) for c in cells)] for n, cells in table.rows]
    head, *body = (" & ".join(row) + r" \\" for row in [list(map(plain, table.header)), *rows])
    lines = [r"% Needs \usepackage{booktabs}", r"\begin{table}", r"\centering"]
    lines += [
        f"\\caption{{{plain(f'{table.title}. {table.note}')}}}",
        f"\\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
    ]
    return "\n".join(
        [*lines, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    )


def as_csv(table: Table) -> str:
    """Numbers are unrounded, and each has a column of its own."""
    header, rows = [table.header[0]], [[name] for name, _ in table.rows]
    for number, title in enumerate(table.header[1:]):
        cells = [cells[number] for _, cells in table.rows]
        for part in dict.fromkeys(part for cell in cells for part in cell.values) or [None]:
            header.append(f"{title} {part or ''}".strip())
            for row, cell in zip(rows, cells, strict=True):
                row.append(cell.text if part is None else cell.values.get(part, ""))  # type: ignore[arg-type]
    print_table(text := io.StringIO(), header, rows)
    return text.getvalue()


def as_text(table: Table) -> str:
    lines = [
        list(map(_one_line, line)) for line in (table.header, *([n, *(c.text for c in cs)] for n, cs in table.rows))
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines)
    return "\n".join([_one_line(table.title), *padded])


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]+", " ", text)
