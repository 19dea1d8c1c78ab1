"""A server and the sites that it reaches: what a run works on."""

from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from fedcv.data.sites import Site
from fedcv.engine.link import Link
from fedcv.engine.message import JOIN, TEST, VALIDATE, Tensors
from fedcv.engine.server.evaluation import Evaluation, has_global_model
from fedcv.engine.server.round import Rounds
from fedcv.engine.weights import load_tensors
from fedcv.errors import require
from fedcv.module import ClientModule
from fedcv.privacy import find_privacy
from fedcv.privacy.history import NOT_PRIVATE, check_history, spending
from fedcv.privacy.policy import check_company, protection
from fedcv.run.setup import Setup
from fedcv.storage.client_states import ClientStates
from fedcv.storage.model_file import ONLY_CLIENTS, plain, save_model_file
from fedcv.storage.run_folder import RunFolder


class Federation:
    """Its sites may be simulated, or be on other machines. ``model`` is the server's module.

    Attributes:
        client_states: The client state that checkpoints hold.
        final_weights: The global model, once the run is over.
        identity: What a checkpoint must have in common with this federation.
        protection: The names of what has held in every round so far.
    """

    kind = ""
    stack_size = 1

    def __init__(
        self,
        setup: Setup,
        model: LightningModule,
        sites: list[Site],
        link: Link,
        client_states: ClientStates,
        description: dict[str, Any],
        absent: Container[int] = (),
        before_hooks: Callable[[Tensors], None] = lambda weights: None,
    ) -> None:
        self.sites, self.link, self.client_states, self.description = sites, link, client_states, description
        self.setup = setup
        self.final_weights: Tensors | None = None
        self._evaluations: list[Evaluation] = []
        clients = {site_id: site.name for site_id, site in enumerate(sites) if site.train is not None}
        require(clients, "No site has training data.")
        check_company(len(clients), setup.plan)
        self._client_ids, self.protection = list(clients), protection(setup.callbacks)
        if setup.origin is not None:
            check_history(find_privacy(setup.callbacks), setup.origin.about.get("notes", {}).get("privacy", []))
        self.rounds = Rounds(model, setup.callbacks, setup.plan, link, clients, absent, before_hooks)
        self.server = self.rounds.server
        self.identity: dict[str, Any] = {
            "sites": self.kind,
            "seed": setup.plan.seed,
            "callbacks": [type(callback).__name__ for callback in setup.listed],
            "clients": {sites[i].name: f"{sites[i].samples} samples" for i in clients},
            "data settings": description,
            "training data": {sites[i].name: sites[i].fingerprint for i in clients},
            "model tensors": {name: list(tensor.shape) for name, tensor in self.server.weights.items()},
            "wire type": str(setup.plan.wire),
        }

    def fixed_options(self) -> dict[str, Any]:
        """Those that a resume cannot change, though the tensors' shapes may not show it."""
        model, callbacks = self.server.model, self.server.callbacks
        names = model.architecture() if isinstance(model, ClientModule) else ()
        if self.server.plan.keep_optimizer_state and "optimizer" in model.hparams:
            names += ("optimizer",)
        found = {f"model.{name}": model.hparams[name] for name in names}
        return plain(found | {f"{type(c).__name__}.{name}": getattr(c, name) for c in callbacks for name in c.fixed})

    def run_round(self, on_reply: Callable[[], None]) -> dict[str, float]:
        """Run the next round, and return what was logged."""
        return self.rounds.run(on_reply)

    def score(self) -> tuple[Tensors, dict[str, float]]:
        """The global model, and the test and validation scores."""
        weights = self.server.global_model()
        self._evaluations = []
        return weights, self._evaluate(TEST, weights) | self._evaluate(VALIDATE, weights)

    def score_variants(self, weights: Tensors) -> dict[str, float]:
        """The further scores that callbacks ask for. ``client_scores`` is about these from now on."""
        self._evaluations = []
        variants = dict.fromkeys(variant for callback in self.server.callbacks for variant in callback.variants)
        found = (self._evaluate(exchange, weights, variant) for variant in variants for exchange in (TEST, VALIDATE))
        return {name: value for scores in found for name, value in scores.items()}

    def client_scores(self) -> dict[str, Any]:
        """For the summary: those scores by client, and the groups that were scored with the clients' own models."""
        by_client = {name: part for each in self._evaluations for name, part in each.by_client().items()}
        personal = {group for each in self._evaluations for group in each.personal}
        return {"personal": sorted(personal), "by_client": by_client}

    def sites_to_score(self) -> list[Site]:
        return self.sites

    def _evaluate(self, exchange: str, weights: Tensors, variant: str = "") -> dict[str, float]:
        self._evaluations.append(Evaluation(self.rounds, self.sites_to_score(), exchange, weights, variant))
        return self._evaluations[-1].scores

    def start(self) -> None:
        """Have the sites start from the server's frozen tensors, and any stored model. A checkpoint has been loaded."""
        if not self.server.round and self.setup.origin is not None and not self.server.plan.pooled:
            for _ in self.server.samples:
                self.server.traffic.count(JOIN, "down", {"first_model": self.setup.origin.tensors})

    def keep_ledgers(self, folder: Path) -> None:
        """Have simulated clients keep their ledgers in the run's folder. Real sites have their own."""

    def can_rewind(self) -> bool:
        """After ``score``: whether the run could return to this round. Real sites keep only their latest state."""
        return not self.server.local and not any(each.personal for each in self._evaluations)

    def finish(self, weights: Tensors) -> None:
        """Put the final global model in the server's module."""
        self.final_weights = weights
        load_tensors(self.server.model, weights)
        self.server.model.cpu()

    def take_notes(self) -> None:
        """Gather what is stored with the final model, which the server's module holds."""
        origin = self.setup.origin
        earlier = None if origin is None else origin.about.get("notes", {}).get("privacy", [NOT_PRIVATE])
        if history := spending(self.server.callbacks, self.server.plan, earlier):
            self.setup.notes["privacy"] = history
        if origin is not None and (lineage := origin.about.get("notes", {}).get("lineage")):
            self.setup.notes["lineage"] = lineage
        if self.final_weights is not None and not has_global_model(self.rounds, self.final_weights):
            self.setup.notes[ONLY_CLIENTS] = True

    def export(self, weights: Tensors, folder: RunFolder) -> None:
        """Write the final model, which the server's module holds, and what goes with it."""
        stored = self.setup.as_stored(self.server.model, weights)
        save_model_file(folder.model, self.server.model, stored, self.description, self.setup.notes)

    def summary(self) -> dict[str, Any]:
        """Its part of summary.json."""
        return {"remarks": {}}

    def state_dict(self) -> dict[str, Any]:
        """It leaves out the callbacks that a policy adds, so a run can be resumed under another policy."""
        server = self.rounds.state_dict()
        halves = zip(self.setup.callbacks, server["callbacks"], strict=True)
        server["callbacks"] = [saved for callback, saved in halves if callback in self.setup.listed]
        return {"server": server, "client_ids": self._client_ids, "protection": self.protection}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = iter(state["server"]["callbacks"])
        halves = [next(saved) if each in self.setup.listed else each.state_dict() for each in self.setup.callbacks]
        self.rounds.load_state_dict(state["server"] | {"callbacks": halves})
        earlier = state.get("protection", protection(self.setup.listed))
        self.protection = [name for name in self.protection if name in earlier]
