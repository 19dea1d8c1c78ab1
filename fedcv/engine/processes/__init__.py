"""The processes that do the clients' jobs: this one, and the other ranks of a run."""
