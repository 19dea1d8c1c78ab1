"""The methods that H²-FedMVC is compared with."""

from fedclust.comparison.dsimvc import DSIMVC
from fedclust.comparison.energy_dimc import EnergyDIMC
from fedclust.comparison.feddmvc import FedDMVCClient
from fedclust.comparison.hcp_imsc import HCPIMSC
from fedclust.comparison.hfmvc import HFMVCClient
from fedclust.comparison.proimp import ProImp

__all__ = [
    "DSIMVC",
    "HCPIMSC",
    "EnergyDIMC",
    "FedDMVCClient",
    "HFMVCClient",
    "ProImp",
]
