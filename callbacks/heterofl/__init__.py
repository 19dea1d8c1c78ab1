"""HeteroFL (Diao, Ding and Tarokh, ICLR 2021)."""

from contextlib import ExitStack
from fnmatch import fnmatchcase

import torch
from lightning.pytorch import LightningModule

from callbacks.heterofl.widths import Widths
from callbacks.local_layers import LocalLayers
from fedcv import Aggregator, Callback, Client, Codec, Message, Server, Stage, Tensors
from fedcv.engine.callback import having
from fedcv.errors import FedCVError, listing, require


class HeteroFL(Codec, Aggregator):
    """A client of ratio r gets, trains and sends only the leading r of each hidden width.

    It scales hidden activations by 1/r, and its norms keep no running statistics. Each weight is averaged over the
    clients that hold it, by samples, and the buffers over those of full width. All sites score the whole model.

    It narrows Linear layers, convolutions and norms. A module describes any other parameter in its ``hidden_axes``, as
    fedcv's Transformer does. Differential privacy, frozen layers and re-identification are refused.

    Args:
        ratios: A list is dealt to equal shares of the clients in the order of their ids, or under trainer.clock from
            the fastest on. A dict gives ratios by patterns for the names of real sites, or of simulated clients, and
            the others have 1.
    """

    fixed = ("ratios",)
    single_replies = ()
    any_device = True
    order = Stage.LOCAL_TENSORS  # the others' gradients are those of the narrow model

    def __init__(self, ratios: list[float] | dict[str, float] | None = None) -> None:
        self.ratios = [1.0, 0.5, 0.25] if ratios is None else ratios
        values = list(self.ratios.values() if isinstance(self.ratios, dict) else self.ratios)
        require(values and all(0 < r <= 1 for r in values), f"HeteroFL: ratios must be in (0, 1], not {self.ratios}.")
        self.stackable = min(values) == 1

    def conflict(self, other: Callback) -> str | None:
        whole = any(having(hook, [other]) for hook in ("on_train_start", "loss_terms", "on_train_end"))
        if isinstance(other, LocalLayers) or (whole and other.order >= self.order):
            return f"{type(other).__name__} needs every client to hold the whole model"
        return None

    def setup(self, model: LightningModule) -> None:
        self.widths = Widths(model, narrows=not self.stackable)

    def relative_work(self, server: Server, client_id: int) -> float:
        return self.widths.share(self.by_client[client_id])

    # The server half

    def on_round_start(self, server: Server) -> None:
        if isinstance(self.ratios, dict):
            for pattern in self.ratios:
                known = any(fnmatchcase(name, pattern) for name in server.sites.values())
                require(known, f"HeteroFL: none of {listing(sorted(set(server.sites.values())))} matches {pattern!r}.")
            self.by_client = {
                client_id: next((r for pattern, r in self.ratios.items() if fnmatchcase(name, pattern)), 1.0)
                for client_id, name in server.sites.items()
            }
        else:
            ranked = sorted(server.samples, key=lambda client_id: (-server.speeds.get(client_id, 0), client_id))
            self.by_client = {i: self.ratios[n * len(self.ratios) // len(ranked)] for n, i in enumerate(ranked)}
        require(
            1 in self.by_client.values(),
            "HeteroFL: no client has the ratio 1, so a part of the model would never train. Give one that ratio, or "
            "make the model narrower.",
        )

    def encode_message(self, server: Server, client_id: int, message: Message) -> None:
        if (ratio := self.by_client[client_id]) < 1:
            message["weights"] = self.widths.narrow(message["weights"], ratio)
            message["width"] = {"ratio": torch.tensor(ratio, dtype=torch.float64)}

    def decode_reply(self, server: Server, exchange: str, site_id: int, reply: Message) -> None:
        if exchange == "train" and (ratio := self.by_client[site_id]) < 1:
            reply["update"] = self.widths.widen(reply.get("update", {}), ratio)
            reply["buffers"] = {name: torch.zeros_like(change) for name, change in reply.get("buffers", {}).items()}

    def aggregate(self, server: Server) -> Tensors:
        """The means count zeros for what a client lacks, so each value is divided by its holders' share."""
        shares = dict.fromkeys([1.0, *self.by_client.values()], 0.0)
        for client_id in server.accepted:
            shares[self.by_client[client_id]] += server.weight(client_id)
        shares = {ratio: weight / sum(shares.values()) for ratio, weight in shares.items()}
        changes = server.mean("update")
        for name, change in changes.items():
            held = torch.stack([share * self.widths.mask(name, ratio) for ratio, share in shares.items()]).sum(0)
            change /= held.where(held > 0, 1).to(change.device)
        return changes | {name: change / (shares[1] or 1) for name, change in server.mean("buffers").items()}

    # The client half

    def decode_message(self, client: Client, message: Message) -> None:
        if "width" in message:
            message["weights"] = self.widths.widen(message["weights"], float(message["width"]["ratio"]))

    def on_train_start(self, client: Client) -> None:
        if "width" not in client.received:
            return
        ratio = float(client.received["width"]["ratio"])
        client.global_weights = client.global_weights | self.widths.narrow(client.received["weights"], ratio)
        client.scratch["narrowed"] = narrowed = ExitStack()
        narrowed.enter_context(self.widths.narrowed(client.model, ratio))
        if client.round == 1:
            _try_a_batch(client)

    def on_train_end(self, client: Client) -> None:
        if "narrowed" in client.scratch:
            client.scratch.pop("narrowed").close()


@torch.no_grad()
def _try_a_batch(client: Client) -> None:
    try:
        client.model.training_step(next(client.batches()), 0)
    except RuntimeError as error:
        raise FedCVError(
            f"HeteroFL: {type(client.model).__name__} does not run with narrower layers ({error}). Its forward pass "
            "must take its sizes from the tensors, and hidden_axes must name any layer that fuses several."
        ) from error
