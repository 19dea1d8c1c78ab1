"""A real site: it answers the server's requests from its own data, and keeps its clients' state on its own disk."""

import re
from collections.abc import Set
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from fedcv.data.partition import central_site, loader_of
from fedcv.data.policy import Refusal, SitePolicy, strictest
from fedcv.data.sites import FederatedDataModule, Site
from fedcv.deploy.envelope import Envelope
from fedcv.deploy.identity import InRun, Unverified
from fedcv.deploy.outlet import Outlet
from fedcv.deploy.premises import Premises
from fedcv.deploy.roster import SPENT_RECORDS, Holding
from fedcv.deploy.versions import Versions
from fedcv.engine.callback import Callback
from fedcv.engine.client.lightning_api import uncompiled
from fedcv.engine.link import Call, Job
from fedcv.engine.message import TRAIN, Message, Tensors, to_wire
from fedcv.engine.plan import Plan
from fedcv.engine.seeds import reseed
from fedcv.engine.weights import model_tensors
from fedcv.errors import FedCVError, listing, refuse, require
from fedcv.module import ClientModule
from fedcv.privacy.gate import passages
from fedcv.privacy.mechanism import SPENT, find_privacy
from fedcv.run.modules import copy_of
from fedcv.run.origin import Origin, camera, first_states
from fedcv.run.setup import Setup
from fedcv.storage.adapters import merged
from fedcv.storage.client_states import OWN, RESULTS
from fedcv.storage.digests import digest
from fedcv.storage.finished import own_model, save_client_models
from fedcv.storage.model_file import save_model_file
from fedcv.storage.run_folder import RunFolder
from fedcv.storage.tensors import tensor_digest
from fedcv.system.console import say


class Mismatch(FedCVError):
    """How a site differs from the run. It is told to the server, which waits for the site to be started again."""


class Host:
    """Reads its data when it is made, and builds its model once the server has told it what all have agreed.

    Args:
        settings: All options that must equal the server's.

    Attributes:
        refusal: Why it takes no further part, if so. A method that the policy does not allow leaves the data unread.
        records, samples: The ids of its samples, if the data has any, and how many samples train.
    """

    def __init__(
        self,
        premises: Premises,
        model: LightningModule,
        data: LightningDataModule | None,
        callbacks: list[Callback],
        plan: Plan,
        fabric: Fabric,
        settings: dict[str, Any],
    ) -> None:
        self._premises, self._vault, self._policy = premises, premises.vault(), premises.policy
        self._name, self._fabric, self._settings, self._root = premises.name, fabric, settings, premises.home
        self.records: list[str] = []
        self.samples: int | None = None
        unbuilt = copy_of(model := uncompiled(model))
        self._set_up_again = lambda: Setup(copy_of(unbuilt), data, callbacks, plan)
        self._federated = data if isinstance(data, FederatedDataModule) else None
        self._first = self._setup = setup = Setup(model, data, callbacks, plan)
        self._key = self._built_for = ""
        self.folder: Path | None = None
        """That of the run, once there is one."""
        self.audit, self._run = premises.audit, ""
        self.refusal: Refusal | None = None
        try:
            setup.enforce(self._policy)
            premises.check(callbacks, settings["send_embeddings"])
        except Refusal as refusal:
            self.refusal = refusal
            return
        for holder in setup.holders:
            setup.prepare(holder)
        if self._federated:
            reseed(plan.seed, "setup", "fit")
            self._federated.shared_secret = premises.shared_secret
            self._offer = self._federated.offer(self._name)
            self.records = self._federated.records()
        else:
            self._offer = {}
            if data is not None:
                setup.set_up(data)

    def answer(self, request: Envelope) -> Envelope:
        """The answer is in the audit log when this returns."""
        answer = self._answer(request)
        if "replies" not in answer:
            self.audit.note(self._run, answer)
        return answer

    def farewell(self, error: Exception) -> Envelope:
        """What it tells the server as it stops. Other errors than these two may name its files or its samples."""
        told = str(error) if isinstance(error, Refusal | Mismatch) else "see its own log."
        self.audit.note(self._run, answer := {"refused" if isinstance(error, Refusal) else "stopped": told})
        return answer

    def _answer(self, request: Envelope) -> Envelope:
        self._run = str(request.get("run", self._run))
        if "settings" in request:
            self._compare(request["settings"])
        if self.refusal and request["ask"] != "leave":
            raise self.refusal
        match request["ask"]:
            case "ping" | "leave":
                return {}
            case "policy":
                return {"policy": asdict(self._policy)}
            case "offer":
                return {"offer": self._offer}
            case "holdings":
                return self._adopt(request)
        if request["key"] != self._key:
            if "known" not in request:
                return {"unprepared": True}
            if lacks := self._start(request):
                return {"unprepared": True, "lacks": lacks}
        if request["ask"] == "export":
            extras = self._export_clients(request["clients"], weights := self._frozen | request["weights"])
            return self._export(weights | extras, request["notes"])
        return self._work(Call(*request["call"]), request["jobs"])

    def close(self) -> None:
        self._vault.close()
        for setup in {self._first, self._setup}:
            setup.close()

    def _compare(self, theirs: dict[str, Any]) -> None:
        ours = self._settings
        differences = [
            f"{key} is {theirs.get(key, 'absent')} at the server, and {ours.get(key, 'absent')} at the site"
            for key in {**theirs, **ours}
            if theirs.get(key, "absent") != ours.get(key, "absent")
        ]
        if differences:
            raise Mismatch(f"The settings differ: {'; '.join(differences[:5])}{'; and more' * (len(differences) > 5)}.")

    def _adopt(self, request: Envelope) -> Envelope:
        """Take the run's policy and the sites' agreement, and return this site's holdings."""
        agreement, policy = request["agreement"], SitePolicy(**request["policy"])
        both = strictest([policy, self._policy])
        if (both.fewest, both.allow) != (policy.fewest, policy.allow):
            raise Refusal(f"The server would run with {policy}, and this site requires {self._policy}.")
        if self._federated:
            self._federated.adopt(agreement)
        self._key = ""
        self._setup.end_work()
        self._setup.restore()
        if self._built_for not in ("", digest(agreement)):
            self._setup, self._built_for = self._set_up_again(), ""
        setup = self._setup
        setup.enforce(policy)
        self._run_policy = policy
        if not self._built_for:
            setup.set_up(setup.model)
            setup.build()
            self._built_for = digest(agreement)
        trains = any(Holding(*row).samples for row in request.get("known", {}).get("holdings", ()))
        sites, remarks = self._affordable_sites(resumes=trains)
        sites, self.samples = setup.checked(sites), sum(site.samples for site in sites if site.train is not None)
        self._unsalted = [list(Holding.of(site)) for site in sites]
        salt = self._premises.salt()  # a plain hash would let the server test any guess at the data
        secret = self._premises.secret or digest({"secret": salt})
        self._sites = [replace(site, fingerprint=digest([salt, site.fingerprint]), secret=secret) for site in sites]
        self._description = agreement["description"]
        remarks |= self._federated.remarks() if self._federated else {}
        return {"holdings": [list(Holding.of(site)) for site in self._sites], "remarks": remarks}

    def _affordable_sites(self, resumes: bool) -> tuple[list[Site], dict[str, str]]:
        """Its sites, without the records that have no privacy budget left for this run, and a remark on those."""
        data, privacy = self._federated, find_privacy(self._setup.callbacks)
        if data:
            data.spent = frozenset()
        sites = data.sites() if data else [self._whole_site()]
        if privacy is None or not (clients := [site for site in sites if site.train is not None]):
            return sites, {}
        known = set(self.records) if privacy.unit == "sample" else set()
        apart = all(sum(record in known for record in client.records) == client.samples for client in clients)
        terms = privacy.epsilon, privacy.delta, float(privacy.unit == "client")
        if not (spent := self._vault.spent(self.records if apart else [], terms, resumes)):
            return sites, {}
        if not (data and apart):
            raise Refusal(f"{self._name} {SPENT}")
        data.spent = spent
        sites, lost = data.sites(), sum(record in spent for client in clients for record in client.records)
        require(not any(spent.intersection(site.records) for site in sites), "The data trains on spent records.")
        remark = f"{lost} of {sum(client.samples for client in clients)} have no privacy budget left, and sit out"
        return sites, {SPENT_RECORDS: remark} if lost else {}

    def _whole_site(self) -> Site:
        """An ordinary data module is one client, which scores its own model. Without training data it only scores."""
        source = self._setup.data or self._setup.model
        train = loader_of(source, "train_dataloader") if is_overridden("train_dataloader", source) else None
        samples = 0 if train is None else len(getattr(train, "dataset", train))
        return replace(central_site(source), name=self._name, train=train, samples=samples)

    def _start(self, request: Envelope) -> list[str]:
        """Get ready to work; or name the frozen tensors that differ from the server's, and that it has not sent."""
        self._recognise(request)
        self.folder = self._run_folder(request["run"])
        self._versions = Versions(self.folder / "state")
        self._start_module()
        if origin := request["origin"] and Origin(**request["origin"]):
            origin.apply(self._setup.model)
        self._setup.adapt()
        self._inherit(origin, request["digests"].keys())
        own, sent = model_tensors(self._setup.model), request["frozen"]
        built = {name: own[name] for name in request["digests"] if name not in sent}
        if lacks := [name for name, tensor in built.items() if tensor_digest(tensor) != request["digests"][name]]:
            say(f"This site's frozen {listing(lacks, 3)} differ from the server's, which it fetches.")
            return lacks
        self._frozen = to_wire(built, None) | sent
        self._worker = self._setup.worker(self._fabric, {request["ids"][site.name]: site for site in self._sites})
        (identity := self._premises.identity or Unverified(self._name)).meet(request.get("certificates", ()))
        self._worker.loop.identity = InRun(identity, request["run"])
        self._vault.open_for(self._sites, self._setup.plan.seed)
        self._worker.resident.set_frozen(self._frozen)
        self._key = request["key"]
        noisy = self._setup.plan.private and self._run_policy.fewest > 1
        held = f"{self._run_policy}" + ", for which noise stands in" * noisy
        say(f"Joined the run, with {held}. This site's state is in {self.folder}.")
        return []

    def _recognise(self, request: Envelope) -> None:
        """Require the data that the run began with. An offer follows the policy, so it counts only under the same."""
        known, offer = request["known"], self._offer
        then = known["offer"] if known.get("offered_under") == digest(asdict(self._policy)) else offer
        if differing := [f"its {key}" for key in then | offer if digest(then.get(key)) != digest(offer.get(key))]:
            raise self._changed(differing)
        # A run that fedcv 0.1.0 began has that version's reading of the data, and fingerprints without a salt.
        earlier = "offered_under" not in known and self._run_folder(request["run"]).is_dir()
        if earlier and self._federated and is_overridden("resume", self._federated, FederatedDataModule):
            self._federated.resume(request["agreement"]["description"])
            self._federated.offer(self._name)
        now = self._adopt(request)["holdings"]
        if earlier and known["holdings"] == self._unsalted:
            return
        if differing := [row[0] for row in now + known["holdings"] if row not in now or row not in known["holdings"]]:
            raise self._changed(differing)

    def _changed(self, parts: list[str]) -> Mismatch:
        return Mismatch(
            f"This site's data is not what it was when the run began ({listing(dict.fromkeys(parts))}), or it has been "
            "started in another folder, or with another trainer.run_dir. Restore those, or start a new run."
        )

    def _start_module(self) -> None:
        model = self._setup.model
        before = to_wire(model_tensors(model), None) if is_overridden("on_fit_start", model) else None
        self._setup.start(self._fabric)
        for name, tensor in model_tensors(model).items() if before is not None else ():
            if before is None or name not in before or not torch.equal(before[name], tensor.cpu()):
                advice = "the server runs no hook of a site's, so set the first weights in configure_model"
                refuse(f"Setting {name} in on_fit_start, at a real site,", advice)

    def _inherit(self, origin: Origin | None, frozen: Set[str]) -> None:
        """Take what this site's clients kept in the run that made the model which this one starts from."""
        self._first_states: dict[str, Message] = {}
        if origin is None or not (kept := origin.at_sites) or not self._setup.inherits_own:
            return
        names = [site.name for site in self._sites if site.train is not None]
        states = {name: at for name, at in kept["states"].items() if camera(name) in map(camera, names)}
        if states and not (folder := self._run_folder(kept["run"]) / "state").is_dir():
            say(f"There is no {folder}, so this site's clients start from the global model, not from their own layers.")
            return
        held = {name: Versions(folder).load(*at).get(OWN, {}) for name, at in states.items()}
        own = {name: {key: t for key, t in tensors.items() if key in kept["local"]} for name, tensors in held.items()}
        self._first_states = first_states(self._setup.model, names, own, origin, frozen)

    def _run_folder(self, run: str) -> Path:
        require(re.fullmatch(r"[\w-]+", run), "The server's name for the run cannot be a folder's.")
        return self._root / run

    def _state(self, client_id: int, name: str, version: str) -> Message:
        return self._vault.lend(name, self._versions.load(client_id, version) or self._first_states.get(name, {}))

    def _work(self, call: Call, orders: list[Any]) -> Envelope:
        replies, pending, sites = {}, iter(orders), self._worker.resident.sites
        outlet = Outlet(self._setup.model, call, self._run, self._run_policy.fewest, self._settings["send_embeddings"])
        names = {i: site.name for i, site in sites.items()}
        require(len({order[0] for order in orders}) == len(orders), "The server has asked one client twice at once.")
        while some := list(islice(pending, self._worker.stacker.at_once(call))):
            jobs = [Job(i, sent, self._state(i, names[i], at)) for i, sent, at, _ in some]
            with passages() as passed:
                outcomes = self._worker.work(call, jobs)
            for (i, _, version, saved), job, outcome in zip(some, jobs, outcomes, strict=True):
                self._versions.keep_only(i, (version, saved))
                self._vault.take(names[i], outcome.changes)
                new = self._versions.save(i, outcome.state_after(job)) if outcome.changes_state else version
                replies[i] = [outlet.let_out(sites[i], outcome.reply, passed.get(i)), new]
        self._vault.flush()
        self.audit.write(outlet.entries)
        if call.exchange == TRAIN:
            say(f"Round {call.round}/{self._setup.plan.rounds}")
        return {"replies": replies, "withheld": sorted(outlet.withheld)}

    def _export_clients(self, clients: dict[int, Any], weights: Tensors) -> Tensors:
        """Save the clients' own models and results, and return what they add to this site's copy of the model."""
        assert self.folder is not None
        names = {i: self._worker.resident.sites[i].name for i in clients}
        own, results = {}, {}
        for i, (version, kept) in clients.items():
            state = self._versions.load(i, version)
            own[names[i]], results[names[i]] = merged(own_model(state, kept), weights), state.get(RESULTS, {})
        if self._federated:
            self._federated.take_results(results)
        save_client_models(RunFolder(self.folder), {name: i for i, name in names.items()}, own)
        states = ((i, self._versions.load(i, version)) for i, (version, _) in clients.items())
        return model.extras_at_site(states) if isinstance(model := self._setup.model, ClientModule) else {}

    def _export(self, weights: Tensors, notes: dict[str, Any]) -> Envelope:
        assert self.folder is not None
        model = self._setup.model
        self._key, self._setup.weights, self._setup.finished = "", weights, True
        self._setup.end_work()
        self._setup.weights, self._setup.finished = None, False
        self._setup.notes = notes
        self._setup.note_data(model)
        stored = self._setup.as_stored(model, weights)
        save_model_file(RunFolder(self.folder).model, model, stored, self._description, self._setup.notes)
        if self._federated:
            self._federated.export(model, self.folder)
        return {}
