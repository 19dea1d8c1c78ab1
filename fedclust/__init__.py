"""Federated multi-view clustering, without labels."""

from fedclust.cca import CCAClient
from fedclust.client import ClusterClient
from fedclust.data import Digits, MultiViewDataModule
from fedclust.h2 import AutoencoderClient
from fedclust.joined import JoinedClient
from fedclust.scenarios import MIN_GROUP
from fedclust.spectral import SpectralClient

__all__ = [
    "MIN_GROUP",
    "AutoencoderClient",
    "CCAClient",
    "ClusterClient",
    "Digits",
    "JoinedClient",
    "MultiViewDataModule",
    "SpectralClient",
]
