"""Cross-client consensus: H²-FedMVC's component A, which it takes from FMCSC (Chen et al., NeurIPS 2024)."""

import math
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fedclust import AutoencoderClient
from fedclust.h2 import CONTRAST, LEADER, PRETRAIN
from fedclust.h2.experts import require_autoencoders, views_held, views_of
from fedcv import Callback, Client, Message, Server, Stage, losses
from fedcv.errors import require_choice, require_positive

_LEAST_WEIGHT = 1e-3


class Consensus(Callback):
    """Starts all V + 1 global models from one pre-training, and keeps single-view clients in step with them.

    A single-view client adds model contrast: its h is drawn to the global model's hᵍ, and away from its own z.
    A reply counts by its samples times a mutual information: Σᵥ I(h, hᵛ) from a multi-view client, and
    I(h, hᵍ) − I(h, z) from a single-view one. I is estimated by InfoNCE's bound, log B − loss, on one batch.

    Args:
        temperature: Divides the cosines in model contrast.
        pretrain_on: "all" clients, or, as FMCSC's paper says, only the "first" that holds each view.
    """

    terms = ("model_contrast",)
    needs = ("scaled views",)
    single_replies = ("information",)
    discloses = "a measure of one batch, and pass each client's model to the next"
    any_device = True
    order = Stage.DEFAULT - 15  # it reads the global model before a callback loads a client's own

    def __init__(self, temperature: float = 0.7, pretrain_on: Literal["all", "first"] = "all") -> None:
        require_positive("Consensus", temperature=temperature)
        require_choice("Consensus", "pretrain_on", pretrain_on, ("all", "first"))
        self.temperature, self.pretrain_on = temperature, pretrain_on

    def setup(self, model: LightningModule) -> None:
        require_autoencoders(model, self)

    def on_round_start(self, server: Server) -> None:
        if server.phase.name in (CONTRAST, LEADER):
            server.expect("information", {"value": torch.zeros(())})
        elif server.phase.name == PRETRAIN and self.pretrain_on == "first":
            covered: set[int] = set()
            for client_id in sorted(server.samples):
                if covered.issuperset(views := views_held(server, client_id)):
                    server.assign(client_id, (), server.held_by(client_id))
                covered.update(views)

    @torch.no_grad()
    def on_train_start(self, client: Client) -> None:
        assert isinstance(client.model, AutoencoderClient)
        if client.phase.name in (CONTRAST, LEADER) and not client.model.is_multi_view(views_of(client)):
            pairs = [(batch.rows, client.model.embed(batch)[0]) for batch in client.batches()]
            rows, embeddings = map(torch.cat, zip(*pairs, strict=True))
            client.scratch["global_h"] = embeddings.new_zeros(int(rows.max()) + 1, embeddings.shape[1])
            client.scratch["global_h"][rows] = embeddings

    def loss_terms(self, client: Client, batch: Any) -> dict[str, Tensor]:
        if "global_h" not in client.scratch:
            return {}
        (code,), shared = client.outputs["codes"].values(), client.scratch["global_h"][batch.rows]
        return {"model_contrast": losses.model_contrast(client.outputs["embedding"], shared, code, self.temperature)}

    @torch.no_grad()
    def on_train_end(self, client: Client) -> None:
        if client.phase.name not in (CONTRAST, LEADER):
            return
        model, batch = client.model, next(client.batches())
        assert isinstance(model, AutoencoderClient)
        own: Any = model.get_submodule(model.own_model(batch.views))
        codes = own.encode(model.scaled(batch))
        embedding = own.fuse(codes, batch.present)

        def information(other: Tensor, view: int) -> float:
            has = batch.present[:, view]
            loss = losses.contrastive(embedding[has], other[has], self.temperature)
            return max(0.0, math.log(max(1, int(has.sum()))) - float(loss))

        if "global_h" in client.scratch:
            ((view, code),) = codes.items()
            value = information(client.scratch["global_h"][batch.rows], view) - information(code, view)
        else:
            value = sum(information(own.heads[str(view)](code), view) for view, code in codes.items())
        client.send("information", {"value": torch.tensor(value)})

    def on_reply(self, server: Server, client_id: int, reply: Message) -> None:
        if "information" in reply:
            server.weigh(max(float(reply["information"]["value"]), _LEAST_WEIGHT))

    def on_round_end(self, server: Server) -> None:
        if server.phase.name == PRETRAIN and server.accepted:
            copies = [name for name in server.parameters if name.startswith("single.")]
            server.put({name: server.weights[f"joint.{name.split('.', 2)[2]}"] for name in copies})
