"""The HTML page. It has no script, and refers to nothing outside itself."""

from dataclasses import dataclass

from fedcv.report.figures import Figure
from fedcv.report.formats import TEMPLATES, Table


@dataclass
class Part:
    title: str
    overview: list[Table | Figure]
    details: list[Table | Figure]


def render_page(title: str, remarks: list[str], parts: list[Part]) -> str:
    return TEMPLATES.get_template("page.html").render(title=title, remarks=remarks, parts=parts) + "\n"
