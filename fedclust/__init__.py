"""Federated multi-view clustering, without labels."""

from typing import TYPE_CHECKING

import lazy_loader  # type: ignore[import-untyped]

from fedclust.cca import CCAClient
from fedclust.data.digits import Digits
from fedclust.data.module import MultiViewDataModule
from fedclust.h2 import AutoencoderClient
from fedclust.models.client import ClusterClient
from fedclust.models.joined import JoinedClient
from fedclust.models.spectral import SpectralClient

if TYPE_CHECKING:
    from fedclust.estimator import MultiViewClustering

# The estimator is imported on first use, so that the commands start without scikit-learn and pandas.
__getattr__ = lazy_loader.attach(__name__, submod_attrs={"estimator": ["MultiViewClustering"]})[0]

__all__ = [
    "AutoencoderClient",
    "CCAClient",
    "ClusterClient",
    "Digits",
    "JoinedClient",
    "MultiViewClustering",
    "MultiViewDataModule",
    "SpectralClient",
]
