"""Federated algorithms, one to a file."""

from callbacks.cv_align import CVAlign
from callbacks.fedbn import FedBN
from callbacks.feddyn import FedDyn
from callbacks.fedopt import FedAdagrad, FedAdam, FedAvgM, FedYogi
from callbacks.fedprox import FedProx
from callbacks.moon import MOON
from callbacks.quantize import Quantize
from callbacks.scaffold import Scaffold
from callbacks.sla import SLA
from callbacks.vs_norm import VSNorm

__all__ = [
    "MOON",
    "SLA",
    "CVAlign",
    "FedAdagrad",
    "FedAdam",
    "FedAvgM",
    "FedBN",
    "FedDyn",
    "FedProx",
    "FedYogi",
    "Quantize",
    "Scaffold",
    "VSNorm",
]
