"""The server's side of a round."""

from fedcv.engine.server.interface import Server

__all__ = ["Server"]
