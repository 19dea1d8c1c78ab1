"""Selective layer aggregation, from FedCVU (Zhang et al.)."""

from callbacks.sla.selection import SLA

__all__ = ["SLA"]
