"""Federated multi-view clustering, without labels."""

from fedclust.batches import Batch
from fedclust.client import ClusterClient
from fedclust.data import Digits, MultiViewDataModule
from fedclust.h2 import AutoencoderClient
from fedclust.spectral import SpectralClient

__all__ = ["AutoencoderClient", "Batch", "ClusterClient", "Digits", "MultiViewDataModule", "SpectralClient"]
