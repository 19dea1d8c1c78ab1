"""The HTML page. It has no script, and refers to nothing outside itself."""

from dataclasses import dataclass
from html import escape
from itertools import groupby

from fedcv.report.figures import Figure
from fedcv.report.formats import Table, as_html

_STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; color: #1b1b1b; background: #fff; max-width: 76rem; margin: auto;
  padding: 0.5rem 1rem 3rem }
h1, h2, h3, p, li { overflow-wrap: anywhere }
h2 { border-top: 2px solid #1b1b1b; padding-top: 0.6rem; margin-top: 2.5rem }
h3 { font-size: 1.05rem; margin: 1.6rem 0 0.5rem }
section p { color: #505050; font-size: 0.875rem; max-width: 46rem; margin: 0.5rem 0 }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums }
th, td { padding: 0.25rem 0.6rem; text-align: right; border-bottom: 1px solid #e4e4e4 }
td { white-space: nowrap }
thead th { border-bottom: 1px solid #1b1b1b; vertical-align: bottom }
tr > :first-child { text-align: left; position: sticky; left: 0; background: #fff; padding-left: 0; min-width: 6.5rem;
  max-width: min(22rem, 40vw); overflow-wrap: break-word }
tbody th { font-weight: 400 }
.heat th, .heat td { padding: 0.1rem 0.35rem; text-align: center; min-width: 1.3rem; font-size: 0.85rem }
.heat tbody th { text-align: left; white-space: nowrap; overflow: hidden; text-overflow: ellipsis }
.upright thead th + th span { writing-mode: vertical-rl; rotate: 180deg; white-space: nowrap; font-weight: 400 }
.figures { display: grid; gap: 0 2rem; grid-template-columns: repeat(auto-fill, minmax(min(100%, 23rem), 1fr)) }
.figures svg { width: 100%; max-width: 32rem; height: auto }
"""


@dataclass
class Part:
    title: str
    overview: list[Table | Figure]
    details: list[Table | Figure]


def render_page(title: str, remarks: list[str], parts: list[Part]) -> str:
    lines = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body><h1>{escape(title)}</h1>",
        "<ul>" + "".join(f"<li>{escape(remark)}</li>" for remark in remarks) + "</ul>" if remarks else "",
    ]
    for part in parts:
        lines += _section(part.title, part.overview)
        lines += _section(f"{part.title}, in detail" if part.title else "In detail", part.details)
    return "\n".join([*lines, "</body></html>\n"])


def _section(title: str, items: list[Table | Figure]) -> list[str]:
    lines = [f"<h2>{escape(title)}</h2>"] if title and items else []
    for drawn, alike in groupby(items, lambda item: isinstance(item, Figure)):
        html = "\n".join(_figure(item) if isinstance(item, Figure) else as_html(item) for item in alike)
        lines.append(f'<div class="figures">{html}</div>' if drawn else html)
    return lines


def _figure(figure: Figure) -> str:
    svg = figure.svg.replace("<svg", f'<svg role="img" aria-label="{escape(figure.title)}"', 1)
    return f"<section><h3>{escape(figure.title)}</h3>{svg}<p>{escape(figure.note)}</p></section>"
