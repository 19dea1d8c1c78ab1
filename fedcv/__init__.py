"""Federated learning for cameras and other multi-view data, on PyTorch Lightning and Fabric."""

from fedcv import _moved
from fedcv.data.partition import IID, ByGroup, Dirichlet, Partitioner
from fedcv.data.sites import FederatedDataModule, Site
from fedcv.engine.callback import Aggregator, Callback, Codec, Stage
from fedcv.engine.client.interface import Client
from fedcv.engine.message import Message, Tensors
from fedcv.engine.plan import Phase
from fedcv.engine.server.interface import Server
from fedcv.engine.weights import model_tensors
from fedcv.errors import FedCVError
from fedcv.loading import load_model, save_model
from fedcv.module import ClientModule, require_embedding
from fedcv.run.trainer import Trainer
from fedcv.version import __version__ as __version__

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
    "Tensors",
    "Trainer",
    "load_model",
    "model_tensors",
    "require_embedding",
    "save_model",
]

_moved.install()
