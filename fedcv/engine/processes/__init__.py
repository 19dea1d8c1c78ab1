"""The processes that do the clients' jobs: this one, and the other ranks of a run."""

from fedcv.engine.processes.group import Processes, launch

__all__ = ["Processes", "launch"]
