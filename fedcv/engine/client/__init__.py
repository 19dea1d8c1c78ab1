"""A client's side of a round."""

from fedcv.engine.client.interface import Client

__all__ = ["Client"]
