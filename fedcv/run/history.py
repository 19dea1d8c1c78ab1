"""The rows of metrics that a run has produced, and early stopping on them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fedcv.data.tables import write_table
from fedcv.errors import listing, require, suggestion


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


@dataclass(frozen=True)
class EarlyStopping:
    """Stops once a validation score has not improved for ``patience`` evaluations. Its only state is the history."""

    monitor: str
    patience: int
    mode: Literal["max", "min"]

    def __post_init__(self) -> None:
        require(
            self.monitor.startswith("val/"),
            f"trainer.monitor must name a validation score, which starts with val/, not {self.monitor!r}: "
            "stopping on test data would inflate the test scores.",
        )

    def should_stop(self, history: History) -> bool:
        if not history.scores:
            return False
        known = [name for name in history.scores if name.startswith("val/")]
        require(
            self.monitor in known,
            f"trainer.monitor: there is no score {self.monitor}.{suggestion(self.monitor, known)} "
            f"The validation scores are {listing(known)}.",
        )
        sign = 1 if self.mode == "max" else -1
        values = [sign * row[self.monitor] for row in history.rows if self.monitor in row]
        best = max(range(len(values)), key=lambda i: values[i] if values[i] == values[i] else -float("inf"))
        return len(values) - 1 - best >= self.patience
