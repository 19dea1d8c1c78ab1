"""The default clustering recipe: regularised generalised CCA, from sums over clients."""

from callbacks.cca.ensemble import CCAEnsemble
from callbacks.cca.solver import CCAClustering

__all__ = ["CCAClustering", "CCAEnsemble"]
