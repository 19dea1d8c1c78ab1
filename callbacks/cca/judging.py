"""The queries that measure candidate solutions without labels, and that let them vote."""

import torch
from torch import Tensor
from torch.nn import functional as F

from callbacks.cca.queries import Choices, ClusterSums, Parts, Step, Totals
from callbacks.cca.site import Samples
from fedclust.cca import CCAClient
from fedcv import Client, Summands, Total

_VOTES = "cca/votes"


class Judge(Choices):
    """It also sums the linear codes by cluster, and has a client keep its samples' clusters under a number.

    The ``leads`` are how far the samples' highest scores lie above their second highest, and above their mean.
    """

    number: int

    def totals(self, model: CCAClient) -> Totals:
        totals = super().totals(model) | {"leads": Total((2,))}
        for view in range(len(model.widths)):
            sums = Total((model.view_map(view).components,), self.count, dtype=None)
            totals |= {f"sums/{view}": sums, f"counts/{view}": Total((), self.count)}
        return totals

    def summands(self, client: Client) -> Parts:
        samples, kept = Samples(client), client.read_state("cca/search")
        client.state[f"{_VOTES}/{self.number}"] = {"clusters": kept["clusters"].short()}
        for view in samples.views:
            own, ones = (
                kept["clusters"].where(samples.present[:, view] & kept["used"], -1),
                torch.ones_like(samples.weights),
            )
            yield {f"sums/{view}": Summands(samples.code(view), group=own), f"counts/{view}": Summands(ones, group=own)}
        scores = Samples(client, self.kernel).left_out_scores(self.weights, self.terms)
        whole = torch.stack(list(scores.values())).sum(0)
        first, second = whole.topk(2).values.T
        yield {"leads": Summands(torch.stack([first - second, first - whole.mean(1)], 1), group=kept["used"])}
        if samples.linked.any():
            yield from (table for *_, table in self.choices(samples, scores))


class Matches(Step):
    """A table of one candidate's clusters by each of the others'."""

    count: int
    number: int
    others: list[int]

    def totals(self, model: CCAClient) -> Totals:
        return {str(other): Total((self.count,), self.count) for other in self.others}

    def summands(self, client: Client) -> Parts:
        rows = _votes(client, self.number).where(Samples(client).present.any(1), -1)
        return (
            {str(other): Summands(F.one_hot(_votes(client, other), self.count), group=rows)} for other in self.others
        )


class Vote(ClusterSums):
    """Each sample goes to the cluster that has most votes.

    Attributes:
        voters: The candidates' numbers.
        strengths: What each one's vote counts.
        groups: For each, the cluster that each of its own stands for [voters, K].
    """

    inverses: dict[int, Tensor]
    voters: list[int]
    strengths: list[float]
    groups: Tensor

    def summands(self, client: Client) -> Parts:
        taken = client.read_state("cca/embedding")["taken"]
        votes = torch.zeros(len(taken), self.count, device=taken.device)
        rows = torch.arange(len(taken), device=taken.device)
        for number, strength, groups in zip(self.voters, self.strengths, self.groups, strict=True):
            votes[rows, groups[_votes(client, number)]] += strength
        yield Samples(client, self.kernel).start_search(votes.argmax(1), taken, self.inverses)


class Spread(Step):
    """In some directions of the linear codes: the samples' second moment, and their sum in each of the last clusters.

    It takes the samples that have the ``view``, or else those that have several.
    """

    count: int
    width: int
    directions: dict[int, Tensor]
    view: int | None

    def totals(self, model: CCAClient) -> Totals:
        moment = Total((self.width,) * 2, self.count, pooled=True, symmetric=True)
        return {"moment": moment, "sums": Total((self.width,), self.count), "counts": Total((), self.count)}

    def summands(self, client: Client) -> Parts:
        samples = Samples(client)
        points = samples.points(self.directions)
        own = client.read_state("cca/search")["clusters"].where(samples.having(self.view), -1)
        yield {
            "moment": Summands(points, points, own),
            "sums": Summands(points, group=own),
            "counts": Summands(torch.ones_like(samples.weights), group=own),
        }


def _votes(client: Client, number: int) -> Tensor:
    return client.read_state(f"{_VOTES}/{number}")["clusters"].long()


QUERIES = (Judge, Matches, Vote, Spread)
