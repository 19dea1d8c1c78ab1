"""Early stopping, and the round with the best validation score."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fedcv.engine.message import Tensors
from fedcv.errors import listing, require, suggestion
from fedcv.run.federation import Federation
from fedcv.run.history import History
from fedcv.storage.checkpoint import BEST, read_server_state, read_weights, remove_checkpoints, save_checkpoint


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

    def merit(self, scores: dict[str, float]) -> float:
        """Higher is better. A score that is missing, or not a number, is the worst."""
        value = scores.get(self.monitor, float("nan")) * (1 if self.mode == "max" else -1)
        return value if value == value else -float("inf")

    def should_stop(self, history: History) -> bool:
        if not history.scores:
            return False
        known = [name for name in history.scores if name.startswith("val/")]
        require(
            self.monitor in known,
            f"trainer.monitor: there is no score {self.monitor}.{suggestion(self.monitor, known)} "
            f"The validation scores are {listing(known)}.",
        )
        merits = [self.merit(row) for row in history.rows if self.monitor in row]
        return len(merits) - 1 - merits.index(max(merits)) >= self.patience


class BestRound:
    """Keeps a checkpoint of the best round, with its global model. Each of the run's checkpoints holds it too.

    Args:
        folder: Where it may keep that between checkpoints.

    Attributes:
        path: The checkpoint, if there is one.
    """

    def __init__(self, stopping: EarlyStopping, federation: Federation, folder: Path) -> None:
        self._stopping, self._federation, self._folder = stopping, federation, folder
        self.path: Path | None = None
        self.round, self._merit = 0, -float("inf")

    def adopt(self, checkpoint: Path) -> None:
        """Take the one that a checkpoint of the run holds."""
        if (checkpoint / BEST).is_dir():
            self.path, state = checkpoint / BEST, read_server_state(checkpoint / BEST)
            self.round, self._merit = state["server"]["round"], self._stopping.merit(state["history"]["scores"])

    def offer(self, weights: Tensors, state: dict[str, Any], latest: Path | None) -> None:
        """After a scoring, with the global model, what a checkpoint would hold, and the run's latest checkpoint.

        Of equal rounds the first counts.
        """
        federation, merit = self._federation, self._stopping.merit(state["history"]["scores"])
        if not federation.can_rewind():
            self.path = None
        elif self.path is None or merit > self._merit:
            self.round, self._merit = federation.server.round, merit
            completed = {name: t for name, t in weights.items() if t is not federation.server.weights.get(name)}
            state = state | {"completed": completed}  # what on_global_model has put in the global model
            earlier = latest, self.path
            self.path = save_checkpoint(self._folder, self.round, state, federation.client_states, earlier=earlier)
            remove_checkpoints(self._folder, keep=1)

    def rewind(self) -> tuple[Tensors, History]:
        """Give the server and the clients that round's tensors, and return its global model and history.

        Traffic, the count of rounds and the callbacks' state stay, since later rounds have cost what they have.
        """
        assert self.path is not None
        federation, then = self._federation, read_server_state(self.path)
        then["server"]["catalogue"]["weights"] = read_weights(self.path, then)
        now = federation.state_dict()
        now["server"] |= {key: then["server"][key] for key in ("catalogue", "local")}
        federation.load_state_dict(now)
        for client_id in federation.server.samples:
            federation.client_states.put(client_id, {})
        federation.client_states.adopt(self.path, then["clients"])
        completed = {name: tensor.to(federation.server.device) for name, tensor in then["completed"].items()}
        return federation.server.weights | completed, History(**then["history"])
