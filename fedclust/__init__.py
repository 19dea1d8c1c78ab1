"""Federated multi-view clustering, without labels."""

from fedclust.cca import CCAClient
from fedclust.data.module import Digits, MultiViewDataModule
from fedclust.h2 import AutoencoderClient
from fedclust.models.client import ClusterClient
from fedclust.models.joined import JoinedClient
from fedclust.models.spectral import SpectralClient

__all__ = [
    "AutoencoderClient",
    "CCAClient",
    "ClusterClient",
    "Digits",
    "JoinedClient",
    "MultiViewDataModule",
    "SpectralClient",
]
