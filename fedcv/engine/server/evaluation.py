"""Scoring a federation. It changes no state, so training does not depend on how often it happens."""

from collections import defaultdict
from collections.abc import Iterator

from fedcv.data.sites import Site
from fedcv.engine.message import SCORES, VALIDATE, Message, Tensors
from fedcv.engine.scores import merge_scores
from fedcv.engine.server.round import Rounds


def evaluate(rounds: Rounds, sites: list[Site], exchange: str, global_model: Tensors) -> dict[str, float]:
    """Clients score their own models, and other sites the global one. Validation scores start with ``val/``."""
    validating = exchange == VALIDATE
    reports: dict[str, list[Tensors]] = defaultdict(list)
    messages = scoring_messages(rounds, sites, exchange, global_model)
    for site_id, reply in rounds.transport.deliver(exchange, messages, lambda *_: {}):
        for group in sites[site_id].groups:
            reports[group].append(reply[SCORES])
    return {
        "/".join(part for part in ("val" if validating else "", group, name) if part): value
        for group in sorted(reports, key=lambda group: ("/" in group, group))
        for name, value in merge_scores(rounds.server.model, reports[group]).items()
    }


def scoring_messages(
    rounds: Rounds, sites: list[Site], exchange: str, global_model: Tensors
) -> Iterator[tuple[int, Message]]:
    whole = None
    for site_id, site in enumerate(sites):
        if (site.validate if exchange == VALIDATE else site.test) is None:
            continue
        if site_id in rounds.server.samples:
            yield site_id, rounds.versions.lacking(site_id, rounds.server.local)
        else:
            whole = whole or rounds.versions.pack(global_model)
            yield site_id, whole
