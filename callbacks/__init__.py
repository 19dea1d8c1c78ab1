"""Federated algorithms, one to a file."""

from callbacks.cv_align import CVAlign
from callbacks.sla import SLA
from callbacks.vs_norm import VSNorm

__all__ = ["SLA", "CVAlign", "VSNorm"]
