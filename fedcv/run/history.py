"""The rows of metrics that a run has produced."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedcv.data.tables import write_table


@dataclass
class History:
    rows: list[dict[str, float]] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    """The latest validation and test scores."""
    clients: dict[str, Any] = field(default_factory=dict)
    """What the summary says of the clients' scores, once the run is over."""

    def write(self, path: Path) -> None:
        columns = list({name: None for row in self.rows for name in row})
        write_table(path, columns, ([row.get(name, "") for name in columns] for row in self.rows))
