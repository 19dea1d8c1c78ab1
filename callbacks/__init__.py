"""Federated algorithms, one to a file."""

from callbacks.calibrate import Calibrate
from callbacks.cca import CCAClustering, CCAEnsemble
from callbacks.consensus import Consensus
from callbacks.cv_align import CVAlign
from callbacks.discriminant import Discriminant
from callbacks.ditto import Ditto
from callbacks.dp import ClientDP, SampleDP
from callbacks.fedbn import FedBN
from callbacks.fedbuff import FedBuff
from callbacks.feddmvc import FCUIF, FedDMVC
from callbacks.feddyn import FedDyn
from callbacks.fednova import FedNova
from callbacks.fedopt import FedAdagrad, FedAdam, FedAvgM, FedYogi
from callbacks.fedper import FedPer
from callbacks.fedproto import FedProto
from callbacks.fedprox import FedProx
from callbacks.fedrep import FedRep
from callbacks.fedsam import FedSAM
from callbacks.fewer_steps import FewerSteps
from callbacks.heterofl import HeteroFL
from callbacks.hfmvc import HFMVC
from callbacks.joined_views import JoinedViews
from callbacks.kmeans import FederatedKMeans
from callbacks.labels_first import LabelsFirst
from callbacks.link_identities import LinkIdentities
from callbacks.lora import LoRA
from callbacks.mixed_views import MixedViews
from callbacks.moe import MixtureOfExperts
from callbacks.moon import MOON
from callbacks.quantize import Quantize
from callbacks.ridge import Ridge
from callbacks.rivals import Rivals, TrainAlone
from callbacks.robust import Krum, Median, TrimmedMean
from callbacks.scaffold import Scaffold
from callbacks.secure_sum import SecureSum
from callbacks.sla import SLA
from callbacks.social import SocialLearning
from callbacks.solve import Solve
from callbacks.spectral import SpectralContrast
from callbacks.vs_norm import VSNorm

__all__ = [
    "FCUIF",
    "HFMVC",
    "MOON",
    "SLA",
    "CCAClustering",
    "CCAEnsemble",
    "CVAlign",
    "Calibrate",
    "ClientDP",
    "Consensus",
    "Discriminant",
    "Ditto",
    "FedAdagrad",
    "FedAdam",
    "FedAvgM",
    "FedBN",
    "FedBuff",
    "FedDMVC",
    "FedDyn",
    "FedNova",
    "FedPer",
    "FedProto",
    "FedProx",
    "FedRep",
    "FedSAM",
    "FedYogi",
    "FederatedKMeans",
    "FewerSteps",
    "HeteroFL",
    "JoinedViews",
    "Krum",
    "LabelsFirst",
    "LinkIdentities",
    "LoRA",
    "Median",
    "MixedViews",
    "MixtureOfExperts",
    "Quantize",
    "Ridge",
    "Rivals",
    "SampleDP",
    "Scaffold",
    "SecureSum",
    "SocialLearning",
    "Solve",
    "SpectralContrast",
    "TrainAlone",
    "TrimmedMean",
    "VSNorm",
]
