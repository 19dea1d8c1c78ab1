"""Letting clients with labels lead those without."""

import torch
from lightning.pytorch import LightningModule

from fedcv import Callback, Client, Server, Stage
from fedcv.errors import require, require_rate
from fedcv.video import ActionClient


class LabelsFirst(Callback):
    """Clients with no labels sit out until the prototypes are worth following, and then count for less.

    Under Adam a client takes steps of full size however its terms are weighted, so only the server can hold it back.
    Each client sends its number of labelled samples, once.

    Args:
        start: The share of the rounds that pass before clients with no labels train.
        weight: What a sample without a label counts for in the server's means, beside one with a label.
    """

    saved = ("labelled",)
    single_replies = ("labelled",)
    any_device = True
    order = Stage.SITES  # other callbacks must know who trains

    def __init__(self, start: float = 0.4, weight: float = 0.25) -> None:
        require_rate("LabelsFirst", start=start)
        require(0 < weight <= 1, f"LabelsFirst: weight must be above 0 and at most 1, not {weight}.")
        self.start, self.weight = start, weight

    def setup(self, model: LightningModule) -> None:
        require(isinstance(model, ActionClient), "LabelsFirst is for action recognition: use it with --config clips.")
        self.labelled: dict[int, int] = {}

    def on_eligibility(self, server: Server) -> None:
        unknown, like = server.samples.keys() - self.labelled.keys(), {"labelled": {"count": torch.tensor(0)}}
        for client_id, reply in server.exchange("labelled", like, unknown) if unknown else ():
            self.labelled[client_id] = min(max(int(reply["labelled"]["count"]), 0), server.samples[client_id])
        if server.round <= self.start * server.plan.rounds:
            server.exclude([client_id for client_id, count in self.labelled.items() if not count])

    def on_round_start(self, server: Server) -> None:
        for client_id, samples in server.samples.items():
            share = self.labelled.get(client_id, 0) / samples
            server.weigh(share + self.weight * (1 - share), client_id)

    def on_request(self, client: Client) -> None:
        if client.exchange == "labelled":
            count = sum(int((labels >= 0).sum()) for _, labels in client.batches())
            client.send("labelled", {"count": torch.tensor(count)})
