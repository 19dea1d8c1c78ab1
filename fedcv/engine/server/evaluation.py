"""Scoring a federation. It changes no state, so training does not depend on how often it happens."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean, pstdev
from typing import Any

import torch

from fedcv.data.sites import Site
from fedcv.engine.message import SCORES, VALIDATE, VARIANT, Message, Tensors
from fedcv.engine.scores import USED_PERSONAL, direction, merge_scores, without_samples
from fedcv.engine.server.round import Rounds


class Evaluation:
    """One scoring exchange. Clients score their own models, and other sites the global one.

    Args:
        variant: Ask only the clients, and have them start from the global model.

    Attributes:
        scores: By name. Validation scores start with ``val/``, and then come the variant and the group.
        personal: The groups in which a client scored something other than the global model.
    """

    def __init__(self, rounds: Rounds, sites: list[Site], exchange: str, model: Tensors, variant: str = "") -> None:
        self._server, self._sites, self._reports = rounds.server, sites, dict[int, Tensors]()
        self._start, self.personal = ("val" * (exchange == VALIDATE), variant), set[str]()
        messages, by_group = scoring_messages(rounds, sites, exchange, model, variant), defaultdict(list)
        for site_id, reply in rounds.transport.deliver(exchange, messages, lambda *_: {}):
            self._reports[site_id] = report = {key: t for key, t in reply[SCORES].items() if key != USED_PERSONAL}
            own = rounds.versions.current_at(site_id) & rounds.versions.trained_by(site_id)  # the rest it only reads
            keeps = site_id in self._server.samples and (self._server.local or own)
            if not variant and (keeps or USED_PERSONAL in reply[SCORES]):
                self.personal.update(sites[site_id].groups)
            for group in sites[site_id].groups[: 1 if variant else None]:
                by_group[group].append(report)
        self.scores = {
            self._name(group, name): value
            for group in sorted(by_group, key=lambda group: ("/" in group, group))
            for name, value in merge_scores(self._server.model, by_group[group]).items()
        }

    def by_client(self) -> dict[str, dict[str, Any]]:
        """For each score, the clients' own, with their mean, their deviation, and the mean of the worst tenth.

        Clients count equally. A ranking across sites, which keeps a value for each sample, has no part for a client.
        """
        model, found = self._server.model, defaultdict[str, dict[str, float]](dict)
        for site_id, report in self._reports.items():
            site = self._sites[site_id]
            if site_id in self._server.samples and site.groups:
                for name, value in merge_scores(model, [without_samples(model, report)]).items():
                    found[self._name(site.groups[0], name)] |= {site.name: value} if math.isfinite(value) else {}
        return {name: _spread(name, clients) for name, clients in found.items() if clients}

    def _name(self, group: str, score: str) -> str:
        return "/".join(filter(None, (*self._start, group, score)))


def evaluate(rounds: Rounds, sites: list[Site], exchange: str, global_model: Tensors) -> dict[str, float]:
    return Evaluation(rounds, sites, exchange, global_model).scores


def has_global_model(rounds: Rounds, model: Tensors) -> bool:
    """It has none if clients upload no parameter, and no callback has put their own together."""
    server = rounds.server
    trained = server.parameters.keys() - server.frozen
    own, uploaded = trained & server.local, trained - server.local - server.withheld
    return not own or bool(uploaded) or any(model[name] is not server.weights[name] for name in own)


def scoring_messages(
    rounds: Rounds, sites: list[Site], exchange: str, global_model: Tensors, variant: str = ""
) -> Iterator[tuple[int, Message]]:
    whole, shared = None, has_global_model(rounds, global_model)
    for site_id, site in enumerate(sites):
        if (site.validate if exchange == VALIDATE else site.test) is None:
            continue
        trains = site_id in rounds.server.samples
        if trains and not variant:
            yield site_id, rounds.versions.lacking(site_id, rounds.server.local)
        elif shared and trains == bool(variant):
            named = {VARIANT: {variant: torch.zeros(1, dtype=torch.uint8)}} if variant else {}
            whole = whole or rounds.versions.pack(global_model) | named
            yield site_id, whole


def _spread(score: str, clients: dict[str, float]) -> dict[str, Any]:
    values = sorted(clients.values(), key=lambda value: direction(score) * value)
    worst = fmean(values[: math.ceil(len(values) / 10)])
    return {"mean": fmean(values), "std": pstdev(values), "worst_tenth": worst, "clients": clients}
