"""A real site: it answers the server's requests from its own data, and keeps its clients' state on its own disk."""

import copy
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from fedcv.console import say
from fedcv.deploy.envelope import Envelope
from fedcv.deploy.roster import Holding
from fedcv.deploy.versions import Versions
from fedcv.digests import digest
from fedcv.engine.assembly import Assembly
from fedcv.engine.callback import Callback
from fedcv.engine.message import SCORES, TRAIN, Tensors
from fedcv.engine.model_file import save_model_file
from fedcv.engine.partition import central_site, loader_of
from fedcv.engine.plan import Plan
from fedcv.engine.resident import Call, Job
from fedcv.engine.run_folder import RunFolder
from fedcv.engine.scores import without_samples
from fedcv.engine.seeds import reseed
from fedcv.engine.sites import FederatedDataModule, Site
from fedcv.engine.weights import load_tensors
from fedcv.errors import FedCVError, listing, require


class Refusal(FedCVError):
    """Why a site cannot take part. Unlike other errors, which may name its files, it is told to the server."""


class Host:
    """Reads its data when it is made, and builds its model once the server has introduced it to the terms.

    Args:
        settings: All options that must equal the server's.
        folder: It gets a folder for each run.
    """

    def __init__(
        self,
        name: str,
        model: LightningModule,
        data: LightningDataModule | None,
        callbacks: list[Callback],
        plan: Plan,
        fabric: Fabric,
        settings: dict[str, Any],
        folder: Path,
    ) -> None:
        self._name, self._fabric, self._settings, self._root = name, fabric, settings, folder
        self._assemble = lambda: Assembly(copy.deepcopy(model), data, callbacks, plan)
        self._federated = data if isinstance(data, FederatedDataModule) else None
        self._first = self._assembly = assembly = self._assemble()
        self._key = ""
        self.folder: Path | None = None
        """That of the run, once there is one."""
        for holder in assembly.holders:
            assembly.prepare(holder)
        if self._federated:
            reseed(plan.seed, "setup", "fit")
            self._offer = self._federated.offer(name)
        else:
            self._offer = {}
            if data is not None:
                assembly.set_up(data)

    def answer(self, request: Envelope) -> Envelope:
        if "settings" in request:
            self._compare(request["settings"])
        match request["ask"]:
            case "ping" | "leave":
                return {}
            case "offer":
                return {"offer": self._offer}
            case "holdings":
                return self._adopt(request["terms"])
        if request["key"] != self._key:
            if "known" not in request:
                return {"unprepared": True}
            self._start(request)
        if request["ask"] == "export":
            return self._export(request["weights"])
        return self._work(Call(*request["call"]), request["jobs"])

    def close(self) -> None:
        for assembly in {self._first, self._assembly}:
            assembly.close()

    def _compare(self, theirs: dict[str, Any]) -> None:
        ours = self._settings
        differences = [
            f"{key} is {theirs.get(key, 'absent')} at the server, and {ours.get(key, 'absent')} at the site"
            for key in {**theirs, **ours}
            if theirs.get(key, "absent") != ours.get(key, "absent")
        ]
        if differences:
            raise Refusal(f"The settings differ: {'; '.join(differences[:5])}{'; and more' * (len(differences) > 5)}.")

    def _adopt(self, terms: dict[str, Any]) -> Envelope:
        if self._federated:
            self._federated.adopt(terms)
        self._key, self._assembly = "", self._assemble()
        assembly = self._assembly
        assembly.set_up(assembly.model)
        assembly.build()
        self._sites = assembly.checked(self._federated.sites() if self._federated else [self._whole_site()])
        self._description = terms["description"]
        remarks = self._federated.remarks() if self._federated else {}
        return {"holdings": [list(Holding.of(site)) for site in self._sites], "remarks": remarks}

    def _whole_site(self) -> Site:
        """An ordinary data module is one client, which scores its own model. Without training data it only scores."""
        source = self._assembly.data or self._assembly.model
        train = loader_of(source, "train_dataloader") if is_overridden("train_dataloader", source) else None
        samples = 0 if train is None else len(getattr(train, "dataset", train))
        return replace(central_site(source), name=self._name, train=train, samples=samples)

    def _start(self, request: Envelope) -> None:
        known = request["known"]
        changed = "This site's data is not what it was when the run began ({}). Restore it, or start a new run."
        if differing := [
            key for key in {**known["offer"], **self._offer} if _differs(known["offer"], self._offer, key)
        ]:
            raise Refusal(changed.format(f"its {listing(differing)}"))
        now = self._adopt(request["terms"])["holdings"]
        if differing := [row[0] for row in now + known["holdings"] if row not in now or row not in known["holdings"]]:
            raise Refusal(changed.format(listing(dict.fromkeys(differing))))
        require(re.fullmatch(r"[\w-]+", request["run"]), "The server's name for the run cannot be a folder's.")
        self.folder = self._root / request["run"]
        self._versions = Versions(self.folder / "state")
        self._worker = self._assembly.worker(self._fabric, {request["ids"][site.name]: site for site in self._sites})
        self._worker.resident.model.on_fit_start()
        self._key = request["key"]
        say(f"Joined the run. This site's state is in {self.folder}.")

    def _work(self, call: Call, orders: list[Any]) -> Envelope:
        replies, withheld, pending = {}, False, iter(orders)
        while some := list(islice(pending, self._worker.stacker.at_once(call))):
            jobs = [Job(i, message, self._versions.load(i, version)) for i, message, version, _ in some]
            for (i, _, version, saved), job, outcome in zip(some, jobs, self._worker.work(call, jobs), strict=True):
                self._versions.keep_only(i, (version, saved))
                reply = outcome.reply
                if SCORES in reply and not self._settings["send_embeddings"]:
                    reply = reply | {SCORES: without_samples(self._assembly.model, reply[SCORES])}
                    withheld |= len(reply[SCORES]) < len(outcome.reply[SCORES])
                replies[i] = [reply, self._versions.save(i, outcome.state_after(job)) if outcome.changes else version]
        if call.exchange == TRAIN:
            say(f"Round {call.round}/{self._assembly.plan.rounds}")
        return {"replies": replies, "withheld": withheld}

    def _export(self, weights: Tensors) -> Envelope:
        assert self.folder is not None
        model = self._assembly.model
        self._worker.resident.model.on_fit_end()
        load_tensors(model, weights)
        save_model_file(RunFolder(self.folder).model, model, weights, self._description)
        if self._federated:
            self._federated.export(model, self.folder)
        return {}


def _differs(one: dict[str, Any], other: dict[str, Any], key: str) -> bool:
    return digest(one.get(key)) != digest(other.get(key))
