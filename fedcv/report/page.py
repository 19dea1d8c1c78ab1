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
    """The remarks that are warnings stand apart, at the top."""
    page, warnings = TEMPLATES.get_template("page.html"), [text for text in remarks if text.startswith("Warning:")]
    return page.render(title=title, remarks=remarks, warnings=warnings, parts=parts) + "\n"
