"""Weighing groups of features by how well they carry over to another camera.

Features that tell the training scenes apart do well on held-out clips of those scenes, and badly on any other. So each
camera in turn is scored by a regression on the rest. That needs only the sums ZᵀZ and YᵀZ, for a few columns Z of each
group. A client takes its own part out of the totals itself, so that the server sees no one site's.
"""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from callbacks.ridge.queries import PENALTIES, Parts, action_model, kept_features
from fedcv import Client, Query, Server, Summands, Total
from fedcv.video import ActionClient

_COLUMNS = 192  # of a group, at most
_LEVELS = (1.0, 0.1, 0.01)  # of a group's share in the kernel
_MOST_CANDIDATES = 81


class Sketch(Query):
    """ZᵀZ and YᵀZ over the labelled clips."""

    def totals(self, model: ActionClient) -> dict[str, Total]:
        width = len(_owners(model)) + 1
        gram = Total((width, width), model.num_classes, pooled=True, symmetric=True)
        return {"gram": gram, "sums": Total((width,), model.num_classes)}

    def summands(self, client: Client) -> Parts:
        rows, labels = _sketched(client), client.read_state("ridge")["labels"]
        yield {"gram": Summands(rows, rows, labels), "sums": Summands(rows, group=labels)}


class HeldOutErrors(Query):
    """For each candidate and penalty, the squared error on a client's clips of a regression that has not seen them.

    Attributes:
        gram, sums: The totals of ``Sketch``, as they travel.
        with_own: Whether this client's clips are in those.
        alone: There is no other camera, so only the usual fifth of the clips is held out.
    """

    gram: Tensor
    sums: Tensor
    with_own: bool
    alone: bool

    def totals(self, model: ActionClient) -> dict[str, Total]:
        return {"errors": Total((len(_candidates(model)), len(PENALTIES)), model.num_classes, pooled=True)}

    def summands(self, client: Client) -> Parts:
        model, kept, rows = action_model(client), client.read_state("ridge"), _sketched(client).double()
        labels, gram = kept["labels"], Sketch().totals(model)["gram"].unpacked(self.gram).double()
        held, sums = kept["held"] if self.alone else labels >= 0, self.sums.double()
        aims = F.one_hot(labels.clamp(min=0), model.num_classes).double()
        if self.with_own:  # a minimum count gives each clip the same weight in these errors as in those totals
            counted = client.weighting.get("errors")
            own = rows * (held if counted is None else held * counted.samples)[:, None]
            gram, sums = gram - own.T @ rows, sums - aims.T @ own
        errors = rows.new_zeros(len(rows), len(_candidates(model)), len(PENALTIES), dtype=torch.float32)
        scored = held & (sums[labels, -1] > 0.05)  # a class that only this camera has says nothing
        for number, shares in enumerate(_candidates(model).to(rows) if scored.any() else ()):
            for place, penalty in enumerate(PENALTIES):
                penalties = F.pad(penalty / shares[_owners(model)], (0, 1))  # the last weight is the bias
                weights = torch.linalg.solve_ex(gram + penalties.diag(), sums.T).result
                errors[scored, number, place] = (rows[scored] @ weights - aims[scored]).square().sum(1).float()
        yield {"errors": Summands(errors.nan_to_num().clamp(max=4), group=labels)}


class Reweigh(Query):
    """Has a client multiply the groups of its features by these factors."""

    factors: Tensor

    def summands(self, client: Client) -> tuple[()]:
        widths = self.factors.new_tensor(action_model(client).kernel.widths, dtype=torch.long)
        client.state["ridge features"] = {"values": kept_features(client) * self.factors.repeat_interleave(widths)}
        return ()


QUERIES = (Sketch, HeldOutErrors, Reweigh)


def weigh_groups(server: Server) -> None:
    """Set the groups' factors, in the model and in the features that clients have kept without any."""
    model = server.model
    assert isinstance(model, ActionClient)
    named, cameras = model.description["client_cameras"], dict[str, list[int]]()
    for client_id in server.present:
        cameras.setdefault(named[client_id] if named else "", []).append(client_id)
    form = Sketch().totals(model)["gram"]

    def errors_of(gram: Tensor, sums: Tensor, with_own: bool, clients: list[int]) -> Tensor:
        return server.ask(HeldOutErrors(form.packed(gram), sums, with_own, len(cameras) == 1), clients)["errors"]

    # Several clients can be held out together only where the server may see a camera's own sums.
    if 1 < len(cameras) < len(server.present) and server.plan.policy is None and not server.plan.summed:
        parts = [server.ask(Sketch(), clients) for clients in cameras.values()]
        gram, sums = (torch.stack([part[name] for part in parts]) for name in ("gram", "sums"))
        others = zip(gram.sum(0) - gram, sums.sum(0) - sums, cameras.values(), strict=True)
        errors = torch.stack([errors_of(gram, sums, False, clients) for gram, sums, clients in others]).sum(0)
    else:
        whole = server.ask(Sketch())
        errors = errors_of(whole["gram"], whole["sums"], True, server.present)
    if errors.any():
        server.put({"backbone.factors": _candidates(model)[errors.amin(1).argmin().cpu()].sqrt()})
    server.ask(Reweigh(server.weights["backbone.factors"]))


def _candidates(model: ActionClient) -> Tensor:
    """The groups' shares [candidates, groups], of which the largest is 1."""
    count = len(model.kernel.widths)
    levels = _LEVELS if len(_LEVELS) ** count <= _MOST_CANDIDATES else _LEVELS[::2]
    return torch.tensor([shares for shares in product(levels, repeat=count) if max(shares) == 1])


def _owners(model: ActionClient) -> list[int]:
    """The group of each column of the sketch."""
    return [group for group, width in enumerate(model.kernel.widths) for _ in range(min(width, _COLUMNS))]


def _sketched(client: Client) -> Tensor:
    """Z: evenly spread columns of each group, scaled to stand for all of them; and a column of ones."""
    parts = []
    for part in kept_features(client).split(action_model(client).kernel.widths, 1):
        count = min(width := part.shape[1], _COLUMNS)
        parts.append(part[:, torch.arange(count) * width // count] * (width / count) ** 0.5)
    return F.pad(torch.cat(parts, 1), (0, 1), value=1)
