"""Scoring a federation. It changes no state, so training does not depend on how often it happens."""

from collections import defaultdict
from collections.abc import Iterator

from fedcv.engine.message import SCORES, VALIDATE, Message, Tensors
from fedcv.engine.scores import merge_scores
from fedcv.engine.server import Server
from fedcv.engine.sites import Site


def evaluate(server: Server, sites: list[Site], exchange: str, global_model: Tensors) -> dict[str, float]:
    """Clients score their own models, and other sites the global one. Validation scores start with ``val/``."""
    validating = exchange == VALIDATE
    reports: dict[str, list[Tensors]] = defaultdict(list)
    for site_id, reply in server.deliver(exchange, scoring_messages(server, sites, exchange, global_model), {}):
        for group in sites[site_id].groups:
            reports[group].append(reply[SCORES])
    return {
        "/".join(part for part in ("val" if validating else "", group, name) if part): value
        for group in sorted(reports, key=lambda group: ("/" in group, group))
        for name, value in merge_scores(server.model, reports[group]).items()
    }


def scoring_messages(
    server: Server, sites: list[Site], exchange: str, global_model: Tensors
) -> Iterator[tuple[int, Message]]:
    whole = None
    for site_id, site in enumerate(sites):
        if (site.validate if exchange == VALIDATE else site.test) is None:
            continue
        if site_id in server.samples:
            yield site_id, server.weights_for(site_id)
        else:
            whole = whole or server.pack(global_model)
            yield site_id, whole
