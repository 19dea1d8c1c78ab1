"""Ridge regression on fixed features, from sums over clients."""

from callbacks.ridge.solver import Ridge

__all__ = ["Ridge"]
