"""A clustering client's own model, which H²-FedMVC calls its expert."""

from lightning.pytorch import LightningModule
from torch import Tensor

from fedclust.h2.client import AutoencoderClient
from fedcv import Client, Server, Tensors
from fedcv.errors import require

EXPERT = "expert"
"""The group of a client's state that holds its expert."""


def require_autoencoders(model: LightningModule, needed_by: object) -> None:
    require(
        isinstance(model, AutoencoderClient),
        f"{type(needed_by).__name__} needs fedclust.AutoencoderClient: start from --config method/h2.",
    )


def views_of(client: Client) -> list[int]:
    return list(next(iter(client.site.train or ())).views)


def own_parameters(client: Client) -> Tensors:
    """The live parameters of the model that the client trains as its own, named as in a ``ViewModel``."""
    assert isinstance(client.model, AutoencoderClient)
    start = f"{client.model.own_model(views_of(client))}."
    return {name.removeprefix(start): tensor for name, tensor in client.parameters.items() if name.startswith(start)}


def expert_like(model: LightningModule, views: list[int], kinds: tuple[str, ...]) -> dict[str, Tensor]:
    """Tensors with the names and shapes of the common head, and of these kinds of layer for these views."""
    assert isinstance(model, AutoencoderClient)
    starts = ("common.", *(f"{kind}.{view}." for kind in kinds for view in views))
    return {name: tensor for name, tensor in model.joint.named_parameters() if name.startswith(starts)}


def views_held(server: Server, client_id: int) -> list[int]:
    """On the server: a client's views, known from the scalers that it is sent."""
    assert isinstance(server.model, AutoencoderClient)
    return [view for view in range(len(server.model.widths)) if f"scalers.{view}.mean" in server.held_by(client_id)]
