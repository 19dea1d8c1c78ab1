"""A server and the sites that it reaches: what a run works on."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from fedcv.engine.assembly import Assembly
from fedcv.engine.evaluation import evaluate
from fedcv.engine.message import TEST, VALIDATE, Tensors
from fedcv.engine.model_file import save_model_file
from fedcv.engine.run_folder import RunFolder
from fedcv.engine.server import Server
from fedcv.engine.sites import Site
from fedcv.engine.store import StateStore
from fedcv.engine.worker import Link
from fedcv.errors import require


class Federation:
    """Its sites may be simulated, or be on other machines.

    Attributes:
        store: The client state that checkpoints hold.
        identity: What a checkpoint must have in common with this federation.
    """

    kind = ""
    stack_size = 1

    def __init__(
        self,
        assembly: Assembly,
        sites: list[Site],
        link: Link,
        store: StateStore,
        description: dict[str, Any],
        absent: Container[int] = (),
    ) -> None:
        self.sites, self.link, self.store, self.description = sites, link, store, description
        clients = {site_id: site.name for site_id, site in enumerate(sites) if site.train is not None}
        require(clients, "No site has training data.")
        self.server = Server(assembly.model, assembly.callbacks, assembly.plan, link, clients, absent)
        self.identity: dict[str, Any] = {
            "sites": self.kind,
            "seed": assembly.plan.seed,
            "callbacks": [type(callback).__name__ for callback in assembly.callbacks],
            "clients": {sites[i].name: f"{sites[i].samples} samples" for i in clients},
            "data settings": description,
            "training data": {sites[i].name: sites[i].fingerprint for i in clients},
            "model tensors": {name: list(tensor.shape) for name, tensor in self.server.weights.items()},
            "wire type": str(assembly.plan.wire),
        }

    def score(self) -> tuple[Tensors, dict[str, float]]:
        """The global model, and the test and validation scores."""
        weights = self.server.global_model()
        return weights, self._evaluate(TEST, weights) | self._evaluate(VALIDATE, weights)

    def _evaluate(self, exchange: str, weights: Tensors) -> dict[str, float]:
        return evaluate(self.server, self.sites, exchange, weights)

    @contextmanager
    def fitting(self) -> Iterator[None]:
        yield

    def export(self, weights: Tensors, folder: RunFolder) -> None:
        """Write the final model, which the server's module holds, and what goes with it."""
        save_model_file(folder.model, self.server.model, weights, self.description)

    def summary(self) -> dict[str, Any]:
        """Its part of summary.json."""
        return {"remarks": {}}

    def state_dict(self) -> dict[str, Any]:
        return {"server": self.server.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.server.load_state_dict(state["server"])
