"""Federated learning for cameras and other multi-view data, on PyTorch Lightning and Fabric."""

from typing import TYPE_CHECKING

from fedcv._lazy import on_first_use
from fedcv.system.version import __version__ as __version__

if TYPE_CHECKING:
    from fedcv.data.partition import IID, ByGroup, Dirichlet, Partitioner
    from fedcv.data.sites import FederatedDataModule, Site
    from fedcv.data.tables import text_encoding
    from fedcv.engine.callback import Aggregator, Callback, Codec, Stage, Summation
    from fedcv.engine.client.interface import Client
    from fedcv.engine.message import Message, Tensors
    from fedcv.engine.plan import Phase
    from fedcv.engine.server.interface import Server
    from fedcv.engine.totals import Tally
    from fedcv.engine.weights import model_tensors
    from fedcv.errors import FedCVError
    from fedcv.module import ClientModule, require_embedding
    from fedcv.run.trainer import Trainer
    from fedcv.serving.export import export_model
    from fedcv.serving.loading import load_model, save_model

__all__ = [
    "IID",
    "Aggregator",
    "ByGroup",
    "Callback",
    "Client",
    "ClientModule",
    "Codec",
    "Dirichlet",
    "FedCVError",
    "FederatedDataModule",
    "Message",
    "Partitioner",
    "Phase",
    "Server",
    "Site",
    "Stage",
    "Summation",
    "Tally",
    "Tensors",
    "Trainer",
    "export_model",
    "load_model",
    "model_tensors",
    "require_embedding",
    "save_model",
    "text_encoding",
]
_HOMES = {
    "data.partition": "IID ByGroup Dirichlet Partitioner",
    "data.sites": "FederatedDataModule Site",
    "data.tables": "text_encoding",
    "engine.callback": "Aggregator Callback Codec Stage Summation",
    "engine.client.interface": "Client",
    "engine.message": "Message Tensors",
    "engine.plan": "Phase",
    "engine.server.interface": "Server",
    "engine.totals": "Tally",
    "engine.weights": "model_tensors",
    "errors": "FedCVError",
    "serving.export": "export_model",
    "serving.loading": "load_model save_model",
    "module": "ClientModule require_embedding",
    "run.trainer": "Trainer",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = on_first_use(globals(), _HOMES)
