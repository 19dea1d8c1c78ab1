"""The ``fedcv`` command."""

from fedcv.cli.entry import main

__all__ = ["main"]
