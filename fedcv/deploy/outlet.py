"""A reply's last step at a real site: its scores are held to the policy, and it is described for the audit log."""

from collections.abc import Iterable, Sized
from typing import Any

from lightning.pytorch import LightningModule

from fedcv.data.sites import Site
from fedcv.deploy.audit import Entry
from fedcv.deploy.scores import without_few
from fedcv.engine.client.lightning_api import batch_length
from fedcv.engine.link import Call
from fedcv.engine.message import SCORES, SCORING, TEST, Message, Tensors, bytes_by_kind
from fedcv.engine.scores import without_samples
from fedcv.privacy.gate import MINIMUM_COUNT, Passage

EMBEDDINGS, FEW = "embeddings", "few"
"""The reasons to withhold scores."""


class Outlet:
    """For one request.

    Attributes:
        entries: For the audit log. Bytes are those that travel, and shapes those from before any masking.
        withheld: Why scores have stayed at the site.
    """

    def __init__(self, model: LightningModule, call: Call, run: str, minimum: int, send_embeddings: bool) -> None:
        self._model, self._call, self._run, self._minimum, self._embeddings = model, call, run, minimum, send_embeddings
        self.entries: list[Entry] = []
        self.withheld: set[str] = set()

    def let_out(self, site: Site, reply: Message, passage: Passage | None) -> Message:
        call, passage = self._call, passage or Passage(None, {}, 0, None, [])
        samples, protection = passage.samples, passage.protection
        if reply.get(SCORES):
            scored = _count(site.test if call.exchange == TEST else site.validate) if call.exchange in SCORING else 0
            reply = reply | {SCORES: self._scores(reply[SCORES], scored or site.samples)}
            if reply[SCORES] and not samples:
                samples, protection = scored or site.samples, [MINIMUM_COUNT] * (self._minimum > 1)
        sizes = bytes_by_kind(reply)
        shapes = {kind: passage.shapes.get(kind) or [list(t.shape) for t in reply[kind].values()] for kind in sizes}
        self.entries.append(
            {"run": self._run, "message": "reply", "round": call.round, "exchange": call.exchange}
            | {"query": passage.query, "client": site.name, "bytes": sum(sizes.values())}
            | {"kinds": {kind: {"bytes": size, "shapes": shapes[kind]} for kind, size in sizes.items()}}
            | {"samples": samples, "fewest_in_a_row": passage.fewest, "protection": protection}
        )
        return reply

    def _scores(self, report: Tensors, samples: int) -> Tensors:
        sent = report if self._embeddings else without_samples(self._model, report)
        self.withheld.update([EMBEDDINGS] * (len(sent) < len(report)))
        if self._minimum > 1:
            sent, some = without_few(self._model, sent, samples, self._minimum)
            self.withheld.update([FEW] * some)
        return sent


def _count(loader: Iterable[Any] | None) -> int:
    """A loader may draw only some of its data set, so its sampler counts first."""
    for holder in (getattr(loader, "sampler", None), getattr(loader, "dataset", None)):
        if isinstance(holder, Sized):
            return len(holder)
    return sum(map(batch_length, loader or ()))
