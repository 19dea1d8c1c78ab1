"""Clustering by regularised generalised CCA, from sums over clients."""

from fedclust.cca.answers import answer
from fedclust.cca.directions import SharedDirections
from fedclust.cca.features import Features
from fedclust.cca.model import CCAClient
from fedclust.cca.private import PrivateClustering, answer_privately
from fedclust.cca.search import Clustering, Search
from fedclust.cca.sums import KERNEL, LINEAR, Sums

__all__ = [
    "KERNEL",
    "LINEAR",
    "CCAClient",
    "Clustering",
    "Features",
    "PrivateClustering",
    "Search",
    "SharedDirections",
    "Sums",
    "answer",
    "answer_privately",
]
