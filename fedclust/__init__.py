"""Federated multi-view clustering, without labels."""

from fedclust.data import Digits, MultiViewDataModule
from fedclust.h2 import AutoencoderClient
from fedclust.spectral import SpectralClient

__all__ = ["AutoencoderClient", "Digits", "MultiViewDataModule", "SpectralClient"]
