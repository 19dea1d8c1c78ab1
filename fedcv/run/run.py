"""One run of a federation: rounds, scores, checkpoints and results."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from lightning.fabric.loggers import Logger

from fedcv.engine.message import Tensors
from fedcv.engine.server.evaluation import has_global_model
from fedcv.errors import listing, require
from fedcv.privacy.history import add_to_summary
from fedcv.run.best import BestRound, EarlyStopping
from fedcv.run.federation import Federation
from fedcv.run.folders import recorded_options
from fedcv.run.history import History
from fedcv.storage.checkpoint import BEST, load_checkpoint, remove_checkpoints, save_checkpoint
from fedcv.storage.run_folder import FORMAT_VERSION, RunFolder
from fedcv.system.console import format_bytes, progress

_MAX_EMPTY_ROUNDS = 5
_SECONDS_BETWEEN_STATUSES = 0.1


@dataclass
class Run:
    federation: Federation
    folder: RunFolder | None
    loggers: list[Logger]
    stopping: EarlyStopping | None
    evaluate_every: int
    checkpoint_every: int
    keep_checkpoints: int
    show_progress: bool
    history: History = field(default_factory=History)
    best: BestRound | None = None
    _shown: float = 0.0
    _ended: int = 0
    _latest: Path | None = None

    def restore(self, checkpoint: Path) -> None:
        state = load_checkpoint(checkpoint, self.federation.identity, self.federation.client_states)
        then = state.get("fixed") or recorded_options(RunFolder(checkpoint.absolute().parents[1]))
        for name, now in self.federation.fixed_options().items():
            require(
                then.get(name, now) == now,
                f"{name} was {then.get(name)} in {checkpoint}, and is now {now}. A run cannot continue with another. "
                "Restore it, or start a new run.",
            )
        self.federation.load_state_dict(state)
        self.history, self._latest = History(**state["history"]), checkpoint
        if self.best:
            self.best.adopt(checkpoint)

    def finish(self) -> dict[str, Any]:
        """Run the rounds that are left, leave the global model in the module, and return the summary."""
        federation, server, weights = self.federation, self.federation.server, None
        with progress("Round", server.plan.rounds, server.round, self.show_progress) as advance:
            while not self.is_over():
                weights = self._round(partial(self._show_replies, advance))
                advance(1, self._status())

        # A run that was resumed after its last round may have to ask for the model again. That is not its cost.
        cost = {"bytes_per_client": server.traffic.bytes_per_client, "bytes_by_kind": server.traffic.by_kind}
        weights = self.final_model(weights)
        if self._best_is_earlier():
            self._score_variants(weights)
        federation.finish(weights)
        federation.take_notes()
        if self.folder is not None:
            self.history.write(self.folder.metrics)
            federation.export(weights, self.folder)
        summary = {
            "format_version": FORMAT_VERSION,
            "rounds": server.round,
            "stopped_early": server.round < server.plan.rounds,
            "clients": len(server.samples),
            "parameters": sum(tensor.numel() for tensor in server.parameters.values()),
            **cost,
            "scoring_bytes": sum(server.traffic.scoring.values()),
            "scoring_bytes_by_kind": dict(sorted(server.traffic.scoring.items())),
            "seconds": round(sum(row["seconds"] for row in self.history.rows), 3),
            "metrics": self.history.scores,
            **self.history.clients,
            "protection": federation.protection,
            **federation.summary(),
        }
        if diverged := sum(row.get("diverged_replies", 0) for row in self.history.rows):
            summary["remarks"]["diverged"] = f"{diverged:.0f} of the clients' replies were not finite, and were dropped"
        if self.stopping and self.best and self.best.path:
            summary["best_round"] = self.best.round
            summary["remarks"]["model"] = (
                f"it and its scores are those of the round with the best {self.stopping.monitor}"
            )
        kept = sorted(name for name in server.local - server.frozen if weights[name] is server.parameters.get(name))
        if kept and has_global_model(federation.rounds, weights):
            remark = (
                f"{listing(kept, 3)} never left the clients, so the global model has the values that they began with"
            )
            summary["remarks"]["local layers"] = remark
        for callback in server.callbacks:
            callback.on_summary(server, summary)
        if origin := federation.setup.origin:
            summary["init_from"], summary["remarks"]["start"] = origin.path, f"from the model of {origin.path}"
            add_to_summary(summary, federation.setup.notes.get("privacy", []))
        if self.folder is not None:
            self.folder.write_summary(summary)
        return summary

    def final_model(self, last: Tensors | None = None) -> Tensors:
        """The global model of the last round; or that of the best, to which the run then returns."""
        if not (self.best and self._best_is_earlier()):
            return last or self.federation.server.global_model()
        weights, then = self.best.rewind()
        self.history.scores, self.history.clients = then.scores, then.clients
        return weights

    def has_progress(self, since: int, trained: bool) -> bool:
        """Whether a round has ended after so many; with ``trained``, one in which the model took a step."""
        return any(row.get("replies") or not trained for row in self.history.rows[since : self._ended])

    def is_over(self) -> bool:
        server = self.federation.server
        return server.round >= server.plan.rounds or bool(self.stopping and self.stopping.should_stop(self.history))

    def _round(self, on_reply: Callable[[], None]) -> Tensors | None:
        """Train, score and save. Return the global model if this round needed one."""
        server, started = self.federation.server, time.perf_counter()
        logs = self.federation.run_round(on_reply)
        last = server.round == server.plan.rounds
        self._require_progress([row["replies"] for row in (*self.history.rows, logs) if "replies" in row], last)
        weights = None
        scores: dict[str, float] = {}
        if last or server.round % self.evaluate_every == 0:
            weights, scores = self.federation.score()
            self.history.scores = scores
        seconds = round(time.perf_counter() - started, 4)
        row = {"round": server.round, "seconds": seconds, "bytes_per_client": server.traffic.bytes_per_client}
        self.history.rows.append(row | scores | logs)
        over = self.is_over()
        if weights is not None and self.best:
            self.history.clients = self.federation.client_scores()
            self.best.offer(weights, self._state(), self._latest)
        if weights is not None and over and not self._best_is_earlier():
            self.history.clients = self.federation.client_scores()
            self._score_variants(weights)
            self.history.rows[-1] = row | scores | logs

        if self.folder is not None:
            if server.round % self.checkpoint_every == 0 or over:
                self._save(self.folder.checkpoints)
            self.history.write(self.folder.metrics)
        self._ended = len(self.history.rows)
        for logger in self.loggers:
            logger.log_metrics(self.history.rows[-1], step=server.round)
            logger.save()
        return weights

    def _best_is_earlier(self) -> bool:
        return bool(self.best and self.best.path and self.best.round < self.federation.server.round)

    def _score_variants(self, weights: Tensors) -> None:
        self.history.scores |= self.federation.score_variants(weights)
        self.history.clients["by_client"] |= self.federation.client_scores()["by_client"]

    def _state(self) -> dict[str, Any]:
        state = {"identity": self.federation.identity, "history": asdict(self.history)}
        return state | self.federation.state_dict() | {"fixed": self.federation.fixed_options()}

    def _save(self, folder: Path) -> None:
        federation, best = self.federation, self.best.path if self.best else None
        clients, earlier = federation.client_states, (self._latest, best)
        self._latest = saved = save_checkpoint(folder, federation.server.round, self._state(), clients, best, earlier)
        if self.best and best:
            self.best.path = saved / BEST  # its earlier place may be a checkpoint that goes now
        remove_checkpoints(folder, keep=self.keep_checkpoints)

    def _require_progress(self, replies: list[float], last: bool) -> None:
        """``replies`` has the number of accepted ones for each round in which any client was asked to train."""
        recent = replies if last else replies[-_MAX_EMPTY_ROUNDS:]
        require(
            any(recent) or len(recent) < (1 if last else _MAX_EMPTY_ROUNDS),
            f"No client has sent a usable update for {min(len(replies), _MAX_EMPTY_ROUNDS)} rounds (the last: "
            f"{self.federation.rounds.transport.last_fault}). If training diverged, lower the learning rate or set "
            "trainer.gradient_clip_val.",
        )
        require(
            replies or not last or not self.federation.server.plan.trains,
            "No client was asked to train in any round: the callbacks left none eligible, or sampled none.",
        )

    def _show_replies(self, advance: Callable[..., None]) -> None:
        server = self.federation.server
        if time.monotonic() - self._shown > _SECONDS_BETWEEN_STATUSES:
            advance(0, f"{self._status()}  replies {len(server.accepted)}/{len(server.sampled)}")
            self._shown = time.monotonic()

    def _status(self) -> str:
        server, scores = self.federation.server, self.history.scores
        wanted = (self.stopping.monitor,) if self.stopping else getattr(server.model, "headline_scores", ())
        name = next((name for name in (*wanted, *scores) if name in scores), None)
        score = f"{name} {scores[name]:.3f}  " if name else ""
        return f"{score}{format_bytes(server.traffic.bytes_per_client)} per client"
