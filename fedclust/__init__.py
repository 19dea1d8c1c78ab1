"""Federated multi-view clustering, without labels."""

from fedclust.client import ClusterClient
from fedclust.data import Digits, MultiViewDataModule
from fedclust.h2 import AutoencoderClient
from fedclust.scenarios import MIN_GROUP
from fedclust.spectral import SpectralClient

__all__ = ["MIN_GROUP", "AutoencoderClient", "ClusterClient", "Digits", "MultiViewDataModule", "SpectralClient"]
