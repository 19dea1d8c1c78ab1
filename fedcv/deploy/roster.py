"""Who takes part in a deployment, and what they have agreed."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from fedcv.data.policy import SitePolicy, strictest
from fedcv.data.sites import FederatedDataModule, Site
from fedcv.data.tables import natural_key
from fedcv.deploy.dispatcher import Dispatcher
from fedcv.deploy.envelope import Envelope
from fedcv.deploy.queue import new_run_name
from fedcv.errors import FedCVError, listing, require
from fedcv.run.setup import Setup
from fedcv.storage.digests import digest

SPENT_RECORDS = "spent records"
"""The topic of a site's remark on those that have no privacy budget left."""


class Holding(NamedTuple):
    """What the server knows of one ``Site``. A machine has one for each of its clients and unseen cameras."""

    name: str
    samples: int
    validates: bool
    tests: bool
    groups: list[str]
    fingerprint: str

    @classmethod
    def of(cls, site: Site) -> "Holding":
        samples = 0 if site.train is None else site.samples
        scores = site.validate is not None, site.test is not None
        return cls(site.name, samples, *scores, list(site.groups), site.fingerprint)

    def without_data(self) -> Site:
        train, validate, test = (() if has else None for has in (self.samples, self.validates, self.tests))
        return Site(self.name, train, self.samples, validate, test, tuple(self.groups), self.fingerprint)


@dataclass
class Roster:
    """Checkpoints hold its ``record``, so a restarted server need not wait for every site.

    Attributes:
        record: The run's name, and by site its policy, offer, holdings and remarks.
        owners, holdings: By site id. Clients come first, and names are in natural order, as in a simulation.
    """

    settings: dict[str, Any]
    agreement: dict[str, Any]
    policy: SitePolicy
    record: dict[str, Any]

    def __post_init__(self) -> None:
        held = [(site, Holding(*row)) for site, entry in self.record["sites"].items() for row in entry["holdings"]]
        held.sort(key=lambda pair: (not pair[1].samples, natural_key(pair[1].name)))
        self.owners, self.holdings = [site for site, _ in held], [holding for _, holding in held]
        first: dict[str, str] = {}
        for site, holding in held:
            other = first.setdefault(holding.name, site)
            require(other == site, f"Sites {other} and {site} both hold {holding.name}. Give each its own name.")
        self.key = digest([self.settings, self.agreement, self.record])
        """A site that has been introduced under another key must be introduced again."""

    def introduction(self, site: str) -> Envelope:
        ids = {self.holdings[i].name: i for i, owner in enumerate(self.owners) if owner == site}
        known = self.record["sites"][site]
        return {
            "settings": self.settings,
            "agreement": self.agreement,
            "policy": asdict(self.policy),
            "run": self.record["run"],
            "ids": ids,
            "known": known,
        }


def gather(dispatcher: Dispatcher, setup: Setup, settings: dict[str, Any], record: dict[str, Any] | None) -> Roster:
    """Come to an agreement with the sites, and put the run under the strictest of their policies.

    The sites of an earlier ``record`` are asked only for their policy. One that does not answer keeps the one it had.
    """
    record = record or {"run": dispatcher.briefing.get("run") or new_run_name(), "sites": {}}
    known = record["sites"]
    gone = known.keys() - set(dispatcher.sites)
    require(not gone, f"This run began with the site {listing(sorted(gone))}, which is no longer among the sites.")
    new = [site for site in dispatcher.sites if site not in known]
    dispatcher.trainers = {site for site in known if any(Holding(*row).samples for row in known[site]["holdings"])}

    def ask(sites: Iterable[str], key: str, kind: type, everyone: bool = True, **given: Any) -> dict[str, Envelope]:
        request = dispatcher.briefing | {"ask": key, "settings": settings, "run": record["run"], **given}
        answers = dispatcher.ask(dict.fromkeys(sites, request), everyone=everyone)
        for site, answer in answers.items():
            require(isinstance(answer.get(key), kind), f"Site {site} did not send its {key} in a readable form.")
        return answers

    try:
        stated = ask(known, "policy", dict, everyone=False) | ask(new, "policy", dict)
        entries = {
            site: known.get(site, {}) | stated.get(site, {}) for site in sorted(dispatcher.sites, key=natural_key)
        }
        policy = strictest(SitePolicy(**entry.get("policy", {})) for entry in entries.values())
        setup.enforce(policy)
        for site, answer in ask(new, "offer", dict).items():
            entries[site] |= answer | {"offered_under": digest(entries[site]["policy"])}
        offers, data = {site: entry["offer"] for site, entry in entries.items()}, setup.data
        agreement = data.agree(offers) if isinstance(data, FederatedDataModule) else {"description": {}}
        for site, answer in ask(new, "holdings", list, agreement=agreement, policy=asdict(policy)).items():
            entries[site] |= answer
        return Roster(settings, agreement, policy, {"run": record["run"], "sites": entries})
    except (KeyError, TypeError) as error:
        raise FedCVError(f"What the sites said of their data cannot be used: {error!r}.") from error
