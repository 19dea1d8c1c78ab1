"""What a real site has whatever the run, and what only its operator sets."""

import secrets
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fedcv.data.policy import SAMPLES, SINGLE_REPLIES, Refusal, SitePolicy
from fedcv.deploy.audit import AuditLog
from fedcv.engine.callback import Callback
from fedcv.engine.roles import find_summation
from fedcv.privacy import find_privacy
from fedcv.storage.files import write_text
from fedcv.storage.vault import Budget, SiteVault

if TYPE_CHECKING:
    from fedcv.deploy.keys import SiteIdentity

_EMBEDDINGS = "--send_embeddings would send each test clip's embedding, which is enough to follow a person"


@dataclass(frozen=True)
class Premises:
    """One site.

    Attributes:
        home: It gets a folder for each run, and the audit log of them all.
        policy: A run's may be stricter, and never weaker.
        budget: If it has one, it takes only runs that are private for each record, and that fit in it.
        identity: None on a plain connection.
        ledgers: The folder of the ledger that all runs with this site's key share. By default ``home``.
        shared_secret: That of all sites. On a plain connection it is empty, and so no secret.
        secret: Its own, from which the minimum count's weights are drawn. By default one that it keeps in ``home``.
    """

    name: str
    home: Path
    policy: SitePolicy
    budget: Budget | None = None
    identity: "SiteIdentity | None" = None
    ledgers: Path | None = None
    shared_secret: str | None = field(default="", repr=False)
    secret: str = field(default="", repr=False)

    @cached_property
    def audit(self) -> AuditLog:
        return AuditLog(self.home)

    def vault(self) -> SiteVault:
        return SiteVault(self.ledgers or self.home, self.home, self.budget)

    def salt(self) -> str:
        if not (path := self.home / ".salt").exists():
            self.home.mkdir(parents=True, exist_ok=True)
            write_text(path, secrets.token_hex(32))
        return path.read_text()

    def check(self, callbacks: list[Callback], send_embeddings: bool) -> None:
        """Raise ``Refusal`` for a run that this site cannot take, whatever its data."""
        if send_embeddings:
            self.policy.refuse_unless_allowed(_EMBEDDINGS, SAMPLES)
        summed = find_summation(callbacks) or SINGLE_REPLIES not in self.policy.allow
        if summed and self.identity and (refusal := self.identity.lack_of_peers()):
            raise refusal
        if (budget := self.budget) is None:
            return
        privacy = find_privacy(callbacks)
        if not privacy or privacy.unit != "sample" or privacy.epsilon > budget.epsilon or privacy.delta > budget.delta:
            limits = f"an ε of at most {budget.epsilon:g} and a δ of at most {budget.delta:g}"
            raise Refusal(f"This site takes only runs with method/dp_sample, and with {limits}.")
        if privacy.public_scores:
            self.policy.refuse_unless_allowed("public_scores would send scores that have no noise", SAMPLES)
