"""Federated learning for cameras and other multi-view data, on PyTorch Lightning and Fabric."""

from fedcv.engine.callback import Callback, Codec
from fedcv.engine.client import Client
from fedcv.engine.message import Message, Tensors
from fedcv.engine.partition import IID, ByGroup, Dirichlet, Partitioner
from fedcv.engine.plan import Phase
from fedcv.engine.server import Server
from fedcv.engine.sites import FederatedDataModule, Site
from fedcv.engine.trainer import Trainer
from fedcv.errors import FedCVError
from fedcv.loading import load_model, save_model
from fedcv.module import ClientModule

__version__ = "0.1.0"

__all__ = [
    "IID",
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
    "Tensors",
    "Trainer",
    "load_model",
    "save_model",
]
