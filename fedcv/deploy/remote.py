"""The server's side of a deployment: a federation whose sites are on other machines."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv.data.policy import Refusal
from fedcv.data.sites import FederatedDataModule, Site
from fedcv.data.tables import natural_key
from fedcv.deploy.asynchronous import AsynchronousLink
from fedcv.deploy.dispatcher import Dispatcher
from fedcv.deploy.envelope import Envelope
from fedcv.deploy.outlet import EMBEDDINGS, FEW
from fedcv.deploy.roster import SPENT_RECORDS, Roster, gather
from fedcv.engine.link import Call
from fedcv.engine.message import FROZEN, JOIN, ROSTER, SCORES, SCORING, TEST, TRAIN, Message, Tensors
from fedcv.engine.roles import find_summation
from fedcv.engine.scores import find_score_fault
from fedcv.engine.traffic import Traffic
from fedcv.errors import FedCVError, listing, refuse, require
from fedcv.privacy.mechanism import ASK_BUDGET, SPENT
from fedcv.privacy.policy import check_company
from fedcv.privacy.secure_server import ANNOUNCE, PROTOCOL, UNMASK
from fedcv.run.federation import Federation
from fedcv.run.modules import lazy_tensors
from fedcv.run.setup import Setup
from fedcv.storage.checkpoint import read_server_state
from fedcv.storage.client_states import ClientStates
from fedcv.storage.run_folder import RunFolder
from fedcv.storage.tensors import tensor_digest

_log = logging.getLogger("fedcv")
_TYPES = {
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


class RoundLost(Exception):
    """A site that the quorum needs was restarted during a secure sum, and lost its keys. Its argument is the round."""


class RemoteLink:
    """A ``Link`` to other machines.

    A site stores each new state of a client under a new version before it answers. The server keeps only the version
    that counts, names it in every job, and has it in its checkpoints. So a lost reply, a dropped one and a restart of
    either side all leave the two sides' states in step, and no acknowledgement has to arrive.

    Attributes:
        absent: The ids that late sites hold.
        unscored: By scoring exchange, the sites whose scores were missing the last time.
        withheld: By reason, the sites that have kept scores to themselves.
        contributed: By site, the rounds in which the server has accepted something of its training data.
        late: By site, the rounds in which the server went on without waiting for it.
        frozen: The tensors that every site has once it is introduced, and that are in no message.
        origin: What a site gets, when it is introduced, of the model that the run starts from.
    """

    def __init__(self, dispatcher: Dispatcher, roster: Roster, model: LightningModule) -> None:
        self._dispatcher, self._roster, self._model = dispatcher, roster, model
        self.versions: dict[int, str] = {}
        self.absent: set[int] = set()
        self.unscored: dict[str, set[str]] = {}
        self.withheld = defaultdict[str, set[str]](set)
        self.contributed, self.late, self._asked = (defaultdict[str, set[int]](set) for _ in range(3))
        self.frozen: Tensors = {}
        self.origin: dict[str, Any] | None = None
        self._staged: dict[int, str] = {}
        self._keyless: set[str] | None = None
        self._round, self._turn, self._saved, self._learns = 0, 0, dict[int, str](), False

    def deliver(self, call: Call, messages: Iterable[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
        owners, holdings = self._roster.owners, self._roster.holdings
        if call.exchange == JOIN:  # the holdings have told it
            yield from ((i, {ROSTER: {"samples": torch.tensor(holdings[i].samples)}}) for i, _ in messages)
            return
        order, jobs = self.requests(call, messages)
        answers = self.ask(jobs)
        self._watch_keys(call)
        works = call.exchange not in (*SCORING, ASK_BUDGET)
        for site in jobs if works else ():
            self._asked[site].add(call.round)
        for site in self._dispatcher.late & self._dispatcher.trainers if works else ():
            self.late[site].add(call.round)
        for site, answer in answers.items():
            for reason in answer["withheld"] if isinstance(answer.get("withheld"), list) else ():
                self.withheld[str(reason)].add(site)
        missing = {
            owners[i] for i in self.absent if (holdings[i].tests if call.exchange == TEST else holdings[i].validates)
        }
        for i in order:
            reply = self.read(call, i, answers[owners[i]]) if owners[i] in answers else None
            if reply is None:
                missing.add(owners[i])
            else:
                yield i, reply
        if call.exchange in SCORING:
            self.unscored[call.exchange] = missing

    def requests(self, call: Call, messages: Iterable[tuple[int, Message]]) -> tuple[list[int], dict[str, Envelope]]:
        """Begin an exchange. Return the ids in their order, and each site's request."""
        owners = self._roster.owners
        if call.round != self._round:  # every round ends with a checkpoint
            self._round, self._turn, self._saved = call.round, 0, dict(self.versions)
        self._dispatcher.progress.round = call.round
        self._learns = call.exchange not in (*SCORING, ASK_BUDGET) and not call.exchange.startswith(PROTOCOL)
        # A callback's own exchanges may build on one another, so a late site comes back between them only if it must.
        self._dispatcher.readmit(only_for_quorum=call.exchange not in (TRAIN, *SCORING))
        self.absent.clear()
        self.absent.update(i for i, site in enumerate(owners) if site in self._dispatcher.late)

        order, jobs = [], defaultdict(list)
        for i, message in messages:
            order.append(i)
            jobs[owners[i]].append([i, message, self.versions.get(i, ""), self._saved.get(i, "")])
        self._turn += 1  # a site answers a request that it has just had from memory
        work = {"ask": "work", "call": list(call), "turn": self._turn, "key": self._roster.key}
        return order, {site: work | {"jobs": own} for site, own in jobs.items()}

    def settle(self, site_id: int, accepted: bool) -> None:
        if accepted:
            self.keep(site_id)
        self._staged.pop(site_id, None)
        if accepted and self._learns and self._round:
            self.contributed[self._roster.owners[site_id]].add(self._round)

    def keep(self, site_id: int) -> None:
        """Make the state behind a reply that has been read count."""
        if site_id in self._staged:
            self.versions[site_id] = self._staged.pop(site_id)

    def missed(self) -> dict[str, list[int]]:
        """By site, the rounds that lack some or all of what it should have contributed."""
        unheard = {site: rounds - self.contributed[site] for site, rounds in self._asked.items()}
        return _in_order({site: self.late[site] | unheard.get(site, set()) for site in {*self.late, *unheard}})

    def ask(self, requests: dict[str, Envelope]) -> dict[str, Envelope]:
        keyed = {site: request | {"key": self._roster.key} for site, request in requests.items()}
        return self._dispatcher.ask(keyed, self._introduction)

    def start(self, frozen: Tensors, traffic: Traffic) -> None:
        """A site is told these tensors' digests, and is sent only those that it has built otherwise."""
        self.frozen, self._traffic = {name: tensor.detach() for name, tensor in frozen.items()}, traffic
        self._digests = {name: tensor_digest(tensor) for name, tensor in frozen.items()}

    def _introduction(self, site: str, answer: Envelope) -> Envelope:
        lacks = answer["lacks"] if isinstance(answer.get("lacks"), list) else []
        frozen = {name: tensor for name, tensor in self.frozen.items() if name in lacks}
        self._traffic.count(JOIN if site in self._dispatcher.trainers else TEST, "down", {FROZEN: frozen})
        start = {"digests": self._digests, "frozen": frozen, "origin": self.origin}
        return self._dispatcher.briefing | self._roster.introduction(site) | start

    def _watch_keys(self, call: Call) -> None:
        if call.exchange == ANNOUNCE:
            self._keyless = set()
        elif self._keyless is not None:
            self._keyless |= self._dispatcher.introduced
            if self._keyless and not self._dispatcher.quorate(self._keyless | self._dispatcher.late):
                raise RoundLost(call.round)
            self._keyless = None if call.exchange == UNMASK else self._keyless

    def read(self, call: Call, site_id: int, answer: Envelope) -> Message | None:
        """The reply, if it is a message at all. The server then checks it as it does a simulated one."""
        try:
            reply, version = answer["replies"][site_id]
            sound = isinstance(version, str) and all(
                isinstance(kind, str) and isinstance(name, str) and isinstance(t, Tensor) and t.dtype in _TYPES
                for kind, tensors in reply.items()
                for name, t in tensors.items()
            )
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            sound = False
        scoring = call.exchange in SCORING
        fault = find_score_fault(self._model, reply.get(SCORES, {}), not scoring) if sound else "it cannot be read"
        if fault is not None:
            name = self._roster.holdings[site_id].name
            _log.warning("Round %d: dropped the %s reply of %s: %s.", call.round, call.exchange, name, fault)
            return None
        self._staged[site_id] = version
        return {SCORES: {}} | reply if scoring else reply


class Deployment(Federation):
    """It reads no data: the model is built from the description that the sites have agreed on."""

    kind = "real (fedcv serve)"

    def __init__(
        self,
        dispatcher: Dispatcher,
        settings: dict[str, Any],
        setup: Setup,
        client_states: ClientStates,
        checkpoint: Path | None,
    ) -> None:
        saved = None if checkpoint is None else read_server_state(checkpoint)
        require(saved is None or "roster" in saved, f"{checkpoint} is a simulation's. Choose another trainer.run_dir.")
        self._dispatcher = dispatcher
        self._roster = roster = gather(dispatcher, setup, settings, saved and saved["roster"])
        dispatcher.trainers = {site for site, held in zip(roster.owners, roster.holdings, strict=True) if held.samples}
        spent = [site for site, entry in roster.record["sites"].items() if SPENT_RECORDS in entry["remarks"]]
        if len(dispatcher.trainers) <= setup.plan.summed and (idle := set(spent) - dispatcher.trainers):
            raise Refusal(f"Too few sites are left: each record at {listing(sorted(idle))} {SPENT}")
        check_company(len(dispatcher.trainers), setup.plan)
        if summation := find_summation(setup.callbacks):
            dispatcher.fewest = min(summation.fewest(len(dispatcher.trainers)), len(dispatcher.trainers))

        model, description = setup.model, roster.agreement["description"]
        if isinstance(setup.data, FederatedDataModule):
            model.trainer.datamodule = _Described(description)  # type: ignore[attr-defined]
        setup.set_up(model)
        setup.build()
        if lazy := lazy_tensors(model):
            refuse(f"The lazy {listing(lazy)}, with real sites,", "the server has no batch to take its shape from")
        setup.inherit()
        setup.adapt()
        self._remote = remote = RemoteLink(dispatcher, roster, model)
        remote.origin = setup.origin.for_others() if setup.origin else None
        sites = [holding.without_data() for holding in roster.holdings]
        self._started = AsynchronousLink(remote, dispatcher, roster.owners) if setup.plan.asynchronous else None
        super().__init__(setup, model, sites, self._started or remote, client_states, description, remote.absent)
        self.server.sites.update({i: roster.owners[i] for i in self.server.samples})

    def start(self) -> None:
        super().start()
        self._remote.start(self.rounds.versions.frozen_tensors(), self.server.traffic)

    def score(self) -> tuple[Tensors, dict[str, float]]:
        weights, self._dispatcher.progress.scores = super().score()
        return weights, self._dispatcher.progress.scores

    def take_notes(self) -> None:
        """The lineage has an entry for each run on real sites that led to the model, oldest first."""
        super().take_notes()
        origin = self.setup.origin
        entry = {"sites": _in_order(self._remote.contributed), "began_from": origin and origin.sha256}
        self.setup.notes["lineage"] = [*(origin.about.get("notes", {}).get("lineage", []) if origin else []), entry]

    def sites_to_score(self) -> list[Site]:
        """Asynchronous training waits for busy sites only if this round's model may be the result."""
        plan = self.server.plan
        if self._started and not plan.monitored and self.server.round < plan.rounds:
            return self._started.free_to_score(self.sites)
        if self._started:
            self._started.wait_for_all()
        return self.sites

    def _evaluate(self, exchange: str, weights: Tensors, variant: str = "") -> dict[str, float]:
        """A ranking may have no match while a site is away. That must not end the training."""
        try:
            return super()._evaluate(exchange, weights, variant)
        except Refusal:
            raise
        except (FedCVError, RuntimeError) as error:
            _log.warning("Round %d has no %s scores: %s", self.server.round, exchange, error)
            return {}

    def export(self, weights: Tensors, folder: RunFolder) -> None:
        """Every site gets the final model too."""
        super().export(weights, folder)
        self._dispatcher.readmit(only_for_quorum=False)
        present = [site for site in self._dispatcher.sites if site not in self._dispatcher.late]
        held = self.server.frozen & self._remote.frozen.keys()
        weights = {name: tensor for name, tensor in weights.items() if name not in held}
        for _ in present:
            self.server.traffic.count(TEST, "down", {"final_model": weights})
        request = {"ask": "export", "weights": weights, "notes": self.setup.notes}
        self._remote.ask({site: request | {"clients": self._clients_of(site)} for site in present})

    def _clients_of(self, site: str) -> dict[int, Any]:
        """By id, the version of a client's state that counts, and which of its own tensors do."""
        versions, local, tensors = self._remote.versions, self.server.local, self.rounds.versions
        clients = (i for i in self.server.samples if self._roster.owners[i] == site)
        return {
            i: [versions.get(i, ""), sorted(local | tensors.current_at(i) & tensors.trained_by(i))] for i in clients
        }

    def summary(self) -> dict[str, Any]:
        entries = self._roster.record["sites"]
        remarks = _by_site({site: entry["remarks"] for site, entry in entries.items()})
        if missed := self._remote.missed():
            lapses = (
                f"{site} missed round{'s' * (len(rounds) > 1)} {listing(rounds)}" for site, rounds in missed.items()
            )
            remarks["absent"] = "; ".join(lapses)
        if missing := set().union(*self._remote.unscored.values()):
            remarks["missing"] = f"the last scores lack those of {listing(sorted(missing))}"
        if few := self._remote.withheld[FEW]:
            remarks["scores"] = (
                f"at {listing(sorted(few))}, they leave out the classes and the metrics that may have fewer than "
                f"{self._roster.policy.minimum} samples behind them"
            )
        if self._remote.withheld[EMBEDDINGS]:
            remarks["embeddings"] = "they stayed at the sites, so rankings were not scored; see --send_embeddings"
        return {"sites": list(entries), "lineage": self.setup.notes["lineage"], "remarks": remarks}

    def state_dict(self) -> dict[str, Any]:
        rounds = {"contributed": _in_order(self._remote.contributed), "missed": self._remote.missed()}
        return super().state_dict() | {"roster": self._roster.record, "versions": self._remote.versions} | rounds

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        remote = self._remote
        remote.versions, self._dispatcher.progress.round = state["versions"], self.server.round
        remote.contributed = defaultdict(set, {site: set(rounds) for site, rounds in state["contributed"].items()})
        remote.late = defaultdict(set, {site: set(rounds) for site, rounds in state["missed"].items()})


def _in_order(rounds: dict[str, set[int]]) -> dict[str, list[int]]:
    return {site: sorted(rounds[site]) for site in sorted(rounds, key=natural_key) if rounds[site]}


def _by_site(remarks: dict[str, dict[str, str]]) -> dict[str, str]:
    """The sites' remarks by topic, each with who made it. One that all make, and that counts nothing, is the run's."""
    said: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for site, own in remarks.items():
        for topic, text in own.items():
            said[topic][str(text)].append(site)

    def told(text: str, sites: list[str]) -> str:
        common = len(sites) == len(remarks) and not any(map(str.isdigit, text))
        return text if common else f"at {'each of ' * (len(sites) > 1)}{listing(sites)}, {text}"

    return {topic: "; ".join(told(*each) for each in texts.items()) for topic, texts in said.items()}


class _Described(FederatedDataModule):
    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__()
        self._description = description

    def describe(self) -> dict[str, Any]:
        return self._description
